"""Rows in memory, a field at a time and still in their stored types."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

SAMPLE = "__sample__"  # The one column of another tool's shards: a dict of members for each row.


@dataclass(frozen=True)
class Ragged:
    """Row i is values[starts[i] : starts[i] + lengths[i]], so choosing rows copies no values."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def take(self, rows: np.ndarray, axis: int = 0) -> "Ragged":
        return self[rows]

    def row(self, row: int) -> np.ndarray:
        return self.values[self.starts[row] : self.starts[row] + self.lengths[row]]

    def padded(self, pad_id: int, left: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows at the longest one's length, and which places hold their values."""
        width = int(self.lengths.max())
        places = np.arange(width) - (width - self.lengths)[:, None] if left else np.arange(width)[None]
        real = places >= 0 if left else places < self.lengths[:, None]
        values = self.values.take(self.starts[:, None] + places, mode="clip")
        return np.where(real, values, np.int64(pad_id)), real


# An array with a row for each row, of objects for texts and samples; or a Ragged.
Columns = dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """The rows of some whole batches."""

    columns: Columns
    sizes: np.ndarray  # The real rows in each batch. One of 0 has a single filler row.
    picks: np.ndarray | None = None  # While the columns are in stored order: the row that each place takes.


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def concatenate(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class RaggedBuilder:
    """Collects rows from several threads in `room`, of which only the part that they fill takes memory."""

    def __init__(self, rows: int, room: np.ndarray) -> None:
        self._room, self._used, self._lock = room, 0, threading.Lock()
        self._starts, self._lengths = np.empty(rows, np.int64), np.empty(rows, np.int64)

    def __setitem__(self, rows: slice, part: Ragged) -> None:
        with self._lock:
            start, self._used = self._used, self._used + len(part.values)
        self._room[start : start + len(part.values)] = part.values
        self._starts[rows], self._lengths[rows] = part.starts + start, part.lengths

    def finish(self) -> Ragged:
        return Ragged(self._room[: self._used], self._starts, self._lengths)


class Recycler:
    """Hands out arrays on memory that earlier ones have let go of: fresh pages cost more than reading does."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=2)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = np.empty(size + size // 16, np.uint8)  # The next array is often a little larger.
        # Behind a memoryview, views count as references to `array`, not to `memory`.
        array = np.frombuffer(memory.data, dtype, count)
        weakref.finalize(array, self._free.append, memory)
        return array.reshape(shape)
