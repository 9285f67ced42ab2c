"""What a release stored opens in every later one."""

import json
import math
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint

import wdsprep
from tests.stored import make_hashes, make_states, make_v2, make_v3, make_v3_states, make_v4, make_v4_states
from tests.stored.make import loader_for
from tests.train_io.helpers import epoch_ids
from tests.wdsprep.support import samples_of
from train_io import DatasetError, Loader
from train_io.format.manifest import FORMAT_VERSION
from train_io.order.state import STATE_VERSION
from wdsprep.stages.compare import earlier
from wdsprep.storage.hashes import HASHES_VERSION

HERE = Path(__file__).parent
FIRST = HERE / "v1"


@pytest.mark.parametrize("name", ["pack", "fit", "ragged"])
def test_a_stored_dataset_opens_whole(name, folder=FIRST):
    manifest = wdsprep.verify(folder / name)
    for split in manifest.splits:
        stored = [sample["input_ids"].tolist() for sample in samples_of(folder / name, split)]
        rows = [row for group in stored for row in group] if manifest.group > 1 else stored
        loaded = [batch["input_ids"][0].tolist() for batch in Loader(folder / name, 1, split=split, shuffle=False)]
        assert loaded == [row[: manifest.sequence.length] for row in rows] != []
    assert "seven" in "".join(map(str, wdsprep.show(folder / name, count=99)))


@pytest.mark.parametrize("name", ["pack", "fit", "ragged", "foreign", "mix"])
def test_a_stored_state_goes_on_with_the_same_batches(name, folder=FIRST):
    saved, loader = json.loads((folder / "states.json").read_text())[name], loader_for(folder, name)
    loader.load_state_dict(saved["state"])
    batches = loader.forever()
    assert [next(batches)["input_ids"].tolist() for _ in saved["next"]] == saved["next"]


def test_a_stored_state_that_is_saved_again_goes_on_in_a_list_of_its_dataset(tmp_path):
    saved = json.loads((FIRST / "states.json").read_text())["pack"]
    alone, listed = loader_for(FIRST, "pack"), Loader([FIRST / "pack"], batch_size=2, seed=3)
    alone.load_state_dict(saved["state"])
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        torch.distributed.checkpoint.save({"data": alone}, checkpoint_id=tmp_path)
        torch.distributed.checkpoint.load({"data": listed}, checkpoint_id=tmp_path)
    assert (saved["state"]["version"], listed.state_dict()["version"]) == (1, STATE_VERSION)
    batches = listed.forever()
    assert [next(batches)["input_ids"].tolist() for _ in saved["next"]] == saved["next"]


def test_a_later_write_drops_exact_and_near_copies_by_stored_hashes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wdsprep.verify(make_hashes.FOLDER)
    first, second, third = make_hashes.TEXTS
    texts = [first, f"{second} one", f"two {third}", make_hashes.spelled(13**150)]
    manifest = make_hashes.write(texts, tmp_path / "later", against=[str(make_hashes.FOLDER)])
    assert manifest.sources["a"].dropped == {"against": 1, "near_duplicate": 2}


def against_labelled(folder, hashes_version, **dedup):
    wdsprep.verify(stored := make_hashes.labelled_folder(hashes_version))
    first, second, third = make_hashes.TEXTS
    rows = [(first, "odd"), (second, "even"), (f"two {third}", "odd"), (make_hashes.spelled(13**150), "odd")]
    return make_hashes.write_labelled(rows, folder / "later", against=[str(stored)], **dedup).sources["a"].dropped


def test_stored_hashes_of_version_1_match_whatever_the_label_and_refuse_near_copies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(wdsprep.WdsprepError, match=r"by wdsprep 0\.2\.0, which hashed templates and labels otherwise"):
        against_labelled(tmp_path, 1, near=0.8)
    assert against_labelled(tmp_path, 1) == {"against": 2}


def test_stored_hashes_of_version_2_match_exact_and_near_copies_with_the_same_label(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert against_labelled(tmp_path, 2, near=0.8) == {"against": 1, "near_duplicate": 1}


def test_newer_hashes_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(earlier, "HASHES_VERSION", 1)
    with pytest.raises(wdsprep.WdsprepError, match=r"hashes of version 2, too new\. Upgrade"):
        against_labelled(tmp_path, 2)


def test_every_format_version_is_stored():
    assert all(make_hashes.labelled_folder(version).exists() for version in range(1, HASHES_VERSION + 1))
    found = {json.loads(path.read_text())["format_version"] for path in HERE.glob("v*/*/manifest.json")}
    assert found == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("mode", ["pad", "ragged"])
def test_a_stored_dataset_with_every_kind_of_field_opens_whole_and_its_state_goes_on(mode):
    folder = HERE / "v2" / mode
    wdsprep.verify(folder)
    for sample, batch in zip(samples_of(folder), Loader(folder, 1, shuffle=False), strict=True):
        assert batch["photo"] == [sample["photo"]]
        for name in ("input_ids", "token_type_ids", "labels", "scores", "answer"):
            assert batch[name].tolist() == [sample[name].tolist()]
    assert "labels: odd (1)" in "".join(map(str, wdsprep.show(folder, count=99)))
    saved, loader = json.loads((HERE / "v2/states.json").read_text())[mode], make_v2.loader_for(folder)
    loader.load_state_dict(saved["state"])
    assert make_v2.next_rows(loader.forever(), len(saved["next"])) == saved["next"]


def test_a_stored_dataset_without_tokens_opens_whole():
    folder = HERE / "v3/media"
    wdsprep.verify(folder)
    samples = samples_of(folder)
    assert len(samples) == 5
    for sample, batch in zip(samples, Loader(folder, 1, shuffle=False), strict=True):
        assert json.loads(batch.pop("json")[0]) == sample["json"] == sample["grid"].tolist()
        for name in batch.keys() - {"valid"}:
            np.testing.assert_equal(
                batch[name][0].numpy() if name in ("cls", "grid", "flags") else batch[name][0], sample[name]
            )
    assert "cls: odd (1)" in "".join(map(str, wdsprep.show(folder, count=99)))


@pytest.mark.parametrize("name", ["media", "indexed"])
def test_a_stored_state_of_rows_without_tokens_or_of_tars_in_another_folder_goes_on(name):
    wdsprep.verify(HERE / "v3" / name)
    saved, loader = json.loads((HERE / "v3/states.json").read_text())[name], make_v3.loader_for(HERE / "v3" / name)
    loader.load_state_dict(saved["state"])
    assert make_v2.next_rows(loader.forever(), len(saved["next"])) == saved["next"]


@pytest.mark.parametrize(("name", "numbers"), [("columns", [0, 1, 3, 4]), ("on_tars", range(5)), ("subset", None)])
def test_a_stored_dataset_on_a_base_opens_whole(name, numbers):
    wdsprep.verify(make_v4.FOLDER / name)
    below = list(Loader(HERE / "v3" / ("indexed" if name == "on_tars" else "media"), 1, shuffle=False))
    numbers = numbers or [number for number in (0, 1, 3, 4) if below[number]["cls"] == 0]
    for number, batch in zip(numbers, Loader(make_v4.FOLDER / name, 1, shuffle=False), strict=True):
        assert batch["grid"].equal(below[number]["grid"])
        assert (batch["new_number"], batch["new_half"], batch["new_half"].dtype) == (number, number / 2, torch.bfloat16)
        assert batch["new_ones"][0].tolist() == [1] * (number % 2 + 1)


@pytest.mark.parametrize("name", ["columns", "subset", "on_tars", "interleaved"])
def test_a_stored_state_of_a_dataset_on_a_base_or_of_interleaved_loaders_goes_on(name):
    saved, loader = json.loads((make_v4.FOLDER / "states.json").read_text())[name], make_v4.loader_for(name)
    loader.load_state_dict(saved["state"])
    assert make_v2.next_rows(loader.forever(), len(saved["next"])) == saved["next"]


def batches_without_evening(loader, rank, ranks, count):
    """From the order of a loader of one rank: what one of `ranks` got in the releases that evened out no steps."""
    batches = []
    while len(batches) < count:
        rows = epoch_ids(loader)
        for start in range(0, len(rows), loader.batch_size):
            step = rows[start : start + loader.batch_size]
            first, stop = (math.ceil(len(step) * each / ranks) for each in (rank, rank + 1))
            batches.append(step[first:stop] or [step[stop - 1]])  # Or filler.
    return batches[:count]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_of_a_large_batch_keeps_its_order_into_the_next_epoch(tmp_path, version):
    states = json.loads((make_states.FOLDER / f"v{version}.json").read_text())
    for name, data in make_states.data_in(tmp_path).items():
        loader = Loader(data, 4 * 80, seed=3)
        loader.load_state_dict(states[name]["state"])
        assert batches_without_evening(loader, 17, 80, 20) == states[name]["next"]
        assert loader.state_dict()["version"] == STATE_VERSION


@pytest.mark.parametrize("name", make_v3_states.RUNS)
def test_a_stored_state_of_changed_data_goes_on_and_takes_a_further_change(tmp_path, name):
    stored = json.loads(make_v3_states.FILE.read_text())[name]
    rank, ranks, settings = make_v3_states.RUNS[name]
    *_, last, further = make_v3_states.phases_in(tmp_path)
    for data, key in ((last, "next"), (further, "further")):
        loader = Loader(data, 2 * ranks, seed=3, **settings)
        loader.load_state_dict(stored["state"], allow_new_data=data is further)
        assert batches_without_evening(loader, rank, ranks, len(stored[key])) == stored[key]


@pytest.mark.parametrize("name", make_v4_states.RUNS)
def test_a_stored_state_of_a_changed_batch_goes_on_and_takes_a_change_of_data(tmp_path, name):
    stored = json.loads(make_v4_states.FILE.read_text())[name]
    *_, last, further = make_v4_states.loaders_in(tmp_path, name)
    for loader, key in ((last, "next"), (further, "further")):
        loader.load_state_dict(stored["state"], allow_new_data=loader is further)
        assert make_states.next_rows(loader.forever(), len(stored[key])) == stored[key]


def test_every_state_version_is_stored():
    files = [json.loads(path.read_text()) for path in make_states.FOLDER.glob("v*.json")]
    assert {run["state"]["version"] for runs in files for run in runs.values()} == set(range(1, STATE_VERSION + 1))


def test_a_newer_format_is_refused(tmp_path):
    shutil.copytree(FIRST / "pack", tmp_path / "pack")
    manifest = tmp_path / "pack/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(DatasetError, match="Upgrade wdsprep"):
        wdsprep.info(tmp_path / "pack")
