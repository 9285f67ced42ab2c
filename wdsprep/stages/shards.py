"""The shards stage: where a split is cut into shards, and the task that builds one tar, a few megabytes at a time."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.index import block_bytes
from train_io.format.layout import TAR_END, fixed_layout
from train_io.format.manifest import Field, Shard
from train_io.ragged import offsets_of
from train_io.store.filesystems import Stamp
from wdsprep.arrays import group_starts
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Task
from wdsprep.modes import Mode
from wdsprep.records import Records
from wdsprep.stages.segments import Segment, Selection, load_segment, row_sizes
from wdsprep.storage.shard_files import IndexBuilder, publish_shard
from wdsprep.storage.spill import Range
from wdsprep.storage.tar import TarEncoder

_MOST_THREADS = 8  # More would only wait for the one that hashes and writes the shard.
_SLAB_BYTES = 4 << 20  # How much of a shard is built at a time.

T = TypeVar("T")
R = TypeVar("R")


class ShardTask(Task, frozen=True):
    split: str
    subfolder: str  # Of the output.
    file_name: str
    first_row: int
    rows: int
    size: int  # About its bytes.
    fields: list[Field]
    segments: list[Range | Selection]
    skip: int  # Positions of the first segment that belong to earlier shards.
    positions: list[int]  # Of each segment, as they were counted.
    classes: dict[str, list[str]]  # By the name of a field with `classes: auto`. Only the driver has seen them all.
    threads: int = 1
    embedded: list[Range] = []  # Where the segments lie with their vectors, if those are made on the way.

    def identity(self) -> Any:
        return msgspec.structs.replace(self, threads=1, embedded=[])

    def work(self) -> int:
        return self.size


def share_cores(tasks: Sequence[ShardTask], cores: int) -> list[ShardTask]:
    """The same tasks, where each that is more than one core's share of the work has as many threads."""
    total = sum(task.size for task in tasks)
    shares = (min(ceil_div(cores * task.size, total), _MOST_THREADS) for task in tasks)
    return [msgspec.structs.replace(task, threads=share) for task, share in zip(tasks, shares, strict=True)]


def plan_shards(
    job: Job, split: str, segments: Sequence[Segment], fields: list[Field], subfolder: str
) -> Iterator[ShardTask]:
    mode, group, room = job.spec.mode, job.recipe.output.group, job.recipe.output.shard_size - TAR_END
    starts = offsets_of([segment.positions for segment in segments])
    rows = mode.row_count(int(starts[-1]))
    if not rows:
        return
    if all(field.is_fixed for field in fields):
        cuts, sizes = _cut_evenly(rows, fixed_layout(fields, group)[1], room, group)
    else:
        cuts, sizes = _cut_by_marks([mark for segment in segments for mark in segment.marks], room, group)
    classes = {field.name: field.class_names for field in job.spec.numbers if field.finds_classes}
    for number, (first_row, end_row) in enumerate(pairwise(cuts)):
        start, end = first_row * mode.stride, end_row * mode.stride + mode.overlap
        overlapped = overlapping(starts, start, end)
        ranges, skip = [segment.stored for segment in segments[overlapped]], start - int(starts[overlapped.start])
        name, size = f"{split}-{number:06d}.tar", sizes[number] + TAR_END
        positions = [segment.positions for segment in segments[overlapped]]
        count = end_row - first_row
        yield ShardTask(split, subfolder, name, first_row, count, size, fields, ranges, skip, positions, classes)


def overlapping(offsets: np.ndarray, start: int, end: int) -> slice:
    """Of the items that start at `offsets`, those with a position from `start` up to `end`."""
    return slice(max(0, int(np.searchsorted(offsets, start, "right")) - 1), int(np.searchsorted(offsets, end)))


def _cut_evenly(rows: int, sample_bytes: int, room: int, group: int) -> tuple[list[int], list[int]]:
    """The rows at which shards start, and their sizes. Even shards keep all workers busy to the end."""
    samples = ceil_div(rows, group)
    shards = ceil_div(samples, max(1, room // sample_bytes))
    cuts = [min(rows, samples * number // shards * group) for number in range(shards + 1)]
    return cuts, [(end - start) * sample_bytes // group for start, end in pairwise(cuts)]


def _cut_by_marks(marks: list[tuple[int, int]], room: int, group: int) -> tuple[list[int], list[int]]:
    cuts, sizes, row = [0], [0], 0
    for rows, size in marks:
        group_start = row - row % group
        if sizes[-1] + size > room and group_start > cuts[-1]:
            carried_over = sizes[-1] * (row - group_start) // (row - cuts[-1])
            sizes[-1] -= carried_over
            cuts.append(group_start)
            sizes.append(carried_over)
        sizes[-1] += size
        row += rows
    return [*cuts, row], sizes


class ShardResult(Result):
    shard: Shard
    stamp: Stamp


class _Stretch(NamedTuple):
    """The rows of one slab, before they are cut from their records."""

    parts: list[Records]
    skip: int  # Positions of the first record that belong to earlier rows.
    first_row: int
    rows: int


def write_shard(job: Job, task: ShardTask) -> ShardResult:
    group, folder = job.recipe.output.group, job.output.sub(task.subfolder)
    job.spec.add_classes(task.classes)
    index = IndexBuilder(block_bytes(task.size), group)
    return ShardResult(*publish_shard(folder, task.file_name, task.split, _slabs(job, task, index), index))


def _slabs(job: Job, task: ShardTask, index: IndexBuilder) -> Iterator[np.ndarray | bytes]:
    def encode(work: tuple[_Stretch, TarEncoder]) -> tuple[np.ndarray, np.ndarray, int]:
        (parts, skip, first_row, rows), encoder = work
        records = Records.concat(parts)
        members = job.spec.mode.to_rows(records, skip, rows) | job.spec.field_members(records)
        return *encoder.encode(members, first_row, rows), rows

    # An encoder reuses its memory, so there is one for each slab that is being built, and for the one being written.
    encoders = [TarEncoder(task.split, task.fields, job.recipe.output.group) for _ in range(task.threads + 1)]
    segments = _in_threads(functools.partial(_load_remembered, job), task.embedded or task.segments, task.threads)
    reader = _RowReader(job.spec.mode, zip(segments, task.positions, strict=True), task.first_row, task.skip)
    stretches = (reader.take(rows) for rows in _slab_row_counts(task, job.recipe.output.group))
    if job.recipe.output.group == 1 and any(entry.holds_blobs for entry in job.recipe.keep.values()):
        stretches = (part for stretch in stretches for part in _cut_by_size(job, stretch))
    for slab, sample_offsets, rows in _in_threads(encode, zip(stretches, cycle(encoders)), task.threads):
        index.add(slab.data, sample_offsets, rows)
        yield slab
    yield bytes(TAR_END)
    job.lease.check()  # The last moment before the shard takes its name.


def _slab_row_counts(task: ShardTask, group: int) -> list[int]:
    """A short last group is a slab of its own."""
    slab_rows = max(1, _SLAB_BYTES * task.rows // task.size // group) * group
    rows_in_whole_groups = task.rows - task.rows % group
    bounds = sorted({*range(0, rows_in_whole_groups, slab_rows), rows_in_whole_groups, task.rows})
    return [end - start for start, end in pairwise(bounds)]


def _cut_by_size(job: Job, stretch: _Stretch) -> list[_Stretch]:
    """For rows with blobs, where a record is a row. A few neighbours may hold most of a shard's bytes."""
    records = Records.concat(stretch.parts)
    offsets = offsets_of(row_sizes(job, records))
    starts = group_starts(offsets[:-1] // (2 * _SLAB_BYTES))
    return [
        _Stretch([records.select(slice(start, end))], 0, stretch.first_row + start, end - start)
        for start, end in pairwise(starts)
    ]


def _in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, with at most `threads` results under way or waiting. NumPy and Arrow copy without the GIL."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) == threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


_last_loaded: tuple[tuple[str, Range | Selection], Records] | None = None


def _load_remembered(job: Job, stored: Range | Selection) -> Records:
    """Many small shards lie in one segment, and a worker is given one after another."""
    global _last_loaded
    wanted, last = (job.scratch.url, stored), _last_loaded
    if last is None or last[0] != wanted:
        last = _last_loaded = None  # Its memory is needed for the next.
        last = _last_loaded = wanted, load_segment(job, stored)
    return last[1]


class _RowReader:
    """A shard's rows in order. It holds only the segments that the next rows overlap.

    Each segment comes with its count of positions, since it is arranged here for a second time.
    """

    def __init__(self, mode: Mode, segments: Iterator[tuple[Records, int]], first_row: int, skip: int) -> None:
        self._mode, self._unread, self._next_row, self._position = mode, segments, first_row, skip
        self._held: deque[tuple[Records, np.ndarray]] = deque()  # Each with its records' positions.
        self._read_up_to = 0

    def take(self, rows: int) -> _Stretch:
        start, first_row = self._position, self._next_row
        self._position += rows * self._mode.stride
        self._next_row += rows
        end = self._position + self._mode.overlap
        while self._held and self._held[0][1][-1] <= start:
            self._held.popleft()
        while self._read_up_to < end:
            records, counted = next(self._unread)
            positions = self._read_up_to + self._mode.positions(records)
            if positions[-1] - positions[0] != counted:
                raise AssertionError(f"a segment has {positions[-1] - positions[0]} positions, and had {counted}")
            self._held.append((records, positions))
            self._read_up_to = int(positions[-1])
        parts = [records.select(overlapping(positions, start, end)) for records, positions in self._held]
        first_positions = self._held[0][1]
        skip = start - int(first_positions[overlapping(first_positions, start, end).start])
        return _Stretch(parts, skip, first_row, rows)
