"""The order of a `Mix` for wide steps: those of more than 256 rows, in order version 2. It can never change.

An epoch takes the same rows from the same passes as in mix_order.py, so a run may switch between the two when an epoch
ends. But there a rank takes a little of every dataset, and here it keeps to a few of them for thousands of steps:

1. An epoch is cut into *rounds* of steps. In each, the datasets' quotas lie end to end, and are cut into the wide lanes
   of shuffle.py. So most lanes hold one dataset. Where several share a lane, they are spread evenly through it.
2. A dataset's steps in a round are cut into *spans*: a step in which a pass ends is a span of its own.
3. The rows that a span owes go to its lanes, one contiguous range each. So no pass overtakes another.
4. Within a lane, rows are permuted one buffer at a time.

A *cell* is a position in a lane. A lane that is 4 slots wide has the cells 0 to 3 in a round's first step, and so on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.order.mix_order import MixOrder, Turns, interleave
from train_io.order.ranges import Ranges
from train_io.order.shuffle import Lanes, make_key, permutations, scramble
from train_io.ragged import offsets_of

ROUND_STEPS = 4096
_LANES, _BUFFERS = 6, 7


class _Round:
    """Which dataset has each cell. Lanes are numbered here as they lie end to end, and not by their slots."""

    def __init__(self, order: "WideMixOrder", number: int, first_step: int, steps: int) -> None:
        self.number, self.first_step, self.steps = number, first_step, steps
        self.turns_before = order.turns_before(first_step * order.global_batch)
        turns_after = order.turns_before((first_step + steps) * order.global_batch)
        self.quota_edges = offsets_of(np.subtract(turns_after, self.turns_before))
        self.lanes = Lanes.wide(order.global_batch, order.lane_width, make_key(order.seed, order.epoch, _LANES, number))
        self.slots_before = np.append(np.sort(self.lanes.slots_before), order.global_batch)
        self.widths = np.diff(self.slots_before)
        self.lane_edges = self.slots_before * steps

    def locate(self, steps: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lane, the cell and the dataset of each position."""
        slots_before, first_slot, width = self.lanes.of(slots)
        lanes, cells = np.searchsorted(self.slots_before, slots_before), steps * width + slots - first_slot
        datasets = np.searchsorted(self.quota_edges, self.lane_edges[lanes], "right") - 1
        is_shared = self.quota_edges[datasets + 1] < self.lane_edges[lanes + 1]
        for lane, members in _groups(lanes, np.flatnonzero(is_shared)):
            datasets[members] = self.datasets_in(lane)[cells[members]]
        return lanes, cells, datasets

    def datasets_in(self, lane: int) -> np.ndarray:
        """The dataset of each of a lane's cells."""
        start, stop = self.lane_edges[lane : lane + 2].tolist()
        quotas = np.diff(self.quota_edges.clip(start, stop))
        present = np.flatnonzero(quotas)
        return present[interleave(quotas[present].tolist(), 0, stop - start)[0]]


class _Holding:
    """Counts one dataset's cells in a round. It has all those of its lanes, except in the first and the last."""

    def __init__(self, round_: _Round, dataset: int) -> None:
        self._round = round_
        start, stop = round_.quota_edges[dataset : dataset + 2]
        self._first, self._last = (np.searchsorted(round_.lane_edges, [start, stop - 1], "right") - 1).tolist()
        self.lanes = np.arange(self._first, self._last + 1)
        self._counts = {lane: offsets_of(round_.datasets_in(lane) == dataset) for lane in {self._first, self._last}}

    def in_lane(self, lanes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """How many it has in each of `lanes` before the matching one of `cells`."""
        counts = cells.copy()
        for lane, counts_before in self._counts.items():
            counts[lanes == lane] = counts_before[cells[lanes == lane]]
        return counts

    def in_earlier_lanes(self, lanes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """How many it has in all the lanes before each of `lanes`, before the matching one of `steps`."""
        in_first = self._counts[self._first][steps * self._round.widths[self._first]]
        slots_between = self._round.slots_before[lanes] - self._round.slots_before[self._first + 1]
        return np.where(lanes == self._first, 0, in_first + steps * slots_between)

    def before_each_step(self) -> np.ndarray:
        """How many it has in all lanes before each step, and at the round's end."""
        steps = np.arange(self._round.steps + 1)
        last = np.full_like(steps, self._last)
        return self.in_earlier_lanes(last, steps) + self.in_lane(last, steps * self._round.widths[self._last])


class _Spans:
    """One dataset's spans in a round, and the turns of its cells, which are numbered lane by lane within each span."""

    def __init__(self, order: "WideMixOrder", round_: _Round, dataset: int) -> None:
        self._round, self._holding, self._buffer_steps = round_, _Holding(round_, dataset), order.buffer_steps
        self._key = make_key(order.seed, order.epoch, _BUFFERS, round_.number, dataset)
        self.turns_before = round_.turns_before[dataset] + self._holding.before_each_step()
        ending_steps = np.flatnonzero(np.diff(self.turns_before // int(order.shard_rows[dataset].sum())))
        self.edges = np.unique(np.concatenate([[0, round_.steps], ending_steps, ending_steps + 1]))

    def at(self, steps: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, steps, "right") - 1

    def turn_range(self, span: int) -> list[int]:
        return self.turns_before[self.edges[span : span + 2]].tolist()

    def turns(self, lanes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The turn of each of some cells. Those that share a lane, a buffer and a span are permuted.

        Say that the dataset has two lanes of one slot, a span of four steps from turn 0, and buffers of two steps:

        | steps | lane 0 has, in some order | lane 1 has |
        | 0, 1  | turns 0, 1                | 4, 5       |
        | 2, 3  | turns 2, 3                | 6, 7       |

        So each lane takes one contiguous range of the span's turns, a buffer at a time.
        """
        holding, widths = self._holding, self._round.widths[lanes]
        steps = cells // widths
        spans, buffer_start = self.at(steps), steps // self._buffer_steps * self._buffer_steps
        start = np.maximum(self.edges[spans], buffer_start)
        stop = np.minimum(self.edges[spans + 1], buffer_start + self._buffer_steps)
        low, high = holding.in_lane(lanes, start * widths), holding.in_lane(lanes, stop * widths)
        keys = scramble(scramble(self._key, lanes), start)
        return self._turns_of(lanes, spans, low + _permuted(holding.in_lane(lanes, cells) - low, high - low, keys))

    def taken_before_buffer(self, step: int) -> Ranges:
        """In the span of `step`, the turns that earlier buffers took: a range for each lane."""
        lanes = self._holding.lanes
        spans, widths = self.at(np.full_like(lanes, step)), self._round.widths[lanes]
        first, stop = self.edges[spans], np.maximum(self.edges[spans], step // self._buffer_steps * self._buffer_steps)
        starts = self._turns_of(lanes, spans, self._holding.in_lane(lanes, first * widths))
        return Ranges(starts, self._turns_of(lanes, spans, self._holding.in_lane(lanes, stop * widths)))

    def _turns_of(self, lanes: np.ndarray, spans: np.ndarray, in_lane: np.ndarray) -> np.ndarray:
        """`in_lane` counts the dataset's cells in each lane from the round's start."""
        holding, start, stop = self._holding, self.edges[spans], self.edges[spans + 1]
        ahead = holding.in_earlier_lanes(lanes, stop) - holding.in_earlier_lanes(lanes, start)
        return self.turns_before[start] + ahead + in_lane - holding.in_lane(lanes, start * self._round.widths[lanes])


@dataclass(frozen=True)
class WideMixOrder(MixOrder):
    lane_width: int

    @property
    def _whole_steps(self) -> int:
        return sum(self.quotas) // self.global_batch

    @property
    def _round_steps(self) -> int:
        return ceil_div(ROUND_STEPS, self.buffer_steps) * self.buffer_steps

    def _round(self, number: int) -> _Round:
        first_step = number * self._round_steps
        return _Round(self, number, first_step, min(self._round_steps, self._whole_steps - first_step))

    def rows(self, positions: np.ndarray) -> np.ndarray:
        steps, slots = np.divmod(positions, self.global_batch)
        first_rows = offsets_of([shard_rows.sum() for shard_rows in self.shard_rows])
        rows = np.empty_like(positions)
        for number, in_round in _groups(steps // self._round_steps, np.flatnonzero(steps < self._whole_steps)):
            round_ = self._round(number)
            lanes, cells, datasets = round_.locate(steps[in_round] - round_.first_step, slots[in_round])
            for dataset, own in _groups(datasets, np.arange(len(datasets))):
                rows[in_round[own]] = first_rows[dataset] + self._dataset_rows(round_, dataset, lanes[own], cells[own])
        is_last = steps == self._whole_steps
        if is_last.any():  # The short last step is a buffer of mix_order.py.
            rows[is_last] = self._buffer(self._whole_steps, self.global_batch)[slots[is_last]]
        return rows

    def _dataset_rows(self, round_: _Round, dataset: int, lanes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The rows of `dataset` at some of its cells."""
        spans, dataset_rows = _Spans(self, round_, dataset), int(self.shard_rows[dataset].sum())
        turns = spans.turns(lanes, cells)
        rows = np.empty_like(turns)
        for span, in_span in _groups(spans.at(cells // round_.widths[lanes]), np.arange(len(turns))):
            for number, own in _groups(turns // dataset_rows, in_span):
                pass_start = number * dataset_rows
                start, stop = (min(max(turn - pass_start, 0), dataset_rows) for turn in spans.turn_range(span))
                rows[own] = self._pass(dataset, number, start, stop, turns[own] - pass_start - start)
        return rows

    def _turns_at(self, position: int, datasets: Sequence[int]) -> list[Turns]:
        if position >= self._whole_steps * self.global_batch:
            return self._turns_in_buffer(position, self.global_batch, datasets)
        round_ = self._round(position // self.global_batch // self._round_steps)
        position -= round_.first_step * self.global_batch
        step, buffer_size = position // self.global_batch, self.buffer_steps * self.global_batch
        steps, slots = np.divmod(np.arange(position // buffer_size * buffer_size, position), self.global_batch)
        lanes, cells, owners = round_.locate(steps, slots)
        turns = []
        for dataset in datasets:
            if round_.quota_edges[dataset] == round_.quota_edges[dataset + 1]:
                turns.append(Turns(round_.turns_before[dataset], round_.turns_before[dataset]))
                continue
            spans = _Spans(self, round_, dataset)
            [span] = spans.at(np.array([step]))
            own = (owners == dataset) & (steps >= spans.edges[span])
            start, stop = spans.turn_range(span)
            in_buffer = Ranges.of(spans.turns(lanes[own], cells[own]))
            turns.append(Turns(start, stop, spans.taken_before_buffer(step) + in_buffer))
        return turns


def _groups(labels: np.ndarray, indices: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each label that occurs at `indices`, with the indices that have it."""
    indices = indices[np.argsort(labels[indices], kind="stable")]
    found, starts = np.unique(labels[indices], return_index=True)
    return list(zip(found.tolist(), np.split(indices, starts)[1:], strict=True))


def _permuted(numbers: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each number goes in the permutation of range(size) that its key gives."""
    results = np.empty_like(numbers)
    for size, members in _groups(sizes, np.arange(len(sizes))):
        distinct_keys, which = np.unique(keys[members], return_inverse=True)
        results[members] = permutations(distinct_keys, size)[which, numbers[members]]
    return results
