"""Which row comes at each position of an epoch. Pure arithmetic: saved states rely on it, so it can never change.

An epoch is a flat list, in which position p is slot p % G of step p // G, for a global batch size G.

1. The shards, permuted and then rotated by a key made of the seed and epoch, are the epoch's *sequence*.
2. Its last N % G rows are the short last step. The rest is cut into min(G, 256) contiguous *lanes*, each of which
   fills its own few slots of every step. So a batch draws on distant places, and each lane streams forwards.
3. A *buffer* is a stretch of steps. In each buffer, every slot takes the next contiguous rows of its lane, permuted.
   So a rank, which owns contiguous slots, needs only its own stretches of the shards.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from train_io.arithmetic import mix_bits

MAX_LANES = 256
LANE_BYTES = 1 << 20
MIN_ROW_BYTES = 512  # A row in a buffer also costs a few integers, however small it is.
_SHARDS, _ROTATION, _BUFFERS = range(3)


class Order(Protocol):
    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row at each of the rising `positions`. Its cost follows the buffers that they touch."""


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


class ShardSequence:
    """A dataset's rows with the shards permuted and the start rotated."""

    def __init__(self, shard_rows: np.ndarray, key: np.ndarray) -> None:
        shards = permutations(scramble(key, _SHARDS), len(shard_rows))[0]
        self._ends = np.cumsum(shard_rows[shards])
        self._shifts = np.cumsum(shard_rows)[shards] - self._ends
        self._rotation = int(scramble(key, _ROTATION)[0]) % int(self._ends[-1])

    def rows(self, places: np.ndarray) -> np.ndarray:
        places = places + self._rotation
        places[places >= self._ends[-1]] -= self._ends[-1]
        return places + self._shifts[np.searchsorted(self._ends, places, "right")]


class StoredOrder:
    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions


@dataclass(frozen=True)
class ShuffledOrder:
    shard_rows: np.ndarray
    seed: int
    epoch: int
    global_batch: int
    buffer_steps: int

    @cached_property
    def _sequence(self) -> ShardSequence:
        return ShardSequence(self.shard_rows, make_key(self.seed, self.epoch))

    def rows(self, positions: np.ndarray) -> np.ndarray:
        steps = int(self.shard_rows.sum()) // self.global_batch
        places = positions.copy()
        if full := int(np.searchsorted(positions, steps * self.global_batch)):
            places[:full] = self._places(positions[:full], steps)
        return self._sequence.rows(places)

    def _places(self, positions: np.ndarray, steps: int) -> np.ndarray:
        step, slot = np.divmod(positions, self.global_batch)
        lowest = int(slot.min())
        slots = np.arange(lowest, slot.max() + 1)
        first, last = int(step[0]) // self.buffer_steps, int(step[-1]) // self.buffer_steps
        whole = steps // self.buffer_steps  # The buffer after these is shorter.
        tables = []
        if first < whole:
            tables.append(self._table(np.arange(first, min(last + 1, whole)), self.buffer_steps, slots, steps))
        if last == whole:
            tables.append(self._table(np.array([last]), steps % self.buffer_steps, slots, steps))
        return np.concatenate(tables).take((step - first * self.buffer_steps) * len(slots) + slot - lowest)

    def _table(self, buffers: np.ndarray, length: int, slots: np.ndarray, steps: int) -> np.ndarray:
        """The places in the sequence, by step and slot, for consecutive buffers of `length` steps."""
        lanes = min(self.global_batch, MAX_LANES)
        edges = np.arange(lanes + 1) * self.global_batch // lanes
        lane = np.searchsorted(edges, slots, "right") - 1
        lane_slot, lane_width = edges[lane], np.diff(edges)[lane]
        buffers = buffers[:, None]
        starts = lane_slot * steps + buffers * self.buffer_steps * lane_width + (slots - lane_slot) * length
        keys = scramble(scramble(make_key(self.seed, self.epoch, _BUFFERS), buffers), slots)
        return (starts[..., None] + permutations(keys, length)).transpose(0, 2, 1).reshape(-1, len(slots))
