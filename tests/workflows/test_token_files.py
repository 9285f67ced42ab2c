import itertools
import shutil

import numpy as np
import pytest

from tests.workflows.support import Written
from train_io import Loader

T = 1024
SIZES = {"train": [3 * T + 700, 5 * T + 900, 8 * T, 5], "val": [T + 600, T - 300]}  # Each ends with a short file.
FIRST = {"train": 0, "val": 40_000}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Tokens count upwards through the files, so that a lost or repeated one shows."""
    folder = tmp_path_factory.mktemp("tokens")
    for name, sizes in SIZES.items():
        stream = np.arange(sum(sizes), dtype=np.uint16) + FIRST[name]
        for number, part in enumerate(np.split(stream, np.cumsum(sizes)[:-1])):
            np.save(folder / f"web_{name}_{number:06}.npy", part)
    changes = {"sources.train.tokens": f"{folder}/*_train_*.npy", "sources.validation.tokens": f"{folder}/*_val_*.npy"}
    return str(Written("token_files.yaml", tmp_path_factory.mktemp("out"), changes).folder)


def starts(batches):
    return [start for batch in batches for start in batch["input_ids"][batch["valid"], 0].tolist()]


@pytest.mark.parametrize(("split", "name"), [("train", "train"), ("validation", "val")])
def test_rows_run_across_files_so_that_no_tail_is_lost_and_a_short_file_ends_the_epoch(url, split, name):
    stream = np.arange(sum(SIZES[name])) + FIRST[name]
    used = (len(stream) - 1) // T * T
    batches = list(Loader(url, split=split, batch_size=4, shuffle=False))
    assert np.array_equal(np.concatenate([batch["input_ids"] for batch in batches]), stream[:used].reshape(-1, T))
    assert np.array_equal(np.concatenate([batch["targets"] for batch in batches]), stream[1 : used + 1].reshape(-1, T))


def test_the_count_of_batches_is_right_and_needs_no_shard(url, tmp_path):
    bare = shutil.copytree(url, tmp_path / "bare", ignore=shutil.ignore_patterns("*.tar"))
    assert len(Loader(str(bare), batch_size=4)) == len(list(Loader(url, batch_size=4))) == 5


def test_ranks_see_different_rows_and_together_all(url):
    seen = [starts(Loader(url, batch_size=2, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(seen[0] + seen[1]) == list(range(0, 17 * T, T))


def test_changing_x_leaves_y_alone(url):
    batch = next(iter(Loader(url, batch_size=4)))
    expected = batch["input_ids"] + 1
    batch["input_ids"].zero_()
    assert batch["targets"].equal(expected)


def test_looping_for_ever_shuffles_each_epoch_anew_and_resumes(url):
    unbroken = list(itertools.islice(Loader(url, batch_size=4).forever(), 10))
    first, second = starts(unbroken[:5]), starts(unbroken[5:])
    assert sorted(first) == sorted(second) != first != second

    stopped, resumed = Loader(url, batch_size=4), Loader(url, batch_size=4)
    batches = stopped.forever()
    for _ in range(3):
        next(batches)
    resumed.load_state_dict(stopped.state_dict())
    assert starts(itertools.islice(resumed.forever(), 7)) == starts(unbroken[3:])
