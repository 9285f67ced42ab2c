"""Rows of different lengths in one flat array. The writer holds texts and ids so, and the loader `ragged` rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

LONG_ROW = 128  # From this many values on, copying a row at a time is faster than indexing each value.


def offsets_of(lengths: Any) -> np.ndarray:
    """Where each row starts, and the last one ends.

    >>> offsets_of([2, 0, 3])
    array([0, 2, 2, 5])
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def length_mask(lengths: np.ndarray, width: int, padding_side: str) -> np.ndarray:
    """For rows that are padded to `width`: true where a slot holds a value, and false on padding."""
    slots = np.arange(width, dtype=np.int32)
    distances = slots[::-1] if padding_side == "left" else slots
    return distances < lengths.astype(np.int32)[:, None]


@dataclass(frozen=True)
class Ragged:
    """Row i is values[offsets[i]:offsets[i + 1]]. A text is a row of its UTF-8 bytes."""

    values: np.ndarray
    offsets: np.ndarray  # int64, from 0 to len(values).

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], dtype: Any) -> "Ragged":
        offsets = offsets_of([len(row) for row in rows])
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def from_bytes(cls, rows: Sequence[bytes]) -> "Ragged":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.frombuffer(b"".join(rows), np.uint8), offsets_of(lengths))

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "Ragged":
        """Raises TypeError for anything but a string, and UnicodeEncodeError for a lone surrogate."""
        return cls.from_bytes(list(map(str.encode, texts)))

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "Ragged":
        return cls(matrix.reshape(-1), matrix.shape[1] * np.arange(len(matrix) + 1))

    @classmethod
    def from_spans(cls, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """Row i is a copy of values[starts[i]:starts[i] + lengths[i]]."""
        offsets = offsets_of(lengths)
        if offsets[-1] <= LONG_ROW * len(lengths):
            indices = np.repeat(starts - offsets[:-1], lengths)
            indices += np.arange(len(indices))
            return cls(values.take(indices), offsets)
        memory, spans = values.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        joined = bytearray().join([memory[start:stop] for start, stop in spans])
        return cls(np.frombuffer(joined, values.dtype), offsets)

    @classmethod
    def single(cls, values: np.ndarray) -> "Ragged":
        return cls(values, offsets_of([len(values)]))

    @classmethod
    def concat(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        """Neighbouring rows, without a copy."""
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def astype(self, dtype: Any) -> "Ragged":
        return Ragged(self.values.astype(dtype, copy=False), self.offsets)

    def sums(self, weights: np.ndarray, dtype: Any = np.int64) -> np.ndarray:
        """For each row, the sum of `weights`, which holds a number for each value."""
        sums, filled = np.zeros(len(self), dtype), self.lengths > 0
        if filled.any():
            sums[filled] = np.add.reduceat(weights, self.offsets[:-1][filled], dtype=dtype)
        return sums

    def padded(self, mask: np.ndarray, pad_value: int, dtype: Any = None) -> np.ndarray:
        """A matrix with each row's values where `mask`, from `length_mask`, is true."""
        matrix = np.full(mask.shape, pad_value, dtype or self.values.dtype)
        matrix[mask] = self.values
        return matrix
