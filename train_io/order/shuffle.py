"""Which row comes at each position of an epoch. Pure arithmetic: saved states rely on it, so it can never change.

An epoch is a flat list, in which position p is slot p % G of step p // G, for a global batch size G.

1. The shards, permuted and then rotated by a key made of the seed and epoch, are the epoch's *sequence*.
2. Its last N % G rows are the short last step. The rest is cut into min(G, 256) contiguous *lanes*, each of which
   fills its own few slots of every step. So a batch draws on distant rows, and each lane streams forwards.
3. A *buffer* is a range of steps. In each buffer, every slot takes the next contiguous rows of its lane, permuted.
   So a rank, which owns contiguous slots, needs only its own ranges of the shards.

With thousands of slots, 256 lanes would give a rank neighbouring rows, epoch after epoch. So from order version 2 on,
a step of more than 256 rows is *wide*: it has up to 8,192 lanes, which are dealt to the slots anew in each epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from train_io.arithmetic import ceil_div, mix_bits
from train_io.order.ranges import Ranges
from train_io.ragged import offsets_of

MAX_LANES = 256
LANE_BYTES = 1 << 20
MAX_WIDE_LANES = 8192
FEW_STEPS, SHORT_ROW_BYTES = 64, 2048
WIDE_BUFFER_STEPS, WIDE_SLOT_BYTES = 16, 256 << 10
MIN_ROW_BYTES = 512  # A row in a buffer also costs a few integers, however small it is.
_SHARDS, _ROTATION, _BUFFERS, _LANES = 0, 1, 2, 5


class Order(Protocol):
    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row at each of the rising `positions`. Its cost follows the buffers that they touch."""


class Rest(NamedTuple):
    """What is left of a dataset's pass: `indices` in its `sequence` of rows, numbered within the dataset."""

    sequence: Ranges | None  # None stands for the rest that an earlier phase left. See phases.py.
    indices: Ranges

    @classmethod
    def from_row(cls, first: int, size: int) -> "Rest":
        return cls(Ranges([0], [size]), Ranges([first], [size]))


class ResumableOrder(Order, Protocol):
    def rests(self, position: int, datasets: Sequence[int]) -> list[Rest]:
        """For each of `datasets`, once all before `position` has come. A pass that ended its epoch's rows has none."""


def scramble(key: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """A 64-bit hash of each value under a key (SplitMix64). NumPy's generators may change between its releases."""
    return mix_bits(key + (np.atleast_1d(values).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))


def make_key(*numbers: int) -> np.ndarray:
    """Each number is hashed in turn, so (seed 1, epoch 0) has nothing in common with (seed 0, epoch 1)."""
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = scramble(key, number % (1 << 64))
    return key


def permutations(keys: np.ndarray, size: int) -> np.ndarray:
    """A permutation of range(size) for each key, along a new last axis."""
    # With the index in the low bits there are no ties, so the result does not depend on how NumPy sorts.
    low = np.uint64((1 << size.bit_length()) - 1)
    indices = np.arange(size, dtype=np.uint64)
    tagged = scramble(keys[..., None], indices) & ~low | indices
    tagged.sort()
    return (tagged & low).view(np.int64)


def lane_rows(row_bytes: int) -> int:
    """The rows that a lane holds in a shuffle buffer of the default size."""
    return max(1, LANE_BYTES // max(row_bytes, MIN_ROW_BYTES))


def wide_buffer_steps(row_bytes: int) -> int:
    """The fewest steps in a default buffer of wide steps. Two rows of a lane share a step once in so many buffers."""
    return max(1, min(WIDE_BUFFER_STEPS, WIDE_SLOT_BYTES // row_bytes))


def wide_lane_width(global_batch: int, steps: int, row_bytes: int) -> int:
    """The slots of a lane, in an epoch of `steps` wide steps.

    It is a power of two, as a rank's rows in a step usually are a multiple of that, and it then owns whole lanes. Over
    few steps, or with short rows, a lane of one slot would give ranges hardly longer than the blocks that hold them.
    """
    width = 1 << (ceil_div(global_batch, MAX_WIDE_LANES) - 1).bit_length()
    if steps < FEW_STEPS or (row_bytes <= SHORT_ROW_BYTES and global_batch >= 4 * MAX_LANES):
        return max(width, 4)
    return width


@dataclass(frozen=True)
class Lanes:
    """Lane i fills the slots edges[i]:edges[i + 1]. The lanes before it in the sequence have slots_before[i] slots."""

    edges: np.ndarray
    slots_before: np.ndarray

    @classmethod
    def in_order(cls, global_batch: int) -> "Lanes":
        count = min(global_batch, MAX_LANES)
        edges = np.arange(count + 1) * global_batch // count
        return cls(edges, edges[:-1])

    @classmethod
    def wide(cls, global_batch: int, width: int, key: np.ndarray) -> "Lanes":
        edges = np.append(np.arange(0, global_batch, width), global_batch)
        in_sequence = permutations(key, len(edges) - 1)[0]
        slots_before = np.empty_like(in_sequence)
        slots_before[in_sequence] = offsets_of(np.diff(edges)[in_sequence])[:-1]
        return cls(edges, slots_before)

    def of(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the lane of each slot: its `slots_before`, its first slot, and its width."""
        lanes = np.searchsorted(self.edges, slots, "right") - 1
        return self.slots_before[lanes], self.edges[lanes], self.edges[lanes + 1] - self.edges[lanes]


class ShardSequence:
    """A dataset's rows with the shards permuted and the start rotated."""

    def __init__(self, shard_rows: np.ndarray, key: np.ndarray) -> None:
        shards = permutations(scramble(key, _SHARDS), len(shard_rows))[0]
        self._ends = np.cumsum(shard_rows[shards])
        self._shifts = np.cumsum(shard_rows)[shards] - self._ends
        self._rotation = int(scramble(key, _ROTATION)[0]) % int(self._ends[-1])

    def rows(self, indices: np.ndarray) -> np.ndarray:
        indices = indices + self._rotation
        indices[indices >= self._ends[-1]] -= self._ends[-1]
        return indices + self._shifts[np.searchsorted(self._ends, indices, "right")]

    def ranges(self) -> Ranges:
        size, starts = self._ends[-1], np.append(0, self._ends[:-1])
        permuted = Ranges(starts + self._shifts, self._ends + self._shifts)
        return permuted.select(Ranges([self._rotation, 0], [size, self._rotation]))


@dataclass(frozen=True)
class StoredOrder:
    """Datasets one after another, each from its row `starts` to its end. Row 0 of each is numbered `first_rows`."""

    first_rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return Ranges(self.first_rows + self.starts, self.first_rows + self.sizes).at(positions)

    def rests(self, position: int, datasets: Sequence[int]) -> list[Rest]:
        next_rows = self.starts + np.maximum(0, position - offsets_of(self.sizes - self.starts)[:-1])
        return [Rest.from_row(next_rows[dataset], self.sizes[dataset]) for dataset in datasets]


@dataclass(frozen=True)
class ShuffledOrder:
    """One dataset's epoch. Here are 13 rows in steps of 2, with buffers of 3 steps:

    >>> rows = ShuffledOrder(np.array([13]), seed=1, epoch=0, global_batch=2, buffer_steps=3).rows(np.arange(13))
    >>> rows[0:12:2].tolist(), rows[1:12:2].tolist(), int(rows[12])  # Slot 0, slot 1, and the short last step.
    ([12, 10, 11, 0, 1, 2], [5, 3, 4, 6, 8, 7], 9)

    The sequence is 10, 11, 12, 0, ..., 9. Each slot has six rows of it as its lane, and permutes them three at a time.
    """

    shard_rows: np.ndarray
    seed: int
    epoch: int
    global_batch: int
    buffer_steps: int
    lane_width: int | None = None  # For wide steps.
    # For the rest of an epoch: how many rows have come already, and the others, which are then its sequence.
    first_turn: int = field(default=0, kw_only=True)
    unseen: Ranges | None = field(default=None, kw_only=True)

    @cached_property
    def _size(self) -> int:
        return int(self.shard_rows.sum()) - self.first_turn

    @cached_property
    def _lanes(self) -> Lanes:
        if self.lane_width:
            return Lanes.wide(self.global_batch, self.lane_width, make_key(self.seed, self.epoch, _LANES))
        return Lanes.in_order(self.global_batch)

    @cached_property
    def _sequence(self) -> ShardSequence:
        return ShardSequence(self.shard_rows, make_key(self.seed, self.epoch))

    def rows(self, positions: np.ndarray) -> np.ndarray:
        steps = self._size // self.global_batch
        indices = positions.copy()
        if full := int(np.searchsorted(positions, steps * self.global_batch)):
            indices[:full] = self._indices(positions[:full], steps)
        return self._sequence.rows(indices) if self.unseen is None else self.unseen.at(indices)

    def rests(self, position: int, datasets: Sequence[int]) -> list[Rest]:
        indices = self._taken(position, self._size // self.global_batch).missing(0, self._size)
        return [Rest(None if self.first_turn else self._sequence.ranges(), indices)]

    def _taken(self, position: int, steps: int) -> Ranges:
        """The indices before `position`: a range of each lane for the whole buffers, and single ones after those."""
        if position >= steps * self.global_batch:
            return Ranges([0], [position])
        steps_before = position // self.global_batch // self.buffer_steps * self.buffer_steps
        starts = self._lanes.slots_before * steps
        taken = Ranges(starts, starts + steps_before * np.diff(self._lanes.edges))
        in_buffer = np.arange(steps_before * self.global_batch, position)
        return taken + Ranges.of(self._indices(in_buffer, steps)) if len(in_buffer) else taken

    def _indices(self, positions: np.ndarray, steps: int) -> np.ndarray:
        step, slot = np.divmod(positions, self.global_batch)
        lowest = int(slot.min())
        is_used = np.bincount(slot - lowest) > 0  # In a short step, a rank has slots that lie far from its own.
        slots, columns = lowest + np.flatnonzero(is_used), np.cumsum(is_used)[slot - lowest] - 1
        first, last = int(step[0]) // self.buffer_steps, int(step[-1]) // self.buffer_steps
        whole = steps // self.buffer_steps  # The buffer after these is shorter.
        tables = []
        if first < whole:
            tables.append(self._table(np.arange(first, min(last + 1, whole)), self.buffer_steps, slots, steps))
        if last == whole:
            tables.append(self._table(np.array([last]), steps % self.buffer_steps, slots, steps))
        return np.concatenate(tables).take((step - first * self.buffer_steps) * len(slots) + columns)

    def _table(self, buffers: np.ndarray, length: int, slots: np.ndarray, steps: int) -> np.ndarray:
        """The indices in the sequence, by step and slot, for consecutive buffers of `length` steps."""
        slots_before, first_slot, width = self._lanes.of(slots)
        buffers = buffers[:, None]
        starts = slots_before * steps + buffers * self.buffer_steps * width + (slots - first_slot) * length
        keys = scramble(scramble(make_key(self.seed, self.epoch, _BUFFERS), buffers), slots)
        return (starts[..., None] + permutations(keys, length)).transpose(0, 2, 1).reshape(-1, len(slots))
