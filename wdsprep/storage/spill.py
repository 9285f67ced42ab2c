"""Scratch files: columns in checksummed slices that can be read alone.

A spill is sorted by its column `key`, and sliced on a fixed grid of 64 cells at each level of the key's bits, so the
slices of different spills line up. As records.py explains, the size of a slice can never change.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from train_io.format.checksums import block_checksum
from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import group_starts
from wdsprep.records import Columns, concat_columns, take_rows
from wdsprep.storage.folder import Folder

GRID_BITS = 6
SLICE = np.dtype([("start", "<i8"), ("end", "<i8"), ("first_key", "<u8"), ("last_key", "<u8")])
_HEADER = struct.Struct("<QQ")  # Of a slice: its size and its checksum.
_StoredArray = tuple[str, tuple[int, ...], memoryview]  # Type, shape and bytes.
_decode_slice = msgspec.msgpack.Decoder(dict[str, list[_StoredArray]]).decode


class DamagedScratchError(Exception):
    """A scratch file no longer holds what was written."""


class Range(NamedTuple):
    """Bytes of a scratch file that hold whole slices."""

    name: str
    start: int
    end: int


class Spill(msgspec.Struct, frozen=True):
    name: str
    size: int
    slices: bytes  # An array of SLICE.

    @property
    def whole(self) -> Range:
        return Range(self.name, 0, self.size)


def grid_shift(first_key: int, last_key: int) -> int:
    """How far to shift keys right to get their cells, at the coarsest level that parts these two."""
    shared_bits = 64 - (first_key ^ last_key).bit_length()
    return max(0, 64 - GRID_BITS * (shared_bits // GRID_BITS + 1))


def write_sorted(scratch: Folder, name: str, columns: Columns) -> Spill:
    """Store at least one row as a spill."""
    columns = sorted_by_key(columns)
    keys = columns["key"]
    rows = np.array(group_starts(keys >> np.uint64(grid_shift(int(keys[0]), int(keys[-1])))))
    encoded = [_encode(take_rows(columns, slice(start, end))) for start, end in pairwise(rows)]
    scratch.write(name, *encoded)
    offsets = offsets_of([len(each) for each in encoded])
    slices = zip(offsets[:-1], offsets[1:], keys[rows[:-1]], keys[rows[1:] - 1], strict=True)
    return Spill(name, int(offsets[-1]), np.array(list(slices), SLICE).tobytes())


def write_columns(scratch: Folder, name: str, columns: Columns) -> Range:
    """Store them as they are, in one slice."""
    encoded = _encode(columns)
    scratch.write(name, encoded)
    return Range(name, 0, len(encoded))


def sorted_by_key(columns: Columns) -> Columns:
    """The pieces of a long document share a key, and keep the order of their places."""
    keys = columns["key"]
    if (keys[1:] > keys[:-1]).all():
        return columns
    order = np.argsort(keys)
    if "place" in columns and (np.diff(keys[order]) == 0).any():
        order = np.lexsort((columns["place"], keys))
    return take_rows(columns, order)


def read_columns(scratch: Folder, ranges: Sequence[Range]) -> Columns:
    contents = zip(ranges, scratch.read_many(ranges), strict=True)
    return concat_columns([part for where, data in contents for part in _decode(data, scratch.url_of(where.name))])


def _encode(columns: Columns) -> bytearray:
    def stored(array: np.ndarray) -> _StoredArray:
        return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    arrays = {
        name: [stored(column.values), stored(column.offsets)] if isinstance(column, Ragged) else [stored(column)]
        for name, column in sorted(columns.items())
    }
    encoded = bytearray(_HEADER.size)
    msgspec.msgpack.Encoder().encode_into(arrays, encoded, _HEADER.size)
    with memoryview(encoded)[_HEADER.size :] as body:
        _HEADER.pack_into(encoded, 0, len(body), block_checksum(body))
    return encoded


def _decode(data: bytes, place: str) -> Iterator[Columns]:
    rest = memoryview(data)
    while rest:
        size, checksum = _HEADER.unpack_from(rest)
        body, rest = rest[_HEADER.size : _HEADER.size + size], rest[_HEADER.size + size :]
        if block_checksum(body) != checksum:
            raise DamagedScratchError(place)
        columns: Columns = {}
        for name, stored in _decode_slice(body).items():
            arrays = [np.frombuffer(values, dtype).reshape(shape) for dtype, shape, values in stored]
            columns[name] = Ragged(*arrays) if len(arrays) == 2 else arrays[0]
        yield columns
