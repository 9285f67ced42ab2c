"""What each order says is left of a pass, against going through all of its positions."""

import numpy as np
import pytest

from train_io.order import wide_mix_order
from train_io.order.mix_order import MixOrder
from train_io.order.ranges import Ranges
from train_io.order.shuffle import ShuffledOrder
from train_io.order.wide_mix_order import WideMixOrder

SHARDS = [np.array([5000, 0, 7, 2500]), np.array([17]), np.array([900, 400]), np.array([40])]
QUOTAS = [4000, 300, 3008, 3]


def listed(stretches):
    return stretches.at(np.arange(len(stretches))).tolist()


def test_stretches_select_and_complete_as_lists_do():
    numbers, indices = Ranges([20, 3, 9, 5], [24, 5, 9, 8]), Ranges([7, 0, 3], [9, 1, 7])
    assert listed(numbers) == [20, 21, 22, 23, 3, 4, 5, 6, 7]
    assert listed(numbers.select(indices)) == [listed(numbers)[index] for index in listed(indices)]
    assert listed(numbers.within(6, 22)) == [14, 15, 0, 1]
    assert listed(numbers.missing(1, 25)) == [1, 2, *range(8, 20), 24]


@pytest.mark.parametrize("settings", [(1, 100), (32, 7), (300, 4), (300, 4, 4), (1030, 3, 4), (9000, 1, 2)])
def test_one_dataset_has_left_the_rows_that_have_not_come(settings):
    order = ShuffledOrder(SHARDS[0], 5, 2, *settings)
    rows = order.rows(np.arange(7507))
    for position in [*range(0, 7507, 150), 7499, 7506, 7507]:
        [(sequence, places)] = order.rests(position, [0])
        assert sorted(listed(sequence.select(places))) == sorted(rows[position:].tolist())


@pytest.mark.parametrize(
    ("shuffle", "settings", "round_steps"),
    [
        (False, (32, 7), 0),
        (True, (32, 7), 0),
        (True, (300, 4, 1), 4096),
        (True, (300, 3, 4), 6),
        (True, (258, 1, 4), 9),
    ],
)
def test_a_mix_has_left_the_rows_that_have_come_least_often(monkeypatch, shuffle, settings, round_steps):
    monkeypatch.setattr(wide_mix_order, "ROUND_STEPS", round_steps)
    orders = [
        (WideMixOrder if round_steps else MixOrder)(SHARDS, QUOTAS, shuffle, 5, epoch, *settings) for epoch in (0, 1)
    ]
    rows = np.concatenate([order.rows(np.arange(7311)) for order in orders])
    edges = np.cumsum([shards.sum() for shards in SHARDS])
    for position in [*range(0, 7311, 2 * settings[0] if round_steps else 320), *range(1, 7311, 913), 7305, 7311]:
        counts = np.split(np.bincount(rows[: 7311 + position], minlength=edges[-1]), edges[:-1])
        # Within a wide step, the two passes of a tiny dataset are in no order.
        datasets = [0, 2, 3] if round_steps and position % settings[0] else [0, 1, 2, 3]
        for dataset, (sequence, places) in zip(datasets, orders[1].rests(position, datasets), strict=True):
            least_often = np.flatnonzero(counts[dataset] == counts[dataset].min())
            assert sorted(listed(sequence.select(places))) == least_often.tolist()
