"""The last stage: cut each split into shards, and write each from the segments that it overlaps."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise

import numpy as np

from train_io.format.checksums import block_checksum, file_checksum
from train_io.format.index import ShardIndex, block_bytes, index_name
from train_io.format.layout import TAR_END, fixed_layout
from train_io.format.manifest import Field, Shard
from wdsprep.arrays import Table, offsets_of
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Task
from wdsprep.shaping.rows import packed_rows, single_rows
from wdsprep.stages.arrange import Segment
from wdsprep.storage.folder import Stamp
from wdsprep.storage.spill import Range, read_table
from wdsprep.storage.tar import TarEncoder

_SLAB_BYTES = 4 << 20  # How much of a shard is built at a time.


class WriteShard(Task, frozen=True):
    split: str
    number: int
    first_row: int
    rows: int
    size: int  # About its bytes.
    fields: list[Field]
    segments: list[Range]
    skip: int  # Rows, or tokens, of the first segment that belong to earlier shards.

    @property
    def file_name(self) -> str:
        return f"{self.split}-{self.number:06d}.tar"

    def weight(self) -> int:
        return self.size


class ShardWritten(Result):
    shard: Shard
    stamp: Stamp


def plan_shards(job: Job, split: str, segments: Sequence[Segment], fields: list[Field]) -> list[WriteShard]:
    sequence, output = job.recipe.sequence, job.recipe.output
    starts = offsets_of([segment.size for segment in segments])
    stride = sequence.length if sequence.mode == "pack" else 1
    rows = max(0, int(starts[-1]) - sequence.targets) // stride
    if not rows:
        return []
    room = output.shard_size - TAR_END
    if all(field.is_fixed for field in fields):
        sample = fixed_layout(fields, output.group)[1]
        samples = -(-rows // output.group)
        count = -(-samples // max(1, room // sample))  # Even shards keep all workers busy to the end.
        cuts = [min(rows, samples * number // count * output.group) for number in range(count + 1)]
        sizes = [(end - start) * sample // output.group for start, end in pairwise(cuts)]
    else:
        cuts, sizes = _cut_by_marks([mark for segment in segments for mark in segment.marks], room, output.group)

    tasks = []
    for number, ((start, end), size) in enumerate(zip(pairwise(cuts), sizes, strict=True)):
        first = int(np.searchsorted(starts, start * stride, "right")) - 1
        last = int(np.searchsorted(starts, end * stride + sequence.targets))
        ranges = [segment.where for segment in segments[first:last]]
        skip = start * stride - int(starts[first])
        tasks.append(WriteShard(split, number, start, end - start, size + TAR_END, fields, ranges, skip))
    return tasks


def _cut_by_marks(marks: list[tuple[int, int]], room: int, group: int) -> tuple[list[int], list[int]]:
    cuts, sizes, row = [0], [0], 0
    for rows, size in marks:
        if sizes[-1] + size > room and (cut := row - row % group) > cuts[-1]:
            carried = sizes[-1] * (row - cut) // (row - cuts[-1])
            cuts.append(cut)
            sizes[-1:] = sizes[-1] - carried, carried
        sizes[-1] += size
        row += rows
    return [*cuts, row], sizes


class _Rows:
    """A shard's rows in order, holding few segments at a time."""

    def __init__(self, job: Job, task: WriteShard) -> None:
        self._scratch, self._sequence = job.scratch, job.shape.sequence
        self._unread, self._skip = deque(task.segments), task.skip
        self._held: deque[tuple[Table, np.ndarray]] = deque()  # With the row or token at which each record starts.

    def take(self, count: int) -> Table:
        packs = self._sequence.mode == "pack"
        advance = count * self._sequence.length if packs else count
        start, end = self._skip, self._skip + advance + self._sequence.targets
        while sum(int(offsets[-1]) for _, offsets in self._held) < end:
            records = read_table(self._scratch, [self._unread.popleft()])
            self._held.append((records, records["ids"].offsets if packs else np.arange(records.count + 1)))

        parts: list[Table] = []
        skip = 0
        for records, offsets in self._held:
            if end > 0:
                first = max(0, int(np.searchsorted(offsets, start, "right")) - 1)
                skip = skip if parts else start - int(offsets[first])
                parts.append(records.select(slice(first, int(np.searchsorted(offsets, end)))))
            start, end = start - int(offsets[-1]), end - int(offsets[-1])
        self._skip += advance
        while self._held and self._skip >= self._held[0][1][-1]:
            self._skip -= int(self._held.popleft()[1][-1])
        records = Table.concat(parts)
        return packed_rows(records, skip, count, self._sequence) if packs else single_rows(records, self._sequence)


def write_shard(job: Job, task: WriteShard) -> ShardWritten:
    group = job.recipe.output.group
    source = _Rows(job, task)
    encoders = cycle([TarEncoder(task.split, task.fields, group) for _ in range(2)])  # One's bytes are being written.
    slab_rows = max(1, _SLAB_BYTES * task.rows // task.size // group) * group
    whole_groups = task.rows - task.rows % group
    cuts = sorted({*range(0, whole_groups, slab_rows), whole_groups, task.rows})
    offsets, rows = [0], [0]
    checksums: list[int] = []

    def slabs() -> Iterator[np.ndarray | bytes]:
        for start, end in pairwise(cuts):
            data, samples = next(encoders).encode(source.take(end - start), task.first_row + start)
            ends = np.append(np.flatnonzero(np.diff(samples[:-1] // block_bytes(task.size))) + 1, len(samples) - 1)
            view = data.data
            checksums.extend(block_checksum(view[a:b]) for a, b in pairwise([0, *samples[ends].tolist()]))
            offsets.extend((offsets[-1] + samples[ends]).tolist())
            rows.extend(np.minimum(start + ends * group, end).tolist())
            yield data
        yield bytes(TAR_END)
        job.lease.check()  # The last moment before the shard takes its name.

    stamp, checksum = job.output.publish(task.file_name, slabs())
    index = ShardIndex(np.array(offsets), np.array(rows), np.array(checksums, np.uint64)).to_bytes()
    job.output.publish(index_name(file_checksum(index)), [index])
    samples = -(-task.rows // group)
    shard = Shard(task.file_name, samples, stamp.size, task.split, task.rows, checksum, file_checksum(index))
    return ShardWritten(shard, stamp)
