import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.planning import older_state
from tests.support.shards import write_counting
from tests.train_io.helpers import Job, epoch_ids
from train_io import Loader, Mix
from train_io.format.checksums import file_checksum
from train_io.order.mix_order import MixOrder, interleave
from train_io.order.shuffle import ShuffledOrder, scramble

SHARDS = np.array([4000, 3, 2500, 0, 3497])


def digest(rows):
    return file_checksum(np.asarray(rows, "<i8").tobytes())[:16]


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator for the seed 0.
    assert scramble(np.zeros(1, np.uint64), np.arange(3)).tolist() == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x06C45D188009454F,
    ]


# Saved states rely on everything below: a change here would make resumed runs lose and repeat rows.
def test_the_order_of_a_dataset_never_changes():
    assert ShuffledOrder(np.array([5, 2, 7]), 0, 0, 4, 2).rows(np.arange(14)).tolist() == [
        12,
        6,
        2,
        7,
        13,
        0,
        3,
        8,
        5,
        1,
        4,
        9,
        10,
        11,
    ]
    assert digest(ShuffledOrder(SHARDS, 7, 3, 32, 50).rows(np.arange(10_000))) == "6d25aa97ec7bd807"
    assert digest(ShuffledOrder(SHARDS, 1 << 63, 1, 300, 4).rows(np.arange(10_000))) == "ec34b31bebfeb9f2"
    assert ShuffledOrder(np.full(100_000, 100_000), 0, 0, 8192, 6).rows(9 * 10**9 + np.arange(2)).tolist() == [
        1483423508,
        1483423519,
    ]


def test_the_order_of_a_mix_never_changes():
    small = [np.array([3]), np.array([9, 11])]
    assert MixOrder(small, [5, 9], True, 0, 0, 4, 2).rows(np.arange(14)).tolist() == [
        3,
        1,
        5,
        6,
        0,
        4,
        2,
        7,
        8,
        2,
        10,
        11,
        1,
        9,
    ]
    assert (
        digest(MixOrder([SHARDS, *small], [7000, 11, 300], True, 7, 3, 32, 50).rows(np.arange(7311)))
        == "326952e017e25352"
    )


def test_the_default_buffer_and_the_state_never_change(tmp_path):
    first, second = write_counting(tmp_path / "a", [900, 300], 1000), write_counting(tmp_path / "b", [50], 1000)
    loader = Loader(first, 2)
    assert next(loader.forever())["input_ids"][:, 0].tolist() == [717, 155]
    first_phase = ["dataset", [["a04f91da90cc", 1200, 0]], 5121, 0, 0, 0, 1, 0, []]
    assert loader.state_dict() == {
        "version": 4,
        "data": ["9b1e57592b54", "d70f394b754e43396bf32dfd4fb7e75b", 2, first_phase, []],
        "shuffle": True,
        "seed": 0,
        "epoch": 0,
        "rows": 2,
        "global_batch_size": 2,
        "buffer_steps": 204,
    }
    loader = Loader(Mix({first: 2, second: 1}, 100_000), 2, seed=5)
    assert next(loader.forever())["input_ids"][:, 0].tolist() == [975, 7]
    assert older_state(loader, 1) == {
        "version": 1,
        "data": "84916c0edc7759fc5cd3789777941b50",
        "shuffle": True,
        "seed": 5,
        "epoch": 0,
        "rows": 2,
        "global_batch_size": 2,
        "buffer_steps": 6528,
    }
    with_rounded_weights = older_state(loader, 1) | {"data": "3dec633fd44a857d9e1bfecb7468c0b5", "rows": 0}
    loader.load_state_dict(with_rounded_weights)
    assert next(loader.forever())["input_ids"][:, 0].tolist() == [975, 7]


@pytest.mark.parametrize(("global_batch", "buffer_steps"), [(256, 3), (300, 1), (300, 7), (1000, 4), (777, 100)])
def test_lanes_of_several_slots_give_each_row_once_however_they_are_asked_for(global_batch, buffer_steps):
    order = ShuffledOrder(SHARDS, 0, 0, global_batch, buffer_steps)
    rows = order.rows(np.arange(10_000))
    assert sorted(rows) == list(range(10_000))
    some = np.flatnonzero(np.random.default_rng(0).random(10_000) < 0.01)
    assert order.rows(some).tolist() == rows[some].tolist()


def test_interleaving_an_enormous_epoch_does_not_overflow():
    datasets, before = interleave([3 << 58, 1 << 58], 1 << 59, 400)
    assert (np.bincount(datasets).tolist(), before) == ([300, 100], [3 << 57, 1 << 57])


def test_sources_written_one_after_another_mix_as_well_as_in_a_true_shuffle(tmp_path):
    sizes = [2600, 90, 1400, 700, 300, 2100, 150, 1000, 500, 1800, 60, 900, 1200]
    source = np.repeat(np.arange(13), sizes)
    url = write_counting(tmp_path, [1600] * 8, group=8)

    def distance(rows):
        """The mean total variation between a batch's mix of sources and the dataset's."""
        counts = np.array([np.bincount(batch, minlength=13) for batch in source[rows].reshape(-1, 64)])
        return np.abs(counts / 64 - np.array(sizes) / len(source)).sum(axis=1).mean() / 2

    true_shuffle = distance(np.random.default_rng(0).permutation(len(source)))
    for shuffle_buffer in (None, 640):
        assert distance(epoch_ids(Loader(url, 64, shuffle_buffer=shuffle_buffer))) < 1.1 * true_shuffle
    assert distance(epoch_ids(Loader(url, 64, shuffle=False))) > 4 * true_shuffle


def test_epochs_and_neighbouring_seeds_share_no_order(uneven):
    orders = []
    for seed in range(3):
        job = Job(uneven, 17, seed=seed)
        orders += [np.concatenate(list(job.steps())) for _ in range(3)]
    for number, order in enumerate(orders):
        assert all((order == other).mean() < 0.1 for other in orders[:number])


def test_the_order_ignores_pythonhashseed_and_a_job_imports_no_writer(uneven):
    script = f"""
import sys, train_io
assert "torch" not in sys.modules
print([row for batch in train_io.Loader({str(uneven)!r}, 8) for row in batch["input_ids"][:, 0].tolist()])
train_io.pipeline, train_io.Mix
assert not {{"transformers", "datasets", "pyarrow", "wdsprep"}} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == str(epoch_ids(Loader(uneven, 8)))
