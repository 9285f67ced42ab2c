"""Rows in memory, a field at a time and still in their stored types."""

import math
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
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    shifts = np.cumsum([0] + [len(part.values) for part in parts[:-1]])
    return Ragged(
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.starts + shift for part, shift in zip(parts, shifts, strict=True)]),
        np.concatenate([part.lengths for part in parts]),
    )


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
            memory = np.empty(size, np.uint8)
        # Behind a memoryview, views count as references to `array`, not to `memory`.
        array = np.frombuffer(memory.data, dtype, count)
        weakref.finalize(array, self._free.append, memory)
        return array.reshape(shape)
