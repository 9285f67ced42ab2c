"""wdsprep show --state"""

import argparse
import collections
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import wdsprep
from tests.support.planning import older_state
from tests.support.processes import run_cli
from tests.support.shards import write_dataset
from tests.train_io.helpers import Job, take
from train_io import DatasetError, Loader, Mix
from train_io.format.manifest import Sequence

STORED = Path(__file__).parents[2] / "stored/v1"


def shown(urls, state, **settings):
    """The rows of counting datasets, told by their content."""
    return [int(sample.spans[0].text.split()[0]) for sample in wdsprep.show(urls, state=state, **settings)]


@pytest.mark.parametrize(("batch_size", "shuffle"), [(30, True), (30, False), (130, True)])
def test_the_rows_are_those_of_all_ranks_in_the_next_step_whatever_the_data_has_been(three, batch_size, shuffle):
    state = None
    for data in [three[2], three[:0:-1], Mix({three[0]: 1, three[2]: 2}, 500), three[2]]:
        job = Job(data, batch_size, 2, state=state, allow_new_data=True, shuffle=shuffle)
        for _ in range(4):
            assert [shown(three, job.state())] == job.take(1)
        state = job.state()


def test_every_step_of_an_epoch_and_the_first_of_the_next_is_shown(three):
    job = Job(three[1], 2, 3)
    for _ in range(4):
        assert [shown(three[1], job.state())] == job.take(1)
    assert shown(three[1], job.state(), count=8) == [row for step in job.take(2) for row in step][:8]


def test_at_an_epochs_end_a_warning_says_how_to_follow_a_changed_batch(three, capsys):
    first = Loader(three[2], 10)
    take(first, len(first))
    shown(three[2], first.state_dict())
    assert "with a global batch of 10" in capsys.readouterr().err
    advised = Loader(three[2], 6)
    advised.load_state_dict(first.state_dict())
    advised.set_epoch(advised.epoch)
    assert [shown(three[2], advised.state_dict())] == Job(three[2], 6, state=first.state_dict()).take(1)
    assert not capsys.readouterr().err


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_state_is_found_in_the_files_that_jobs_save_and_none_of_their_code_runs(three, tmp_path):
    job = Job(three[2], 3, 2)
    job.take(5)
    state, (first, second) = job.state(), job.take(2)
    checkpoint = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "arguments": argparse.Namespace(output=tmp_path, trap=Trap(tmp_path / "sprung")),
        "random": [np.random.get_state(), torch.get_rng_state(), {1, 2}, collections.deque([1])],
        "loops": collections.OrderedDict(loaders=[Loader(three[1], 2).state_dict(), state], again=dict(state)),
    }
    (tmp_path / "state.json").write_text(json.dumps(state))
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(checkpoint))
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    torch.save(state, tmp_path / "custom_checkpoint_0.pkl")
    for name in ("state.json", "plain.pkl", "checkpoint.pt", "."):
        assert shown(three[2], tmp_path / name) == first
    assert not (tmp_path / "sprung").exists()

    trainer_state = {"stateful_callbacks": {"LoaderState": {"loader": state, "step_rows": 12}}}
    (tmp_path / "trainer_state.json").write_text(json.dumps(trainer_state))
    assert shown(three[2], tmp_path / "trainer_state.json") == first + second


def test_a_wrong_file_or_other_data_is_refused_with_the_fix(three, tmp_path):
    mixed, alone = Loader(Mix({three[1]: 1, three[2]: 1}, 50), 2), Loader(three[1], 2).state_dict()
    (tmp_path / "text").write_text("loss 2.5")
    torch.save({"step": 3}, tmp_path / "model.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:100])
    faults = {
        "cannot read .*absent": tmp_path / "absent",
        "text is damaged, or is neither JSON nor": tmp_path / "text",
        "cut.pt is damaged": tmp_path / "cut.pt",
        "model.pt holds no Loader's state": tmp_path / "model.pt",
        "lacks 1 of the state's 2 datasets": mixed.state_dict(),
        "other data .* load it into a Loader of that Mix": older_state(mixed, 1),
        r"\['a'\] and .*\['b'\] are different states": {"a": alone, "b": alone | {"rows": 2}},
        "Upgrade wdsprep": alone | {"version": 99},
    }
    for message, state in faults.items():
        with pytest.raises(DatasetError, match=message):
            wdsprep.show(three[1], state=state)
    with pytest.raises(wdsprep.RecipeError, match="no key"):
        wdsprep.show(three[1], 3, state=alone)


def test_each_document_of_a_packed_row_is_printed_apart(tmp_path):
    columns = {
        "input_ids": np.array([[1, 2, 3, 4, 5, 6, 0, 0]], np.uint16),
        "attention_mask": np.array([[1, 1, 1, 1, 1, 1, 0, 0]], np.uint8),
        "loss_mask": np.array([[1, 1, 0, 1, 1, 1, 0, 0]], np.uint8),
        "document_starts": np.packbits([[0, 0, 1, 0, 0, 1, 1, 0]], axis=1),
    }
    url = write_dataset(tmp_path, columns, sequence=Sequence("fit", 8), source_names=["chats"])
    [sample] = wdsprep.show(url, state=Loader(url, 1).state_dict())
    assert [" ".join(line.split()) for line in str(sample).splitlines()] == [
        "epoch 0, position 0: train_000000000000 from chats",
        *["document 1 of 3:", "loss 2 1 2"],
        *["document 2 of 3:", "context 1 3", "loss 2 4 5"],
        *["document 3 of 3:", "loss 1 6", "padding 2"],
    ]


def test_a_padded_row_is_one_document(tmp_path):
    ids = np.arange(50 * 40, dtype=np.uint16).reshape(50, 40)
    url = write_dataset(tmp_path, {"input_ids": ids}, sequence=Sequence("pad", 40))
    samples = wdsprep.show(url, state=Loader(url, 50, shuffle=False).state_dict())
    texts = [[span.text for document in sample.documents for span in document] for sample in samples]
    assert texts == [[" ".join(map(str, row))] for row in ids]


def test_the_command_prints_the_step_of_a_list_and_names_each_rows_dataset(tmp_path):
    urls = [STORED / "fit", STORED / "fit-reseeded"]
    loader = Loader(urls, 4, fields=["__key__"])
    torch.save({"data": loader.state_dict()}, tmp_path / "checkpoint.pt")
    printed = run_cli("show", *urls, "--state", tmp_path / "checkpoint.pt").stdout
    headings = [line.split() for line in printed.splitlines() if line.startswith("epoch 0, position")]
    assert [words[5] for words in headings] == next(iter(loader))["__key__"]
    assert {words[4] for words in headings} == set(map(str, urls))
    assert "document 2 of" in printed
