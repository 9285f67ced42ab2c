"""The order for global batches above 256."""

import itertools

import numpy as np
import pytest

from tests.support.planning import batch_mates_met_again, older_state, planned_requests, write_manifest
from tests.support.shards import write_counting
from tests.train_io.helpers import Job
from tests.train_io.order.test_order import SHARDS, digest
from train_io import Loader, Mix
from train_io.order import wide_mix_order
from train_io.order.mix_order import MixOrder
from train_io.order.shuffle import ShuffledOrder, wide_lane_width
from train_io.order.wide_mix_order import WideMixOrder

SMALL = [np.array([3]), np.array([9, 11])]
LARGE = np.full(50, 60_000)


# Saved states rely on these: a change here would make resumed runs lose and repeat rows.
def test_the_wide_orders_never_change():
    widths = {(8192, 64, 2049): 1, (8193, 64, 2049): 2, (40_000, 64, 2049): 8, (300, 63, 2049): 4}
    widths |= {(1023, 64, 2048): 1, (1024, 64, 2048): 4}
    assert {settings: wide_lane_width(*settings) for settings in widths} == widths
    some = np.arange(0, 3_000_000, 1009)
    assert [
        digest(ShuffledOrder(SHARDS, 7, 3, 300, 4, 4).rows(np.arange(10_000))),
        digest(ShuffledOrder(LARGE, 7, 3, 20_001, 16, 4).rows(some)),
        digest(WideMixOrder([SHARDS, *SMALL], [7000, 11, 300], True, 7, 3, 300, 4, 4).rows(np.arange(7311))),
        digest(WideMixOrder([LARGE, SHARDS], [2_900_000, 100_000], True, 7, 3, 500, 16, 1).rows(some)),
    ] == ["775afaa815d5405c", "71c2ef7b4465664c", "3bf913e4bd284dc7", "b3b263e76222c19c"]


@pytest.mark.parametrize(("global_batch", "buffer_steps", "width"), [(257, 3, 1), (8193, 2, 2), (20_001, 16, 4)])
def test_each_row_comes_once_however_the_rows_are_asked_for(global_batch, buffer_steps, width):
    order = ShuffledOrder(SHARDS * 60, 0, 0, global_batch, buffer_steps, width)
    rows = order.rows(np.arange(600_000))
    assert (np.sort(rows) == np.arange(600_000)).all()
    some = np.flatnonzero(np.random.default_rng(0).random(600_000) < 0.01)
    assert (order.rows(some) == rows[some]).all()


@pytest.mark.parametrize(
    ("global_batch", "width", "round_steps"), [(300, 1, 4096), (300, 4, 100), (8200, 2, 10), (20_001, 4, 4096)]
)
def test_a_mix_holds_its_weights_and_passes_at_every_step(monkeypatch, global_batch, width, round_steps):
    monkeypatch.setattr(wide_mix_order, "ROUND_STEPS", round_steps)
    sizes, quotas = [500_000, 17, 40_000, 900, 5], np.array([150_000, 700, 130_000, 19_290, 10])
    settings = [np.array([size]) for size in sizes], quotas.tolist(), True, 0, 1, global_batch, 4
    rows = WideMixOrder(*settings, width).rows(np.arange(300_000))
    # The same rows as in the first order, so a run can change its batch size between epochs.
    assert (np.sort(rows) == np.sort(MixOrder(*settings).rows(np.arange(300_000)))).all()
    some = np.flatnonzero(np.random.default_rng(0).random(300_000) < 0.01)
    assert (WideMixOrder(*settings, width).rows(some) == rows[some]).all()

    earlier = MixOrder(*settings[:4], 0, global_batch, 4).rows(np.arange(300_000))
    counts, edges, surplus = np.bincount(earlier, minlength=sum(sizes)), np.cumsum([0, *sizes]), [np.zeros(5)]
    for step in np.split(rows, range(global_batch, 300_000, global_batch)):
        np.add.at(counts, step, 1)
        assert all(np.ptp(counts[start:stop]) <= 1 for start, stop in itertools.pairwise(edges))
        surplus.append(surplus[-1] + np.histogram(step, edges)[0] - len(step) * quotas / 300_000)
    assert np.ptp(surplus, axis=0).max() < 6


def test_a_state_of_version_1_keeps_its_order_through_later_saves_until_its_batch_changes(uneven):
    def steps(batch_size, state):
        saved_again = Job(uneven, batch_size, state=state).state()
        job = Job(uneven, batch_size, state=saved_again)
        job.loaders[0].set_epoch(1)
        return job.until(3)

    small, large = Loader(uneven, 100), Loader(uneven, 300)
    shard_rows = np.array([400, 3, 250, 1, 349])
    first_order = [ShuffledOrder(shard_rows, 0, epoch, 300, 4).rows(np.arange(1003)) for epoch in (1, 2)]
    kept = steps(300, older_state(large, 1))
    assert np.concatenate(kept).tolist() == np.concatenate(first_order).tolist()
    assert steps(300, older_state(small, 1)) == steps(300, large.state_dict()) != kept
    assert steps(100, older_state(small, 1)) == steps(100, small.state_dict())


@pytest.mark.parametrize(("length", "steps"), [(2048, 16), (16_000, 4), (100_000, 1)])
def test_the_default_buffer_has_16_steps_or_256_kib_for_each_slot(tmp_path, length, steps):
    url = write_manifest(tmp_path, 10**6, length * 2)
    assert Loader(url, 8, rank=0, world_size=4096).state_dict()["buffer_steps"] == steps


def test_sources_written_one_after_another_reach_every_ranks_batch(tmp_path):
    url = write_counting(tmp_path, [33_000], group=100)
    for batch in itertools.islice(Loader(url, 64, rank=3, world_size=8), 3):
        assert len(set((batch["input_ids"][:, 0] // 8250).tolist())) == 4


def one_or_mixed(folder, rows, weights):
    """A dataset of `rows` rows of 2,048 tokens, or a Mix that takes every row of several once an epoch."""
    urls = [write_manifest(folder / str(weight), round(rows * weight)) for weight in weights]
    return Mix(dict(zip(urls, weights, strict=True)), rows) if len(urls) > 1 else urls[0]


@pytest.mark.parametrize(("ranks", "batch_size", "weights"), [(1024, 32, [1]), (256, 128, [1]), (1024, 32, [0.8, 0.2])])
def test_under_2_percent_of_batch_mates_meet_again_in_the_next_epoch(tmp_path, ranks, batch_size, weights):
    assert batch_mates_met_again(one_or_mixed(tmp_path, 1_500_000, weights), ranks, batch_size) < 0.02


@pytest.mark.parametrize("weights", [[1], [0.7, 0.25, 0.05]])
def test_one_of_4096_ranks_reads_about_its_share_of_a_billion_rows_in_long_requests(tmp_path, weights):
    url = one_or_mixed(tmp_path, 10**9, weights)
    for rank in (0, 4095):
        sizes = planned_requests(url, 8, rank, 4096)
        assert 1 <= sum(sizes) / (10**9 * 5120 / 4096) <= 1.15
        assert np.mean(sizes) >= 1 << 20
