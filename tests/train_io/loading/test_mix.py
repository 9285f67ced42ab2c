from collections import Counter

import numpy as np
import pytest

from tests.support.shards import write_counting, write_dataset
from tests.train_io.helpers import Job, epoch_ids
from train_io import DatasetError, Loader, Mix, pipeline
from train_io.format.manifest import Sequence


@pytest.mark.parametrize("shuffle", [True, False])
def test_proportions_hold_in_every_stretch_of_steps(three, shuffle):
    weights = np.array([0.7, 0.05, 0.25])
    steps = Job(Mix(dict(zip(three, weights, strict=True)), 2000), 4, 2, shuffle=shuffle).until(1)
    counts = np.array([np.bincount(np.array(step) // 10_000, minlength=3) for step in steps])
    assert counts.sum(axis=0).tolist() == [1400, 100, 500]
    surplus = np.cumsum(counts - 8 * weights, axis=0)
    assert np.ptp(surplus, axis=0).max() < 2


def test_later_epochs_go_on_through_a_large_dataset_and_reshuffle_a_small_one(three):
    loader = Loader(Mix({three[0]: 1000, three[1]: 34}, 1034), 1)
    rows = np.concatenate([epoch_ids(loader) for _ in range(3)])
    assert sorted(rows[rows < 10_000]) == list(range(3000))
    passes = rows[rows >= 10_000].reshape(6, 17)
    assert (np.sort(passes) == np.arange(10_000, 10_017)).all() and len(np.unique(passes, axis=0)) == 6


def test_a_row_names_its_source_and_its_place_in_its_own_dataset(three):
    for batch in Loader(Mix(dict.fromkeys(three, 1), 90), 30, fields=["input_ids", "source", "__index__"]):
        for row, source, number in zip(
            batch["input_ids"][:, 0].tolist(), batch["source"], batch["__index__"], strict=True
        ):
            assert (source, number) == (f"source {row // 10_000}", row % 10_000)


def test_a_state_ignores_the_order_of_the_urls_but_not_their_weights(three):
    loader = Loader(Mix({three[0]: 1, three[1]: 3}, 40), 4)
    state = loader.state_dict()
    swapped = Loader(Mix({three[1]: 0.75, three[0]: 0.25}, 40), 4)
    swapped.load_state_dict(state)
    assert epoch_ids(swapped) == epoch_ids(loader)
    for other in (Mix({three[0]: 3, three[1]: 1}, 40), Mix({three[0]: 1, three[1]: 3}, 80), three[0]):
        with pytest.raises(DatasetError, match="other data"):
            Loader(other, 4).load_state_dict(state)
    with pytest.raises(DatasetError, match="other data"):  # Although they round to the same rows of one epoch.
        Loader(Mix({three[0]: 1.01, three[1]: 3}, 40), 4).load_state_dict(state)


@pytest.mark.parametrize("mode", ["pad", "ragged"])
def test_chat_mixes_with_plain_text_of_wider_ids(tmp_path, mode):
    rows, sequence = np.array if mode == "pad" else list, Sequence(mode, 2, pad_id=0)
    chat = {"input_ids": rows(np.array([[1, 2]], np.uint16)), "loss_mask": rows(np.array([[0, 1]], np.uint8))}
    plain = {"input_ids": rows(np.array([[70_000, 4]], np.uint32))}
    urls = [write_dataset(tmp_path / name, each, sequence=sequence) for name, each in [("a", chat), ("b", plain)]]
    [batch] = Loader(Mix(dict.fromkeys(urls, 1), 4), 4, fields=["labels"])
    assert Counter(map(tuple, batch["labels"].tolist())) == {(-100, 2): 2, (70_000, 4): 2}


def test_another_tokenizer_or_shape_or_an_unfinished_dataset_is_refused(tmp_path):
    first = write_counting(tmp_path / "a", [5], tokenizer={"name": "gpt2", "vocabulary": "1"})
    others = {
        "the tokenizer is .*bert": write_counting(tmp_path / "b", [5], tokenizer={"name": "bert", "vocabulary": "2"}),
        "sequence.length is [48] in one and [48] in the other": write_counting(tmp_path / "c", [5], length=8),
        "not a finished dataset": write_counting(tmp_path / "d", [5]),
    }
    (tmp_path / "d/manifest.json").unlink()
    for message, other in others.items():
        with pytest.raises(DatasetError, match=message):
            Loader(Mix({first: 1, other: 1}, 10), 2)


CLIP = {"model": "/models/clip", "fingerprint": "abc", "pooling": "eos", "normalize": True, "dtype": "float16"}


def mix_of_embeddings(folder, change):
    columns = {"input_ids": np.ones((2, 2), np.uint16), "clip": np.ones((2, 3), np.float16)}
    models = {"a": CLIP, "b": CLIP | change}
    return Mix({write_dataset(folder / name, columns, models={"clip": model}): 1 for name, model in models.items()}, 4)


@pytest.mark.parametrize("change", [{"fingerprint": "other"}, {"normalize": False}, {"pooling": "mean"}])
def test_embeddings_of_other_weights_or_settings_are_refused_where_they_are_read(tmp_path, change):
    mix, [(setting, value)] = mix_of_embeddings(tmp_path, change), change.items()
    for read in (Loader, pipeline):
        with pytest.raises(DatasetError, match=f"the model of clip has the {setting} .*{value}.*leave clip out"):
            read(mix, 4)
    assert len(list(Loader(mix, 4, fields=["input_ids"]))) == 1


def test_the_same_model_at_another_path_mixes(tmp_path):
    [batch] = Loader(mix_of_embeddings(tmp_path, {"model": "/scratch/copy", "truncated_texts": 7}), 4)
    assert batch["clip"].shape == (4, 3)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "1", 1e-9])
def test_a_weight_that_gives_no_rows_is_refused(three, weight):
    with pytest.raises(ValueError, match="weight"):
        Loader(Mix({three[0]: 1, three[1]: weight}, 100), 2)


def test_a_held_out_split_gives_each_row_once_whatever_the_weights(tmp_path):
    urls = [write_counting(tmp_path / str(rows), [rows], first=rows, split="validation") for rows in (3, 40)]
    job = Job(Mix(dict(zip(urls, [9, 1], strict=True)), 1000), 2, 3, split="validation")
    assert sorted(row for step in job.until(1) for row in step) == [3, 4, 5, *range(40, 80)]
    assert job.loaders[0].epoch_rows == 43


@pytest.mark.parametrize("weight", [0.004, 0.014, 0.016])
def test_a_small_weight_holds_over_the_epochs_and_across_a_resume(three, weight):
    mix = Mix({three[0]: 1 - weight, three[2]: weight}, 100)
    job = Job(mix, 50)
    rows = np.concatenate([*job.take(101), *Job(mix, 25, 2, state=job.state()).take(99)])
    small = rows[rows >= 20_000]
    assert len(small) == len(set(small)) == pytest.approx(10_000 * weight, abs=1)
