"""The shards stage: where the chosen rows are cut into shards and pieces, and the task that stores one shard."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.bfloat16 import numpy_type, without_bfloat16
from train_io.format.choices import choice_name
from train_io.format.index import block_bytes
from train_io.format.layout import TAR_END, member_suffix
from train_io.format.manifest import Dtype, Field, Shard
from train_io.format.members import array_in, encoded_sample
from train_io.ragged import offsets_of
from train_io.store.filesystems import Stamp
from wdsprep.execution.tasks import Result, Task
from wdsprep.layers.base import RowSet
from wdsprep.layers.choose import Chosen
from wdsprep.layers.compute import Computed, Sample, Types, field_types
from wdsprep.layers.drops import Counts
from wdsprep.layers.job import LayerJob, LayerSpec
from wdsprep.layers.survey import Survey
from wdsprep.layers.trial import Trial
from wdsprep.storage.shard_files import IndexBuilder, publish_shard

PIECE_BYTES = 64 << 20  # Of its inputs and outputs together.
PIECE_ROWS = 4096
LEAST_PIECES = 16  # Of a small split, so that all cores and devices get some.


@dataclass
class PlannedShard:
    pieces: list[RowSet]  # None, where a shard of the base has no row left.
    counts: Counts = field(default_factory=Counts)  # Of the choose stage.
    most_rows: int | None = None  # Under a limit.


def plan_shards(spec: LayerSpec, split: str, chosen: Chosen, trial: Trial) -> list[PlannedShard]:
    """One for a shard of the base, so that other readers can zip the two; or several, if that would be too large."""
    if chosen.rows is None or not spec.computations:
        return [PlannedShard([chosen.rows] if chosen.rows else [], chosen.counts)]
    numbers, piece_rows = chosen.rows.numbers(), _piece_rows(spec, split, trial)
    shard_rows = max(1, (spec.recipe.output.shard_size - TAR_END) // trial.sample_bytes)
    planned = []
    for part in np.array_split(numbers, ceil_div(len(numbers), shard_rows)):
        pieces = (RowSet.of(part[first : first + piece_rows]) for first in range(0, len(part), piece_rows))
        planned.append(PlannedShard(list(filter(None, pieces))))
    planned[0].counts = chosen.counts
    return planned


def _piece_rows(spec: LayerSpec, split: str, trial: Trial) -> int:
    """It depends on no worker or device, so that any rerun finds the finished pieces."""
    dataset = spec.base.datasets[split]
    row_bytes = max(trial.input_bytes + trial.sample_bytes, dataset.size // len(dataset))
    rows = min(PIECE_BYTES >> row_bytes.bit_length(), PIECE_ROWS, ceil_div(len(dataset), LEAST_PIECES))
    batch_size = max(each.batch_size for each in spec.computations)
    return min(max(1, rows // batch_size) * batch_size, spec.recipe.limit.get(split, len(dataset)))


class ShardTask(Task, frozen=True):
    split: str
    subfolder: str  # Of the output.
    file_name: str
    pieces: list[RowSet]
    most_rows: int | None
    types: Types
    computed: list[Computed] = []  # For each piece; or none, where the task was finished in an earlier run.

    def identity(self) -> Any:
        return msgspec.structs.replace(self, computed=[])


class ShardResult(Result):
    rows: RowSet | None
    counts: Counts
    survey: Survey  # Of the new fields.
    tar: tuple[Shard, Stamp] | None = None


def write_shard(job: LayerJob, task: ShardTask) -> ShardResult:
    counts, folder = Counts(), job.output.sub(task.subfolder)
    for computed in task.computed:
        counts.add(computed.counts)
    kept = [computed.rows.numbers() for computed in task.computed if computed.rows]
    result = ShardResult(RowSet.of(np.concatenate(kept)[: task.most_rows]) if kept else None, counts, Survey())
    if result.rows and result.rows.choice.checksum:
        folder.publish(choice_name(result.rows.choice.checksum), [result.rows.bits])
    if result.rows and task.types:
        index = IndexBuilder(block_bytes(sum(each.samples.size for each in task.computed if each.samples)), 1)
        slabs = _slabs(job, task, len(result.rows), index, result.survey)
        result.tar = publish_shard(folder, task.file_name, task.split, slabs, index)
    return result


def _slabs(job: LayerJob, task: ShardTask, rows: int, index: IndexBuilder, survey: Survey) -> Iterator[bytes]:
    types = {name: numpy_type(dtype) for name, dtype in field_types(task.types).items()}
    suffixes = [member_suffix(Field(name, cast(Dtype, dtype)), 1) for name, dtype in field_types(task.types).items()]
    for stored in (computed.samples for computed in task.computed if computed.samples):
        samples = msgspec.msgpack.decode(stored.read(job.scratch), type=list[Sample])[: rows - index.rows]
        if not samples:
            continue
        for number, (name, dtype) in enumerate(types.items()):
            arrays = [array_in(sample.members[number], dtype) for sample in samples]
            survey.add_shapes(name, arrays)
            if survey.shapes[name] == ():
                survey.add_numbers(name, without_bfloat16(np.stack(arrays)))
        encoded = [_encoded(sample, suffixes) for sample in samples]
        slab = b"".join(encoded)
        index.add(memoryview(slab), offsets_of(list(map(len, encoded))), len(encoded))
        yield slab
    yield bytes(TAR_END)
    job.lease.check()  # The last moment before the shard takes its name.


def _encoded(sample: Sample, suffixes: list[str]) -> bytes:
    return encoded_sample(sample.key.decode(errors="surrogateescape"), dict(zip(suffixes, sample.members, strict=True)))
