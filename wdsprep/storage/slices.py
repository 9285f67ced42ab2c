"""Slices: stretches of rows as checksummed bytes, which can be read alone and joined cheaply.

A slice starts with its *outline*: a table of the plain columns, and of the length of each row of each Ragged. The
Raggeds' values follow. They are most of the bytes, and counting rows does not need them.
"""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from train_io.format.checksums import block_checksum
from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import lengths_only
from wdsprep.records import Columns, concat_columns

_HEADER = struct.Struct("<QQ")  # The outline's size and checksum.


class DamagedScratchError(Exception):
    """A scratch file is gone, or no longer holds what was written."""


class _ColumnType(NamedTuple):
    name: str
    dtype: str
    row_shape: tuple[int, ...] | None  # None for a Ragged.


class _Outline(msgspec.Struct, array_like=True):
    column_types: bytes  # Encoded apart, so that they are decoded once for many slices.
    table: memoryview
    value_sizes: list[int]  # For each Ragged.
    value_checksums: list[int]


_decode_outline = msgspec.msgpack.Decoder(_Outline).decode


class EncodedSlice(NamedTuple):
    outline: list[bytes]  # Its header and itself.
    values: list[memoryview]


class DecodedSlice(NamedTuple):
    outline: _Outline
    values: list[memoryview]  # Empty if only the outline was read.


def encode_slices(columns: Columns, bounds: np.ndarray) -> Iterator[EncodedSlice]:
    """A slice for the rows from each of `bounds` up to the next. Their values are not copied."""
    columns = dict(sorted(columns.items()))
    column_types = msgspec.msgpack.encode([_type_of(name, column) for name, column in columns.items()])
    table = np.empty(bounds[-1], _table_dtype(column_types))
    for name, column in columns.items():
        table[name] = column.lengths if isinstance(column, Ragged) else column
    raggeds = [column for column in columns.values() if isinstance(column, Ragged)]
    divided = [_divided(table, bounds), *(_divided(ragged.values, ragged.offsets[bounds]) for ragged in raggeds)]
    for rows, *values in zip(*divided, strict=True):
        sizes, checksums = list(map(len, values)), list(map(block_checksum, values))
        outline = msgspec.msgpack.encode(_Outline(column_types, rows, sizes, checksums))
        yield EncodedSlice([_HEADER.pack(len(outline), block_checksum(outline)), outline], values)


def _type_of(name: str, column: np.ndarray | Ragged) -> _ColumnType:
    if isinstance(column, Ragged):
        return _ColumnType(name, column.values.dtype.str, None)
    return _ColumnType(name, column.dtype.str, column.shape[1:])


def _divided(array: np.ndarray, bounds: np.ndarray) -> list[memoryview]:
    memory, byte_bounds = np.ascontiguousarray(array).view(np.uint8).data, (bounds * array.itemsize).tolist()
    return [memory[start:end] for start, end in pairwise(byte_bounds)]


def decode_slices(data: bytes, with_values: bool, place: str) -> Iterator[DecodedSlice]:
    """The checked slices in `data`. Without values, it may end after the last slice's outline."""
    memory, position = memoryview(data), 0
    while position < len(memory):
        size, checksum = _HEADER.unpack_from(memory, position)
        position += _HEADER.size
        outline = _decode_outline(_checked(memory[position : position + size], checksum, place))
        position += size
        values = []
        for size, checksum in zip(outline.value_sizes, outline.value_checksums, strict=True):
            if with_values:
                values.append(_checked(memory[position : position + size], checksum, place))
            position += size
        yield DecodedSlice(outline, values)


def _checked(memory: memoryview, checksum: int, place: str) -> memoryview:
    if block_checksum(memory) != checksum:
        raise DamagedScratchError(f"the scratch file {place} is damaged")
    return memory


def join_slices(slices: Iterable[DecodedSlice]) -> Columns:
    """Their rows, in order. A Ragged whose values were not read has only its lengths."""
    alike = groupby(slices, lambda each: each.outline.column_types)
    return concat_columns([_join_alike(column_types, list(group)) for column_types, group in alike])


def _join_alike(column_types: bytes, slices: Sequence[DecodedSlice]) -> Columns:
    tables = [each.outline.table for each in slices]
    table = np.frombuffer(tables[0] if len(tables) == 1 else b"".join(tables), _table_dtype(column_types))
    parts_by_ragged = zip(*(each.values for each in slices), strict=True)
    columns: Columns = {}
    for name, dtype, row_shape in _decode_types(column_types):
        if row_shape is not None:
            columns[name] = table[name].copy()
            continue
        lengths, parts = table[name], next(parts_by_ragged, None)
        columns[name] = lengths_only(lengths) if parts is None else _ragged(parts, dtype, lengths)
    return columns


def _ragged(parts: Sequence[memoryview], dtype: str, lengths: np.ndarray) -> Ragged:
    return Ragged(np.frombuffer(b"".join(parts), dtype), offsets_of(lengths))


def _decode_types(column_types: bytes) -> list[_ColumnType]:
    return msgspec.msgpack.decode(column_types, type=list[_ColumnType])


@functools.lru_cache
def _table_dtype(column_types: bytes) -> np.dtype:
    types = _decode_types(column_types)
    return np.dtype([(name, "<u4") if shape is None else (name, dtype, shape) for name, dtype, shape in types])
