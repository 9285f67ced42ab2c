"""Rows in memory, a field at a time and still in their stored types."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_io.ragged import Ragged, offsets_of

# An array with a row for each row, of objects where they differ in size; or for tokens a Ragged, which in a window
# is Reordered.
Columns = dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """The rows of some whole batches, or one worker's part of them. A part without rows has no columns."""

    columns: Columns
    epoch: int
    sizes: np.ndarray  # The real rows in each batch. One of 0 has a single filler row.
    own_rows: np.ndarray | None = None  # For a worker's part: which of the batches' rows it holds.

    @property
    def edges(self) -> np.ndarray:
        """The row at which each batch starts, and the last one ends."""
        return offsets_of(np.maximum(self.sizes, 1))

    @property
    def valid(self) -> np.ndarray:
        """For each row, false if it is filler."""
        valid = np.repeat(self.sizes > 0, np.maximum(self.sizes, 1))
        return valid if self.own_rows is None else valid[self.own_rows]


@dataclass(frozen=True)
class Reordered:
    """Row i is row picks[i] of `stored`. Slices are copied on demand: a whole window would need a huge index."""

    stored: Ragged
    picks: np.ndarray

    def __getitem__(self, rows: slice) -> Ragged:
        return take(self.stored, self.picks[rows])


def reordered(column: np.ndarray | Ragged, destinations: np.ndarray) -> np.ndarray | Reordered:
    """The column with row i moved to row destinations[i]."""
    picks = np.empty_like(destinations)
    picks[destinations] = np.arange(len(destinations))
    return Reordered(column, picks) if isinstance(column, Ragged) else column[picks]


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def concatenate(parts: list[Any]) -> Any:
    """The rows of several columns, one after another."""
    if len(parts) == 1:
        return parts[0]
    return Ragged.concat(parts) if isinstance(parts[0], Ragged) else np.concatenate(parts)


def take(column: np.ndarray | Ragged, rows: slice | np.ndarray) -> Any:
    """Some of a column's rows. A slice copies nothing."""
    if isinstance(rows, slice):
        return column[rows]
    if isinstance(column, Ragged):
        starts = column.offsets[rows]
        return Ragged.from_spans(column.values, starts, column.offsets[rows + 1] - starts)
    return column.take(rows, axis=0)


def take_rows(columns: Columns, rows: slice | np.ndarray) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def put_rows(column: np.ndarray, destinations: np.ndarray, rows: np.ndarray) -> None:
    """`column[destinations] = rows`, where each row's values are adjacent in memory."""
    if rows.ndim == 2 and rows.dtype == column.dtype:  # As one item, a short row is copied in a quarter less time.
        whole_row = np.dtype((np.void, rows.shape[1] * rows.itemsize))
        column, rows = column.view(whole_row)[:, 0], rows.view(whole_row)[:, 0]
    column[destinations] = rows


def detached(columns: Columns) -> Columns:
    """A chunk's columns, holding no view of its window. A Ragged has been copied out of it already."""
    return {name: column if isinstance(column, Ragged) else column.copy() for name, column in columns.items()}


def value_at(column: np.ndarray | Ragged, row: int) -> Any:
    """One row of a column: an object, or an array that shares the column's memory."""
    if isinstance(column, Ragged):
        return column.row(row)
    return column[row] if column.dtype == object else column[row, ...]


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
