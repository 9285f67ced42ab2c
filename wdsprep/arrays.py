"""Copying the rows of a Ragged with Arrow, which moves a row at a time where NumPy would move each value.

Arrays cross between the two by their buffers: `pa.array` and `to_numpy` would import pandas, which is slow.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from train_io.arithmetic import mix_bits
from train_io.ragged import Ragged, offsets_of

_NO_VALUE = np.dtype([])  # It takes no memory.


def lengths_only(lengths: np.ndarray) -> Ragged:
    """Rows of which only the lengths are known."""
    offsets = offsets_of(lengths)
    return Ragged(np.empty(offsets[-1], _NO_VALUE), offsets)


def from_arrow(array: pa.Array, dtype: Any = np.uint8) -> Ragged:
    """From a large string or binary array without nulls."""
    if not len(array):
        return Ragged.from_lists([], dtype)
    _, offsets, data = array.buffers()
    byte_offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    values = np.frombuffer(data or b"", np.uint8)[byte_offsets[0] : byte_offsets[-1]].view(dtype)
    return Ragged(values, (byte_offsets - byte_offsets[0]) // values.itemsize)


def to_binary(rows: Ragged) -> pa.Array:
    offsets, values = rows.offsets * rows.values.itemsize, np.ascontiguousarray(rows.values)
    return pa.Array.from_buffers(pa.large_binary(), len(rows), [None, pa.py_buffer(offsets), pa.py_buffer(values)])


def to_numbers(values: np.ndarray, dtype: Any) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values, dtype))
    return pa.Array.from_buffers(pa.from_numpy_dtype(dtype), len(values), [None, buffer])


def to_strings(texts: Ragged) -> pa.Array:
    return to_binary(texts).view(pa.large_string())


def to_texts(texts: Ragged) -> list[str]:
    return to_strings(texts).to_pylist()


def take(column: Any, rows: slice | np.ndarray) -> Any:
    """The rows of a Ragged, an Arrow array or a NumPy array that a slice, a mask or their numbers pick."""
    if isinstance(rows, slice) or isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, Ragged) and column.values.dtype == _NO_VALUE:
        return lengths_only(column.lengths[rows])
    if isinstance(column, Ragged):
        return from_arrow(take(to_binary(column), rows), column.values.dtype)
    return column.take(to_numbers(np.flatnonzero(rows) if rows.dtype == bool else rows, np.int64))


def truncate(rows: Ragged, limit: int | np.ndarray, side: str = "right") -> Ragged:
    """At most `limit` values of each row, with the rest cut from `side`."""
    kept_lengths = np.minimum(rows.lengths, limit)
    if kept_lengths.sum() == len(rows.values):
        return rows
    # Each row is split into a head and a tail, and then all heads or all tails are taken.
    offsets = np.repeat(rows.offsets, 2)[:-1]
    offsets[1::2] += kept_lengths if side == "right" else rows.lengths - kept_lengths
    heads = np.arange(0, 2 * len(rows), 2)
    return take(Ragged(rows.values, offsets), heads if side == "right" else heads + 1)


def emptied(rows: Ragged, mask: np.ndarray) -> Ragged:
    """The same rows, without the values of those in `mask`."""
    return truncate(rows, np.where(mask, 0, rows.lengths))


def replaced(rows: Ragged, mask: np.ndarray, replacements: Ragged) -> Ragged:
    order = np.arange(len(rows))
    order[mask] = len(rows) + np.arange(len(replacements))
    return take(Ragged.concat([rows, replacements]), order)


def join_rows(*parts: Ragged | Sequence[int]) -> Ragged:
    """Row i of each Ragged, end to end. A list stands for the same values in all rows: `join_rows(ids, [eos])`."""
    first = next(part for part in parts if isinstance(part, Ragged))
    filled = [part for part in parts if len(part)]
    if len(filled) < 2 or not len(first):
        return first

    def operand(part: Ragged | Sequence[int]) -> Any:
        if isinstance(part, Ragged):
            return to_binary(part)
        return to_binary(Ragged.from_lists([part], first.values.dtype))[0]

    separator = operand([])
    return from_arrow(pc.binary_join_element_wise(*map(operand, filled), separator), first.values.dtype)


def sparse_places(mask: np.ndarray) -> np.ndarray:
    """`np.flatnonzero`, for a mask that is seldom true. It passes over eight values at a time."""
    whole = len(mask) // 8 * 8
    eights = mask[:whole].view(np.uint64)
    marked = np.flatnonzero(eights != 0)
    within = np.flatnonzero(eights.take(marked).view(bool))
    return np.append(marked.take(within >> 3) * 8 + (within & 7), whole + np.flatnonzero(mask[whole:]))


def rows_holding(rows: Ragged, wanted: Sequence[int]) -> np.ndarray:
    """For each row, whether it has any of those values."""
    return rows.sums(np.isin(rows.values, wanted)) > 0 if wanted else np.zeros(len(rows), bool)


def group_starts(labels: np.ndarray) -> list[int]:
    """Where each group of equal neighbours starts, and the last one ends: [7, 7, 9] gives [0, 2, 3]."""
    return [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]


def seeded_hash(values: np.ndarray, seed: int) -> np.ndarray:
    """A one-to-one hash of 64-bit integers. It fixes the stored order, so it can never change."""
    return mix_bits(mix_bits(values.astype(np.uint64)) + mix_bits(np.array([seed + 1], np.uint64)))


def undo_seeded_hash(hashes: np.ndarray, seed: int) -> np.ndarray:
    return _unmix_bits(_unmix_bits(hashes) - mix_bits(np.array([seed + 1], np.uint64)))


def _unmix_bits(values: np.ndarray) -> np.ndarray:
    """The steps of `mix_bits`, each undone, from the last to the first."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        values = values ^ (values >> np.uint64(shift)) ^ (values >> np.uint64(2 * shift))
        values = values * np.uint64(pow(factor, -1, 1 << 64))
    return values
