"""Rows of different lengths as flat arrays, and tables of such columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _as_arrow(values: np.ndarray, offsets: np.ndarray) -> pa.Array:
    # Here and below, arrays cross by their buffers: pa.array and to_numpy would import pandas, which is slow.
    buffers = [None, pa.py_buffer(offsets * values.itemsize), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def integers(array: pa.Array) -> np.ndarray:
    return np.frombuffer(array.cast(pa.int64()).buffers()[1], np.int64)[array.offset : array.offset + len(array)]


@dataclass(frozen=True)
class Ragged:
    """Row i is values[offsets[i]:offsets[i + 1]]. Text is its UTF-8 bytes. Arrow does the copying, a row at a time."""

    values: np.ndarray
    offsets: np.ndarray  # int64, from 0 to len(values).

    @classmethod
    def from_arrow(cls, array: pa.Array, dtype: Any = np.uint8) -> "Ragged":
        """From a large string or binary array without nulls."""
        if not len(array):
            return cls.from_lists([], dtype)
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        values = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]].view(dtype)
        return cls(values, (ends - ends[0]) // values.itemsize)

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], dtype: Any) -> "Ragged":
        offsets = offsets_of([len(row) for row in rows])
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "Ragged":
        encoded = [text.encode() for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(text) for text in encoded]))

    @classmethod
    def single(cls, values: np.ndarray) -> "Ragged":
        return cls(values, offsets_of([len(values)]))

    @classmethod
    def concat(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        """The rows that a slice, a mask or an array of indices picks."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            ends = self.offsets[start : stop + 1]
            return Ragged(self.values[ends[0] : ends[-1]], ends - ends[0])
        rows = np.flatnonzero(rows) if rows.dtype == bool else np.ascontiguousarray(rows, np.int64)
        indices = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])
        return Ragged.from_arrow(self.to_arrow().take(indices), self.values.dtype)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def to_arrow(self) -> pa.Array:
        return _as_arrow(self.values, self.offsets)

    def to_strings(self) -> pa.Array:
        return self.to_arrow().view(pa.large_string())

    def to_texts(self) -> list[str]:
        return self.to_strings().to_pylist()

    def astype(self, dtype: Any) -> "Ragged":
        return Ragged(self.values.astype(dtype, copy=False), self.offsets)

    def sums(self, weights: np.ndarray, dtype: Any = np.int64) -> np.ndarray:
        """For each row, the sum of `weights`, which holds a number for each value."""
        sums, filled = np.zeros(len(self), dtype), self.lengths > 0
        if filled.any():
            sums[filled] = np.add.reduceat(weights, self.offsets[:-1][filled], dtype=dtype)
        return sums

    def truncate(self, limit: Any, side: str = "right") -> "Ragged":
        """At most `limit` values of each row, with the rest cut from `side`."""
        kept = np.minimum(self.lengths, limit)
        if kept.sum() == len(self.values):
            return self
        halves = np.repeat(self.offsets, 2)[:-1]
        halves[1::2] = self.offsets[:-1] + kept if side == "right" else self.offsets[1:] - kept
        return Ragged(self.values, halves)[np.arange(side == "left", 2 * len(self), 2)]

    def replace(self, rows: np.ndarray, by: "Ragged") -> "Ragged":
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(by))
        return Ragged.concat([self, by])[order]

    def join(self, *parts: "Ragged | Sequence[int]", before: Sequence[int] = ()) -> "Ragged":
        """Extend each row by that row of each part, or by the same values for all rows."""

        def operand(part: "Ragged | Sequence[int]") -> Any:
            if isinstance(part, Ragged):
                return part.to_arrow()
            return Ragged.from_lists([part], self.values.dtype).to_arrow()[0]

        operands = [operand(part) for part in (before, self, *parts) if len(part)]
        if len(operands) < 2 or not len(self):
            return self
        return Ragged.from_arrow(pc.binary_join_element_wise(*operands, operand(())), self.values.dtype)


class Table(dict[str, Any]):
    """Columns of equal length by name, each a NumPy array or a Ragged."""

    @classmethod
    def concat(cls, tables: Sequence["Table"]) -> "Table":
        if len(tables) == 1:
            return tables[0]
        join: Any = {True: Ragged.concat, False: np.concatenate}
        columns = tables[0].items()
        return cls({name: join[isinstance(first, Ragged)]([t[name] for t in tables]) for name, first in columns})

    @property
    def count(self) -> int:
        return len(next(iter(self.values())))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.values())

    def select(self, rows: slice | np.ndarray) -> "Table":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self
        return Table({name: column[rows] for name, column in self.items()})


def scramble(values: np.ndarray, seed: int) -> np.ndarray:
    """A seeded one-to-one hash of 64-bit integers (SplitMix64's finaliser). It fixes the stored order."""

    def mix(state: np.ndarray) -> np.ndarray:
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return state ^ (state >> np.uint64(31))

    return mix(mix(values.astype(np.uint64)) + mix(np.array([seed + 1], np.uint64)))
