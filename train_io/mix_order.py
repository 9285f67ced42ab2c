"""The order of a `Mix`. Like order.py it is pure arithmetic, and can never change.

1. Each dataset has a *quota* of an epoch's positions, spread evenly through them.
2. Each is an endless *stream* of passes over all its rows, which runs on from one epoch to the next. A pass is its
   sequence (see order.py) cut into lanes, which are dealt from in turn.
3. In each buffer, the rows that a pass owes go, lane by lane, to its positions, slot by slot and permuted within a
   slot. So a rank again needs only its own stretches, and no pass overtakes another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.order import ShardSequence, make_key, permutations, scramble
from train_io.ragged import offsets_of

# Shared out by weight. It does not follow the batch size, as a pass must survive a change of that between epochs.
MIX_LANES = 64
_PASSES, _BUFFERS = 3, 4


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Whole shares of `total`, by the largest remainder."""
    rows_per_weight = total / sum(map(Fraction, weights))
    shares = [Fraction(weight) * rows_per_weight for weight in weights]
    quotas = [int(share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda number: quotas[number] - shares[number])
    for number in by_remainder[: total - sum(quotas)]:
        quotas[number] += 1
    return quotas


def interleave(quotas: Sequence[int], start: int, count: int) -> tuple[np.ndarray, list[int]]:
    """The dataset at each of `count` positions from `start`, and how many earlier positions each one has had.

    Two halves share positions as a line is drawn on pixels, and so on down: each level strays by under one row.
    """
    if len(quotas) == 1:
        return np.zeros(count, np.int64), [start]
    half = len(quotas) // 2
    share, total = sum(quotas[:half]), sum(quotas)
    before, remainder = divmod(start * share + total // 2, total)
    steps = np.arange(count + 1).astype(np.int64 if (count + 1) * total < 1 << 63 else object)
    is_left = np.diff((remainder + steps * share) // total) > 0
    left, left_before = interleave(quotas[:half], before, int(is_left.sum()))
    right, right_before = interleave(quotas[half:], start - before, count - len(left))
    datasets = np.empty(count, np.int64)
    datasets[is_left], datasets[~is_left] = left, right + half
    return datasets, left_before + right_before


def _dealt(start: int, stop: int, size: int, lanes: int, picks: np.ndarray) -> np.ndarray:
    """The places that turns `start` up to `stop` of a pass take from its sequence of `size` rows, lane by lane.

    Turn t takes the next row of lane t % lanes. `picks` chooses from that list. With the lanes 0 to 4 and 5 to 9:

    >>> _dealt(2, 6, size=10, lanes=2, picks=np.arange(4))
    array([1, 2, 6, 7])
    """

    def taken_before(turn: int) -> np.ndarray:
        return ceil_div(turn - np.arange(lanes), lanes)

    lane_starts = offsets_of(taken_before(size))[:-1]
    first_places = lane_starts + taken_before(start)
    list_edges = offsets_of(taken_before(stop) - taken_before(start))
    lane = np.searchsorted(list_edges, picks, "right") - 1
    return first_places[lane] + picks - list_edges[lane]


@dataclass(frozen=True)
class MixOrder:
    """Rows are numbered through the datasets, one after another."""

    shard_rows: Sequence[np.ndarray]
    quotas: Sequence[int]
    shuffle: bool
    seed: int
    epoch: int
    global_batch: int
    buffer_steps: int
    _passes: dict[int, tuple[int, ShardSequence]] = field(default_factory=dict, init=False)  # Each dataset's latest.

    def rows(self, positions: np.ndarray) -> np.ndarray:
        size = self.buffer_steps * self.global_batch
        buffers = range(int(positions[0]) // size, int(positions[-1]) // size + 1)
        parts = np.split(positions, np.searchsorted(positions, [buffer * size for buffer in buffers[1:]]))
        return np.concatenate(
            [self._buffer(buffer, size)[part - buffer * size] for buffer, part in zip(buffers, parts, strict=True)]
        )

    def _buffer(self, buffer: int, size: int) -> np.ndarray:
        count = min(size, sum(self.quotas) - buffer * size)
        datasets, before = interleave(self.quotas, buffer * size, count)
        priorities = self._priorities(buffer, count) if self.shuffle else np.arange(count)
        rows, first_row = np.empty(count, np.int64), 0
        for dataset, shard_rows in enumerate(self.shard_rows):
            unfilled, dataset_rows = np.flatnonzero(datasets == dataset), int(shard_rows.sum())
            pass_number, turn = divmod(self.epoch * self.quotas[dataset] + before[dataset], dataset_rows)
            while len(unfilled):
                in_pass, unfilled = unfilled[: dataset_rows - turn], unfilled[dataset_rows - turn :]
                owed = self._pass(dataset, pass_number, turn, turn + len(in_pass), np.arange(len(in_pass)))
                rows[in_pass[np.argsort(priorities[in_pass])]] = first_row + owed
                pass_number, turn = pass_number + 1, 0
            first_row += dataset_rows
        return rows

    def _priorities(self, buffer: int, count: int) -> np.ndarray:
        """A distinct number for each position of a buffer, which rises with the slot."""
        steps, slots = ceil_div(count, self.global_batch), np.arange(min(count, self.global_batch))
        keys = scramble(make_key(self.seed, self.epoch, _BUFFERS, buffer), slots)
        return (slots[:, None] * steps + permutations(keys, steps)).T.ravel()[:count]

    def _pass(self, dataset: int, number: int, start: int, stop: int, picks: np.ndarray) -> np.ndarray:
        """Of the rows that a pass owes for its turns `start` up to `stop`, listed lane by lane, those at `picks`."""
        if not self.shuffle:
            return start + picks
        shard_rows = self.shard_rows[dataset]
        if dataset not in self._passes or self._passes[dataset][0] != number:
            self._passes[dataset] = number, ShardSequence(shard_rows, make_key(self.seed, number, _PASSES, dataset))
        lanes = max(1, MIX_LANES * self.quotas[dataset] // sum(self.quotas))
        return self._passes[dataset][1].rows(_dealt(start, stop, int(shard_rows.sum()), lanes, picks))
