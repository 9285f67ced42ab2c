"""Scratch files of columns.

A spill is sorted by its column `sort_key`, and sliced on a fixed grid of 64 cells at each level of the key's bits, so
the slices of different spills line up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from train_io.errors import NotFoundError
from train_io.ragged import offsets_of
from wdsprep.arrays import group_starts
from wdsprep.records import Columns, take_rows
from wdsprep.storage.folder import Folder
from wdsprep.storage.slices import DamagedScratchError, decode_slices, encode_slices, join_slices

GRID_BITS = 6
SLICE = np.dtype([("start", "<i8"), ("outline_end", "<i8"), ("end", "<i8"), ("first_key", "<u8"), ("last_key", "<u8")])


class Range(NamedTuple):
    """Bytes of a scratch file that hold whole slices."""

    name: str
    start: int
    outline_end: int  # Of its last slice.
    end: int


class Spill(msgspec.Struct, frozen=True):
    name: str
    size: int
    slices: bytes  # An array of SLICE.

    @property
    def whole(self) -> Range:
        return Range(self.name, 0, int(np.frombuffer(self.slices, SLICE)["outline_end"][-1]), self.size)

    def slice_with(self, key: int) -> Range:
        slices = np.frombuffer(self.slices, SLICE)
        found = slices[np.searchsorted(slices["last_key"], np.uint64(key))]
        return Range(self.name, int(found["start"]), int(found["outline_end"]), int(found["end"]))


def grid_shift(first_key: int, last_key: int) -> int:
    """How far to shift keys right to get their cells, at the coarsest level that parts these two."""
    shared_bits = 64 - (first_key ^ last_key).bit_length()
    return max(0, 64 - GRID_BITS * (shared_bits // GRID_BITS + 1))


def write_sorted(scratch: Folder, name: str, columns: Columns) -> Spill:
    """Store at least one row as a spill."""
    columns = take_rows(columns, key_order(columns))
    keys = columns["sort_key"]
    bounds = np.array(group_starts(keys >> np.uint64(grid_shift(int(keys[0]), int(keys[-1])))))
    slices = _write_slices(scratch, name, columns, bounds)
    slices["first_key"], slices["last_key"] = keys[bounds[:-1]], keys[bounds[1:] - 1]
    return Spill(name, int(slices["end"][-1]), slices.tobytes())


def write_columns(scratch: Folder, name: str, columns: Columns) -> Range:
    """Store them as they are, in one slice."""
    rows = len(next(iter(columns.values())))
    (only,) = _write_slices(scratch, name, columns, np.array([0, rows]))
    return Range(name, 0, int(only["outline_end"]), int(only["end"]))


def _write_slices(scratch: Folder, name: str, columns: Columns, bounds: np.ndarray) -> np.ndarray:
    """Returns an array of SLICE that has only their offsets in the file."""
    encoded = list(encode_slices(columns, bounds))
    scratch.write(name, *(chunk for outline, values in encoded for chunk in (*outline, *values)))
    offsets = offsets_of([sum(map(len, (*outline, *values))) for outline, values in encoded])
    slices = np.zeros(len(encoded), SLICE)
    slices["start"], slices["end"] = offsets[:-1], offsets[1:]
    slices["outline_end"] = offsets[:-1] + [sum(map(len, outline)) for outline, _ in encoded]
    return slices


def key_order(columns: Columns) -> np.ndarray | slice:
    """The rows, by their keys. The pieces of a long document share a key, and keep the order of their ordinals."""
    keys = columns["sort_key"]
    if (keys[1:] > keys[:-1]).all():
        return slice(None)
    order = np.argsort(keys)
    if "ordinal" in columns and (np.diff(keys[order]) == 0).any():
        return np.lexsort((columns["ordinal"], keys))
    return order


def read_columns(scratch: Folder, ranges: Sequence[Range]) -> Columns:
    return _read(scratch, [(each.name, each.start, each.end) for each in ranges], with_values=True)


def read_outlines(scratch: Folder, ranges: Sequence[Range]) -> Columns:
    """The same columns from far fewer bytes, in which each Ragged has its rows' lengths, and no values."""
    return _read(scratch, [(each.name, each.start, each.outline_end) for each in ranges], with_values=False)


def _read(scratch: Folder, requests: Sequence[tuple[str, int, int]], with_values: bool) -> Columns:
    try:
        contents = scratch.read_ranges(requests)
    except NotFoundError as error:
        raise DamagedScratchError(f"a scratch file in {scratch} is missing") from error
    places = (scratch.url_of(name) for name, _, _ in requests)
    return join_slices(
        each for data, place in zip(contents, places, strict=True) for each in decode_slices(data, with_values, place)
    )
