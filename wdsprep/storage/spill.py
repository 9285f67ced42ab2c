"""Scratch files: tables sorted by their column `key`, in checksummed pieces that can be read alone.

Pieces follow a fixed grid of 64 cells at each level of the key's bits, so the pieces of different files line up.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from train_io.format.checksums import block_checksum
from wdsprep.arrays import Ragged, Table
from wdsprep.storage.folder import Folder

GRID_BITS = 6
PIECE = np.dtype([("start", "<i8"), ("end", "<i8"), ("first", "<u8"), ("last", "<u8")])  # Bytes, and keys.
Range = tuple[str, int, int]  # A file, and bytes of it that hold whole pieces.
_FRAME = struct.Struct("<QQ")  # Size and checksum.


class DamagedScratchError(Exception):
    """A scratch file no longer holds what was written."""


class Spill(msgspec.Struct, frozen=True):
    name: str
    size: int
    pieces: bytes  # An array of PIECE.

    @property
    def whole(self) -> Range:
        return self.name, 0, self.size


def grid_shift(first: int, last: int) -> int:
    """How far to shift keys right to get their cells, at the coarsest level that parts `first` from `last`."""
    shared_bits = 64 - (first ^ last).bit_length()
    return max(0, 64 - GRID_BITS * (shared_bits // GRID_BITS + 1))


def write_sorted(scratch: Folder, name: str, table: Table) -> Spill:
    """Sort a table that is not empty by key, and store it cut at the grid."""
    table = sorted_by_key(table)
    keys = table["key"]
    cells = keys >> np.uint64(grid_shift(int(keys[0]), int(keys[-1])))
    cuts = [0, *(np.flatnonzero(cells[1:] != cells[:-1]) + 1).tolist(), table.count]
    frames = [_frame(table.select(slice(start, end))) for start, end in pairwise(cuts)]
    ends = np.cumsum([len(frame) for frame in frames]).tolist()
    pieces = zip([0, *ends[:-1]], ends, keys[cuts[:-1]], keys[np.array(cuts[1:]) - 1], strict=True)
    scratch.write(name, *frames)
    return Spill(name, ends[-1], np.array(list(pieces), PIECE).tobytes())


def write_table(scratch: Folder, name: str, table: Table) -> Range:
    frame = _frame(table)
    scratch.write(name, frame)
    return name, 0, len(frame)


def sorted_by_key(table: Table) -> Table:
    """The pieces of a long document share a key, and keep the order of their places."""
    keys = table["key"]
    if (keys[1:] > keys[:-1]).all():
        return table
    order = np.argsort(keys)
    if (np.diff(keys[order]) == 0).any():
        order = np.lexsort((table.get("place", keys), keys))
    return table.select(order)


def read_table(scratch: Folder, ranges: Sequence[Range]) -> Table:
    contents = zip(ranges, scratch.read_many(ranges), strict=True)
    return Table.concat([table for (name, _, _), data in contents for table in _tables(data, scratch.url_of(name))])


def _frame(table: Table) -> bytearray:
    def packed(array: np.ndarray) -> tuple[str, tuple[int, ...], memoryview]:
        return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    columns = {
        name: [packed(column.values), packed(column.offsets)] if isinstance(column, Ragged) else [packed(column)]
        for name, column in sorted(table.items())
    }
    frame = bytearray(_FRAME.size)
    msgspec.msgpack.Encoder().encode_into(columns, frame, _FRAME.size)
    with memoryview(frame)[_FRAME.size :] as body:
        _FRAME.pack_into(frame, 0, len(body), block_checksum(body))
    return frame


_decode_columns = msgspec.msgpack.Decoder(dict[str, list[tuple[str, tuple[int, ...], memoryview]]]).decode


def _tables(data: bytes, place: str) -> Iterator[Table]:
    rest = memoryview(data)
    while rest:
        size, checksum = _FRAME.unpack_from(rest)
        body, rest = rest[_FRAME.size : _FRAME.size + size], rest[_FRAME.size + size :]
        if block_checksum(body) != checksum:
            raise DamagedScratchError(place)
        table = Table()
        for name, parts in _decode_columns(body).items():
            arrays: list[Any] = [np.frombuffer(values, dtype).reshape(shape) for dtype, shape, values in parts]
            table[name] = Ragged(*arrays) if len(arrays) == 2 else arrays[0]
        yield table
