"""The order of a `Mix`, and of a list of datasets. Like shuffle.py it is pure arithmetic, and can never change.

1. Each dataset has a *quota* of an epoch's positions, spread evenly through them.
2. Each is an endless *stream* of passes over all its rows, which runs on from one epoch to the next. A pass is its
   sequence (see shuffle.py) cut into lanes, which are dealt from in turn.
3. In each buffer, the rows that a pass owes go, lane by lane, to its positions, slot by slot and permuted within a
   slot. So a rank again needs only its own ranges, and no pass overtakes another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.order.ranges import Ranges
from train_io.order.shuffle import Rest, ShardSequence, make_key, permutations, scramble
from train_io.ragged import offsets_of

# Shared out by weight. It does not follow the batch size, as a pass must survive a change of that between epochs.
MIX_LANES = 64
LONG_PERIOD = 10**6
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


def period_of(weights: Sequence[float], epoch_rows: int) -> int:
    """The epochs over which whole rows are shared out: 1, if that misses no weight by more than a millionth of it."""
    rows_per_weight = epoch_rows / sum(map(Fraction, weights))
    pairs = zip(apportion(weights, epoch_rows), weights, strict=True)
    errors = [abs(quota / (Fraction(weight) * rows_per_weight) - 1) for quota, weight in pairs]
    return 1 if max(errors) * LONG_PERIOD <= 1 else LONG_PERIOD


def interleave(quotas: Sequence[int], start: int, count: int) -> tuple[np.ndarray, list[int]]:
    """The dataset at each of `count` positions from `start`, and how many earlier positions each one has had.

    Two halves share positions as a line is drawn on pixels, and so on down: each level strays by under one row.
    """
    if len(quotas) == 1:
        return np.zeros(count, np.int64), [start]
    if not sum(quotas):
        return np.zeros(0, np.int64), [0] * len(quotas)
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


def _dealt(start: int, stop: int, size: int, lanes: int) -> Ranges:
    """The indices that turns `start` up to `stop` of a pass take from its sequence of `size` rows, lane by lane.

    Turn t takes the next row of lane t % lanes. With the lanes 0 to 4 and 5 to 9:

    >>> _dealt(2, 6, size=10, lanes=2).at(np.arange(4))
    array([1, 2, 6, 7])
    """

    def taken_before(turn: int) -> np.ndarray:
        return ceil_div(turn - np.arange(lanes), lanes)

    lane_starts = offsets_of(taken_before(size))[:-1]
    return Ranges(lane_starts + taken_before(start), lane_starts + taken_before(stop))


@dataclass(frozen=True)
class Streams:
    """Where each dataset's stream stands. Its *turns* count from the start of its first pass in this phase."""

    turns_before: Sequence[int]  # Before this epoch.
    weights: Sequence[int]  # The quotas of whole epochs.
    phase_number: int
    first_turns: Sequence[int]  # The turns of the first pass that earlier phases took.
    unseen: Sequence[Ranges | None]  # If they took any: the rows that they left, which are that pass's sequence.


class Turns(NamedTuple):
    """How far a stream is: all turns before `start` have come, none from `stop` on, and of the others those `taken`.

    In between, each pass's turns are numbered lane by lane.
    """

    start: int
    stop: int
    taken: Ranges = Ranges([], [])


@dataclass(frozen=True)
class MixOrder:
    """Rows are numbered through the datasets, one after another. Without `streams`, the data has never changed."""

    shard_rows: Sequence[np.ndarray]
    quotas: Sequence[int]
    shuffle: bool
    seed: int
    epoch: int
    global_batch: int
    buffer_steps: int
    streams: Streams | None = field(default=None, kw_only=True)
    _passes: dict[int, tuple[int, ShardSequence]] = field(default_factory=dict, init=False)  # Each dataset's latest.

    @cached_property
    def _streams(self) -> Streams:
        count, turns_before = len(self.quotas), [self.epoch * quota for quota in self.quotas]
        return self.streams or Streams(turns_before, self.quotas, 0, [0] * count, [None] * count)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        size = self.buffer_steps * self.global_batch
        buffers = range(int(positions[0]) // size, int(positions[-1]) // size + 1)
        parts = np.split(positions, np.searchsorted(positions, [buffer * size for buffer in buffers[1:]]))
        return np.concatenate(
            [self._buffer(buffer, size)[part - buffer * size] for buffer, part in zip(buffers, parts, strict=True)]
        )

    def rests(self, position: int, datasets: Sequence[int]) -> list[Rest]:
        if 0 < position < sum(self.quotas):
            turns = self._turns_at(position, datasets)
        else:
            edges = self.turns_before(position)
            turns = [Turns(edges[dataset], edges[dataset]) for dataset in datasets]
        return [self._rest(dataset, each) for dataset, each in zip(datasets, turns, strict=True)]

    def quotas_left(self, position: int) -> list[int]:
        """Each dataset's rows from a position within the epoch to its end."""
        turns = self._turns_at(position, range(len(self.quotas)))
        ends = self.turns_before(sum(self.quotas))
        return [end - each.start - len(each.taken) for end, each in zip(ends, turns, strict=True)]

    def turns_before(self, position: int) -> list[int]:
        """Each dataset's turns before a position at which a buffer begins."""
        in_epoch = interleave(self.quotas, position, 0)[1]
        return [before + count for before, count in zip(self._streams.turns_before, in_epoch, strict=True)]

    def _buffer(self, buffer: int, size: int) -> np.ndarray:
        owners, priorities = self._owners_and_priorities(buffer, size)
        rows, first_row = np.empty(len(owners), np.int64), 0
        for dataset, first_turn in enumerate(self.turns_before(buffer * size)):
            for pass_number, turn, indices in self._pass_indices(dataset, first_turn, owners, priorities):
                owed = self._pass(dataset, pass_number, turn, turn + len(indices), np.arange(len(indices)))
                rows[indices] = first_row + owed
            first_row += int(self.shard_rows[dataset].sum())
        return rows

    def _owners_and_priorities(self, buffer: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position of a buffer: its dataset, and a distinct number that rises with the slot."""
        count = min(size, sum(self.quotas) - buffer * size)
        owners = interleave(self.quotas, buffer * size, count)[0]
        if not self.shuffle:
            return owners, np.arange(count)
        steps, slots = ceil_div(count, self.global_batch), np.arange(min(count, self.global_batch))
        keys = scramble(make_key(self.seed, self.epoch, _BUFFERS, buffer), slots)
        return owners, (slots[:, None] * steps + permutations(keys, steps)).T.ravel()[:count]

    def _pass_indices(
        self, dataset: int, first_turn: int, owners: np.ndarray, priorities: np.ndarray
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each pass in a buffer: its number, its first turn there, and the indices to which it deals, in order."""
        unfilled, dataset_rows = np.flatnonzero(owners == dataset), int(self.shard_rows[dataset].sum())
        pass_number, turn = divmod(first_turn, dataset_rows)
        while len(unfilled):
            in_pass, unfilled = unfilled[: dataset_rows - turn], unfilled[dataset_rows - turn :]
            yield pass_number, turn, in_pass[np.argsort(priorities[in_pass])]
            pass_number, turn = pass_number + 1, 0

    def _pass(self, dataset: int, number: int, start: int, stop: int, picks: np.ndarray) -> np.ndarray:
        """Of the rows that a pass owes for its turns `start` up to `stop`, listed lane by lane, those at `picks`."""
        if not self.shuffle:
            return start + picks
        indices = self._indices(dataset, number, start, stop).at(picks)
        unseen = self._streams.unseen[dataset]
        return (
            unseen.at(indices) if number == 0 and unseen is not None else self._sequence(dataset, number).rows(indices)
        )

    def _indices(self, dataset: int, number: int, start: int, stop: int) -> Ranges:
        """Where a pass's turns `start` up to `stop` lie in its sequence."""
        weights, earlier = self._streams.weights, self._taken_earlier(dataset, number)
        lanes = max(1, MIX_LANES * weights[dataset] // sum(weights))
        return _dealt(start - earlier, stop - earlier, int(self.shard_rows[dataset].sum()) - earlier, lanes)

    def _taken_earlier(self, dataset: int, number: int) -> int:
        return self._streams.first_turns[dataset] if number == 0 else 0

    def _sequence(self, dataset: int, number: int) -> ShardSequence:
        if dataset not in self._passes or self._passes[dataset][0] != number:
            phase = [self._streams.phase_number] if self._streams.phase_number else []  # Each counts passes from 0.
            key = make_key(self.seed, number, _PASSES, dataset, *phase)
            self._passes[dataset] = number, ShardSequence(self.shard_rows[dataset], key)
        return self._passes[dataset][1]

    def _turns_at(self, position: int, datasets: Sequence[int]) -> list[Turns]:
        return self._turns_in_buffer(position, self.buffer_steps * self.global_batch, datasets)

    def _turns_in_buffer(self, position: int, size: int, datasets: Sequence[int]) -> list[Turns]:
        buffer, delivered = divmod(position, size)
        owners, priorities = self._owners_and_priorities(buffer, size)
        first_turns, turns = self.turns_before(buffer * size), []
        for dataset in datasets:
            start = first_turns[dataset]
            passes = [indices for _, _, indices in self._pass_indices(dataset, start, owners, priorities)]
            has_come = np.concatenate(passes) < delivered if passes else np.zeros(0, bool)
            turns.append(Turns(start, start + len(has_come), Ranges.of(start + np.flatnonzero(has_come))))
        return turns

    def _rest(self, dataset: int, turns: Turns) -> Rest:
        """Of the first pass that is not complete.

        Say that a dataset of 10 rows has two lanes, 0 to 4 and 5 to 9. The turns before the buffer, 0 and 1, took the
        indices 0 and 5. The buffer has the turns 2 to 5, and so owes 1, 2, 6 and 7, of which the first and third came:

        >>> order = MixOrder([np.array([10]), np.array([310])], [10, 310], True, 0, 0, 32, 4)
        >>> order._rest(0, Turns(2, 6, Ranges.of(np.array([2, 4])))).indices.at(np.arange(6))
        array([2, 3, 4, 7, 8, 9])
        """
        size, waiting = int(self.shard_rows[dataset].sum()), turns.taken.missing(turns.start, turns.stop)
        next_turn = int(waiting.starts[0]) if len(waiting) else turns.stop
        number, turn = divmod(next_turn, size)
        if turn == 0 and next_turn == self._streams.turns_before[dataset] + self.quotas[dataset]:
            return Rest.from_row(size, size)
        if not self.shuffle:
            return Rest.from_row(turn, size)
        pass_start, earlier = number * size, self._taken_earlier(dataset, number)
        start, stop = max(turns.start - pass_start, 0), min(turns.stop - pass_start, size)
        picks = turns.taken.within(pass_start + start, pass_start + stop)
        taken = self._indices(dataset, number, earlier, start) + self._indices(dataset, number, start, stop).select(
            picks
        )
        sequence = None if earlier else self._sequence(dataset, number).ranges()
        return Rest(sequence, taken.missing(0, size - earlier))
