"""Regroup sorted spills into buckets: ranges of keys that one task can hold.

Where a cell of the grid is too large, a merge level rewrites its slices cut at the next, finer grid. Every level makes
64 ranged reads of a file, so requests grow with the data, and never as spills times shards. A file is deleted
once all its slices are merged.
"""

from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np

from wdsprep.arrays import group_starts
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.storage.spill import SLICE, Range, Spill, grid_shift, read_columns, write_sorted

SPILL_BYTES = 64 << 20  # So that a slice is about 1 MiB.
BUCKET_BYTES = 16 << 20
MAX_BUCKET_BYTES = 128 << 20  # A cell up to this size is not worth another level.

# Slices of different kinds are never merged. Each name of companions is a further kind.
_PLAIN, _ONE_KEY, _FIRST_COMPANIONS = range(3)
_LISTED_SLICE = np.dtype([*SLICE.descr, ("spill", "<i4"), ("kind", "u1")])


class Bucket(msgspec.Struct, frozen=True):
    ranges: list[Range]
    companions: dict[str, list[Range]]  # By their name.


class MergeTask(Task, frozen=True):
    ranges: list[Range]


class MergeResult(Result):
    spill: Spill


def merge(job: Job, task: MergeTask) -> MergeResult:
    spill = write_sorted(job.scratch, task.name, read_columns(job.scratch, task.ranges))
    return MergeResult(spill, files={spill.name: spill.size})


def exchange(
    runner: Runner,
    plain: Sequence[Spill],
    one_key: Sequence[Spill] = (),
    companions: Mapping[str, Sequence[Spill]] | None = None,
    needed_again: bool = False,
) -> list[Bucket]:
    """The buckets, in the order of their keys, each with the `companions`, such as tombstones, among its keys.

    Spills that have only `one_key` each can add up to any size, so they keep their order and may span buckets.
    Spills that have been merged are deleted, unless they are `needed_again`.
    """
    if not plain and not one_key:
        return []
    companions, catalogue = companions or {}, _Catalogue()
    kinds = [plain, one_key, *companions.values()]
    slices = [catalogue.slices_of(spill, kind) for kind, spills in enumerate(kinds) for spill in spills]
    cells, too_coarse = _divide(np.concatenate(slices))
    while too_coarse:
        results = runner.all(merge, [MergeTask(catalogue.ranges_of(batch)) for batch in too_coarse], "merge")
        merged = zip(results, too_coarse, strict=True)
        finer = [catalogue.slices_of(result.spill, batch["kind"][0]) for result, batch in merged]
        remaining = np.concatenate(cells + finer)
        if not (needed_again or runner.job.recipe.limit):  # To meet a limit, the same spills may be regrouped again.
            runner.release(catalogue.names_of(np.concatenate(too_coarse)) - catalogue.names_of(remaining))
        cells, too_coarse = _divide(remaining)
    buckets = [catalogue.bucket_of(group, list(companions)) for group in _bucket_sized(cells)]
    return [bucket for bucket in buckets if bucket.ranges]


class _Catalogue:
    """Numbers the spills, so that millions of their slices fit in one array."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def slices_of(self, spill: Spill, kind: int) -> np.ndarray:
        own = np.frombuffer(spill.slices, SLICE)
        listed = np.empty(len(own), _LISTED_SLICE)
        listed[list(SLICE.names or ())], listed["spill"], listed["kind"] = own, len(self._names), kind
        self._names.append(spill.name)
        return listed

    def names_of(self, slices: np.ndarray) -> set[str]:
        return {self._names[spill] for spill in np.unique(slices["spill"]).tolist()}

    def ranges_of(self, slices: np.ndarray) -> list[Range]:
        """Each slice once. Neighbours in a file become one request."""
        ranges: list[Range] = []
        for spill, start, outline_end, end in sorted(set(slices[["spill", "start", "outline_end", "end"]].tolist())):
            if ranges and ranges[-1].name == self._names[spill] and ranges[-1].end == start:
                start = ranges.pop().start
            ranges.append(Range(self._names[spill], start, outline_end, end))
        return ranges

    def bucket_of(self, slices: np.ndarray, names: list[str]) -> Bucket:
        companions = {}
        for kind, name in enumerate(names, _FIRST_COMPANIONS):
            if ranges := self.ranges_of(slices[slices["kind"] == kind]):
                companions[name] = ranges
        return Bucket(self.ranges_of(slices[slices["kind"] < _FIRST_COMPANIONS]), companions)


def _size(slices: np.ndarray) -> int:
    return int((slices["end"] - slices["start"]).sum())


def _divide(slices: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The cells that are small enough, in order; and batches of the slices that a merge must first cut finer."""
    first_key, last_key = int(slices["first_key"].min()), int(slices["last_key"].max())
    shift = np.uint64(grid_shift(first_key, last_key))
    cell_numbers = slices["first_key"] >> shift
    spans_cells = cell_numbers != slices["last_key"] >> shift
    if first_key == last_key or _size(slices) <= (MAX_BUCKET_BYTES if spans_cells.any() else BUCKET_BYTES):
        return [slices], []
    if spans_cells.any():
        return [slices[~spans_cells]], list(_spill_sized(slices[spans_cells]))
    cells, too_coarse = [], []
    order = np.argsort(cell_numbers, kind="stable")
    for cell in np.split(slices[order], group_starts(cell_numbers[order])[1:-1]):
        finer_cells, batches = _divide(cell)
        cells += finer_cells
        too_coarse += batches
    return cells, too_coarse


def _spill_sized(slices: np.ndarray) -> Iterator[np.ndarray]:
    for kind in np.unique(slices["kind"]):
        of_kind = slices[slices["kind"] == kind]
        batch_numbers = np.cumsum(of_kind["end"] - of_kind["start"]) // SPILL_BYTES
        yield from np.split(of_kind, group_starts(batch_numbers)[1:-1])


def _bucket_sized(cells: list[np.ndarray]) -> Iterator[np.ndarray]:
    group: list[np.ndarray] = []
    size = 0
    for part in (part for cell in cells for part in _indivisible_parts(cell)):
        if group and size + _size(part) > BUCKET_BYTES:
            yield np.concatenate(group)
            group, size = [], 0
        group.append(part)
        size += _size(part)
    yield np.concatenate(group)


def _indivisible_parts(cell: np.ndarray) -> list[np.ndarray]:
    """A cell of one key can be taken a spill at a time, each with the key's companions."""
    is_one_key = cell["kind"] == _ONE_KEY
    if cell["first_key"].min() < cell["last_key"].max() or not is_one_key.any():
        return [cell]
    return [np.append(cell[~is_one_key], one) for one in np.sort(cell[is_one_key], order="spill")]
