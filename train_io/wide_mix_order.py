"""The order of a `Mix` for wide steps: those of more than 256 rows, in state version 2. It can never change.

An epoch takes the same rows from the same passes as in mix_order.py, so a run may switch between the two when an epoch
ends. But there a rank takes a little of every dataset, and here it keeps to a few of them for thousands of steps:

1. An epoch is cut into *rounds* of steps. In each, the datasets' quotas lie end to end, and are cut into the wide lanes
   of order.py. So most lanes hold one dataset. Where several share a lane, they are spread evenly through it.
2. A dataset's steps in a round are cut into *spans*: a step in which a pass ends is a span of its own.
3. The rows that a span owes go to its lanes, one contiguous stretch each. So no pass overtakes another.
4. Within a lane, rows are permuted one buffer at a time.

A *cell* is a position in a lane. A lane that is 4 slots wide has the cells 0 to 3 in a round's first step, and so on.
"""

from dataclasses import dataclass

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.mix_order import MixOrder, interleave
from train_io.order import Lanes, make_key, permutations, scramble
from train_io.ragged import offsets_of

ROUND_STEPS = 4096
_LANES, _BUFFERS = 6, 7


class _Round:
    """Which dataset has each cell. Lanes are numbered here as they lie end to end, and not by their slots."""

    def __init__(self, order: "WideMixOrder", number: int, first_step: int, steps: int) -> None:
        self.number, self.steps = number, steps
        self.rows_before = interleave(order.quotas, first_step * order.global_batch, 0)[1]
        rows_after = interleave(order.quotas, (first_step + steps) * order.global_batch, 0)[1]
        self.quota_edges = offsets_of(np.subtract(rows_after, self.rows_before))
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


@dataclass(frozen=True)
class WideMixOrder(MixOrder):
    lane_width: int

    def rows(self, positions: np.ndarray) -> np.ndarray:
        steps, slots = np.divmod(positions, self.global_batch)
        whole_steps = sum(self.quotas) // self.global_batch
        round_steps = ceil_div(ROUND_STEPS, self.buffer_steps) * self.buffer_steps
        first_rows = offsets_of([shard_rows.sum() for shard_rows in self.shard_rows])
        rows = np.empty_like(positions)
        for number, in_round in _groups(steps // round_steps, np.flatnonzero(steps < whole_steps)):
            first_step = number * round_steps
            round_ = _Round(self, number, first_step, min(round_steps, whole_steps - first_step))
            lanes, cells, datasets = round_.locate(steps[in_round] - first_step, slots[in_round])
            for dataset, own in _groups(datasets, np.arange(len(datasets))):
                rows[in_round[own]] = first_rows[dataset] + self._dataset_rows(round_, dataset, lanes[own], cells[own])
        is_last = steps == whole_steps
        if is_last.any():  # The short last step is a buffer of mix_order.py.
            rows[is_last] = self._buffer(whole_steps, self.global_batch)[slots[is_last]]
        return rows

    def _dataset_rows(self, round_: _Round, dataset: int, lanes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The rows of `dataset` at some of its cells."""
        holding, widths = _Holding(round_, dataset), round_.widths[lanes]
        steps, dataset_rows = cells // widths, int(self.shard_rows[dataset].sum())
        first_pass, first_turn = divmod(self.epoch * self.quotas[dataset] + round_.rows_before[dataset], dataset_rows)
        turns_before = first_turn + holding.before_each_step()

        ending_steps = np.flatnonzero(np.diff(turns_before // dataset_rows))
        span_edges = np.unique(np.concatenate([[0, round_.steps], ending_steps, ending_steps + 1]))
        spans = np.searchsorted(span_edges, steps, "right") - 1
        span_start, span_stop = span_edges[spans], span_edges[spans + 1]

        # Permute the dataset's cells that share a lane, a buffer and a span.
        buffer_start = steps // self.buffer_steps * self.buffer_steps
        start, stop = np.maximum(span_start, buffer_start), np.minimum(span_stop, buffer_start + self.buffer_steps)
        low, high = holding.in_lane(lanes, start * widths), holding.in_lane(lanes, stop * widths)
        keys = scramble(scramble(make_key(self.seed, self.epoch, _BUFFERS, round_.number, dataset), lanes), start)
        in_lane = low + _permuted(holding.in_lane(lanes, cells) - low, high - low, keys)

        # Number the span's cells lane by lane, from its first turn.
        ahead = holding.in_earlier_lanes(lanes, span_stop) - holding.in_earlier_lanes(lanes, span_start)
        numbers = turns_before[span_start] + ahead + in_lane - holding.in_lane(lanes, span_start * widths)

        rows = np.empty_like(numbers)
        for span, in_span in _groups(spans, np.arange(len(spans))):
            span_turns = turns_before[span_edges[span : span + 2]]
            for later, own in _groups(numbers[in_span] // dataset_rows, np.arange(len(in_span))):
                first, last = (span_turns - later * dataset_rows).clip(0, dataset_rows).tolist()
                picks = numbers[in_span[own]] - later * dataset_rows - first
                rows[in_span[own]] = self._pass(dataset, first_pass + later, first, last, picks)
        return rows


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
