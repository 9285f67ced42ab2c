"""The last stage: cut each split into shards, write each from the segments that it overlaps, and then the manifest."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, pairwise

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.filesystems import Stamp
from train_io.format.checksums import block_checksum, file_checksum
from train_io.format.index import ShardIndex, block_bytes, index_name
from train_io.format.layout import TAR_END, fixed_layout
from train_io.format.manifest import MANIFEST_NAME, Field, Manifest, Shard
from train_io.ragged import offsets_of
from wdsprep.arrays import group_starts
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.recipe.schema import TRAIN
from wdsprep.records import Columns, Records
from wdsprep.stages.arrange import Segment
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import REPLACEMENT_FOLDER, finish_replacement
from wdsprep.storage.spill import Range, read_columns
from wdsprep.storage.tar import TarEncoder

_SLAB_BYTES = 4 << 20  # How much of a shard is built at a time.


class ShardTask(Task, frozen=True):
    split: str
    subfolder: str  # Of the output.
    file_name: str
    first_row: int
    rows: int
    size: int  # About its bytes.
    fields: list[Field]
    segments: list[Range]
    skip: int  # Positions of the first segment that belong to earlier shards.

    def work(self) -> int:
        return self.size


class ShardResult(Result):
    shard: Shard
    stamp: Stamp


def write_dataset(
    runner: Runner, segments: Mapping[str, list[Segment]], manifest: Manifest, output: OutputFolder
) -> Manifest:
    """A finished dataset in the output stays whole until the new one is complete beside it."""
    job, subfolder = runner.job, REPLACEMENT_FOLDER if output.has_dataset else ""
    tasks = [
        task for split in segments for task in plan_shards(job, split, segments[split], manifest.fields, subfolder)
    ]
    names, folder = [task.file_name for task in tasks], job.output.sub(subfolder)
    output.require_free(names)
    target = OutputFolder(folder) if subfolder else output
    job.lease.check()
    target.clear_for(names)
    results = runner.all(
        write_shard, tasks, "write", "B", need="upload", still_valid=lambda done: target.holds(done.shard, done.stamp)
    )
    stamps = {result.shard: result.stamp for result in results}
    listed_split = TRAIN if TRAIN in segments else tasks[0].split
    manifest.shardlist = [shard for shard in stamps if shard.split == listed_split]
    manifest.other_shards = [shard for shard in stamps if shard.split != listed_split]
    target.complete(manifest, stamps, job.spec.tokenizer_json)
    job.lease.check()
    folder.publish(MANIFEST_NAME, [manifest.to_bytes()])
    folder.sync()
    if subfolder:
        finish_replacement(job.output)
    return manifest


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
    for number, (first_row, end_row) in enumerate(pairwise(cuts)):
        start, end = first_row * mode.stride, end_row * mode.stride + mode.overlap
        overlapped = _overlapping(starts, start, end)
        ranges, skip = [segment.stored for segment in segments[overlapped]], start - int(starts[overlapped.start])
        name, size = f"{split}-{number:06d}.tar", sizes[number] + TAR_END
        yield ShardTask(split, subfolder, name, first_row, end_row - first_row, size, fields, ranges, skip)


def _overlapping(offsets: np.ndarray, start: int, end: int) -> slice:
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


def write_shard(job: Job, task: ShardTask) -> ShardResult:
    group, folder = job.recipe.output.group, job.output.sub(task.subfolder)
    index = _IndexBuilder(block_bytes(task.size), group)
    stamp, checksum = folder.publish(task.file_name, _slabs(job, task, index))
    index_data = index.to_bytes()
    index_checksum, samples = file_checksum(index_data), ceil_div(task.rows, group)
    folder.publish(index_name(index_checksum), [index_data])
    return ShardResult(
        Shard(task.file_name, samples, stamp.size, task.split, task.rows, checksum, index_checksum), stamp
    )


def _slabs(job: Job, task: ShardTask, index: "_IndexBuilder") -> Iterator[np.ndarray | bytes]:
    """The shard's bytes, a few megabytes at a time. A short last group is a slab of its own."""
    group, reader = job.recipe.output.group, _RowReader(job, task)
    encoders = cycle([TarEncoder(task.split, task.fields, group) for _ in range(2)])  # One's bytes are being written.
    slab_rows = max(1, _SLAB_BYTES * task.rows // task.size // group) * group
    rows_in_whole_groups = task.rows - task.rows % group
    for start, end in pairwise(sorted({*range(0, rows_in_whole_groups, slab_rows), rows_in_whole_groups, task.rows})):
        slab, sample_offsets = next(encoders).encode(reader.take(end - start), task.first_row + start, end - start)
        index.add(slab.data, sample_offsets, end - start)
        yield slab
    yield bytes(TAR_END)
    job.lease.check()  # The last moment before the shard takes its name.


class _IndexBuilder:
    def __init__(self, block_size: int, group: int) -> None:
        self._block_size, self._group = block_size, group
        self._offsets, self._rows = [0], [0]
        self._checksums: list[int] = []

    def add(self, slab: memoryview, sample_offsets: np.ndarray, rows: int) -> None:
        first_samples = np.array(group_starts(sample_offsets[:-1] // self._block_size))  # Of each block.
        block_offsets = sample_offsets[first_samples]
        self._checksums += [block_checksum(slab[start:end]) for start, end in pairwise(block_offsets.tolist())]
        self._offsets += (self._offsets[-1] + block_offsets[1:]).tolist()
        self._rows += (self._rows[-1] + np.minimum(first_samples[1:] * self._group, rows)).tolist()

    def to_bytes(self) -> bytes:
        return ShardIndex(
            np.array(self._offsets), np.array(self._rows), np.array(self._checksums, np.uint64)
        ).to_bytes()


class _RowReader:
    """A shard's rows in order. It holds only the segments that the next rows overlap."""

    def __init__(self, job: Job, task: ShardTask) -> None:
        self._job, self._unread, self._position = job, deque(task.segments), task.skip
        self._held: deque[tuple[Records, np.ndarray]] = deque()  # Each with its records' positions.
        self._read_up_to = 0

    def take(self, count: int) -> Columns:
        mode, start = self._job.spec.mode, self._position
        self._position += count * mode.stride
        end = self._position + mode.overlap
        while self._held and self._held[0][1][-1] <= start:
            self._held.popleft()
        while self._read_up_to < end:
            records = Records.from_columns(read_columns(self._job.scratch, [self._unread.popleft()]))
            positions = self._read_up_to + mode.positions(records)
            self._held.append((records, positions))
            self._read_up_to = int(positions[-1])
        parts = [records.select(_overlapping(positions, start, end)) for records, positions in self._held]
        first_positions = self._held[0][1]
        skip = start - int(first_positions[_overlapping(first_positions, start, end).start])
        records = Records.concat(parts)
        return mode.to_rows(records, skip, count) | self._job.spec.field_members(records)
