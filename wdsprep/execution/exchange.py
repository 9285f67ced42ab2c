"""Regroup sorted spills into buckets: runs of the key space that one task can hold.

Where a cell of the grid is too large, a merge level rewrites its pieces cut at the next, finer grid. Every level makes
64 ranged reads of a file, so requests grow with the data, and never as spills times shards.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.storage.spill import PIECE, Range, Spill, grid_shift, read_table, write_sorted

SPILL_BYTES = 64 << 20  # So that a piece is about 1 MiB.
BUCKET_BYTES = 16 << 20
MAX_BUCKET_BYTES = 128 << 20  # A cell up to this size is not worth another level.

# A long document's pieces are never merged. Tombstones hold the keys of duplicates, and meet them in their bucket.
_PLAIN, _LONG, _TOMBSTONES = range(3)
_PLACED = np.dtype([*PIECE.descr, ("spill", "<i4"), ("kind", "u1")])


class Bucket(msgspec.Struct, frozen=True):
    records: list[Range]
    tombstones: list[Range]


class Merge(Task, frozen=True):
    ranges: list[Range]


class Merged(Result):
    spill: Spill


def merge(job: Job, task: Merge) -> Merged:
    spill = write_sorted(job.scratch, task.name, read_table(job.scratch, task.ranges))
    return Merged(spill, files={spill.name: spill.size})


def exchange(
    runner: Runner, plain: Sequence[Spill], long: Sequence[Spill] = (), tombstones: Sequence[Spill] = ()
) -> list[Bucket]:
    """The buckets in the order of their keys."""
    names: list[str] = []

    def placed(spill: Spill, kind: int) -> np.ndarray:
        pieces = np.frombuffer(spill.pieces, PIECE)
        table = np.empty(len(pieces), _PLACED)
        table[list(PIECE.names or ())], table["spill"], table["kind"] = pieces, len(names), kind
        names.append(spill.name)
        return table

    def ranges(pieces: np.ndarray) -> list[Range]:
        """Neighbouring pieces of a file become one request."""
        pieces = pieces[np.lexsort((pieces["start"], pieces["spill"]))]
        joined: list[Range] = []
        for spill, start, end in pieces[["spill", "start", "end"]].tolist():
            if joined and (joined[-1][0], joined[-1][2]) == (names[spill], start):
                start = joined.pop()[1]
            joined.append((names[spill], start, end))
        return joined

    if not plain and not long:
        return []
    kinds = {_PLAIN: plain, _LONG: long, _TOMBSTONES: tombstones}
    pieces = np.concatenate([placed(spill, kind) for kind, spills in kinds.items() for spill in spills])
    while True:
        settled: list[np.ndarray] = []
        to_merge: list[np.ndarray] = []
        _divide(pieces, settled, to_merge)
        if not to_merge:
            break
        merged = runner.all(merge, [Merge(ranges(group)) for group in to_merge], "merge")
        finer = [placed(result.spill, group["kind"][0]) for result, group in zip(merged, to_merge, strict=True)]
        pieces = np.concatenate(settled + finer)
    groups = _gathered([part for cell in settled for part in _apart(cell)], BUCKET_BYTES)
    buckets = [(group[group["kind"] != _TOMBSTONES], group[group["kind"] == _TOMBSTONES]) for group in groups]
    return [Bucket(ranges(records), ranges(np.unique(dead))) for records, dead in buckets if len(records)]


def _size(pieces: np.ndarray) -> int:
    return int((pieces["end"] - pieces["start"]).sum())


def _divide(pieces: np.ndarray, settled: list[np.ndarray], to_merge: list[np.ndarray]) -> None:
    """Add the pieces to `settled` cell by cell, except those that need a finer cut."""
    first, last = int(pieces["first"].min()), int(pieces["last"].max())
    shift = np.uint64(grid_shift(first, last))
    cells = pieces["first"] >> shift
    coarse = cells != pieces["last"] >> shift
    if first == last or _size(pieces) <= (MAX_BUCKET_BYTES if coarse.any() else BUCKET_BYTES):
        settled.append(pieces)
    elif coarse.any():
        settled.append(pieces[~coarse])
        for kind in (_PLAIN, _TOMBSTONES):
            group = pieces[coarse & (pieces["kind"] == kind)]
            batches = np.cumsum(group["end"] - group["start"]) // SPILL_BYTES
            to_merge += np.split(group, np.flatnonzero(np.diff(batches)) + 1) if len(group) else []
    else:
        order = np.argsort(cells, kind="stable")
        for cell in np.split(pieces[order], np.flatnonzero(np.diff(cells[order])) + 1):
            _divide(cell, settled, to_merge)


def _apart(cell: np.ndarray) -> list[np.ndarray]:
    """A cell that is one long document becomes its pieces, each with the document's tombstone if it has one."""
    is_long = cell["kind"] == _LONG
    if cell["first"].min() < cell["last"].max() or not is_long.any():
        return [cell]
    return [np.append(cell[~is_long], piece) for piece in np.sort(cell[is_long], order="spill")]


def _gathered(cells: list[np.ndarray], limit: int) -> Iterator[np.ndarray]:
    group: list[np.ndarray] = []
    size = 0
    for cell in cells:
        if group and size + _size(cell) > limit:
            yield np.concatenate(group)
            group, size = [], 0
        group.append(cell)
        size += _size(cell)
    yield np.concatenate(group)
