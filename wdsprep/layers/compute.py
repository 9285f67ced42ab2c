"""The compute stage. A worker *prepares* a piece of the base, and a device then *computes* and filters it.

Each runs a little ahead of the step after it, so decoding, computing and writing shards overlap.
"""

import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from tqdm import tqdm

from train_io.errors import NotFoundError
from train_io.format.bfloat16 import type_name
from train_io.format.members import npy_file
from wdsprep.errors import RecipeError
from wdsprep.execution.tasks import AnyRunner, Result, Task
from wdsprep.layers import filters
from wdsprep.layers.base import BaseRows, RowSet
from wdsprep.layers.computation import Batch
from wdsprep.layers.drops import Counts, Drops
from wdsprep.layers.job import LayerJob, LayerSpec
from wdsprep.layers.outputs import require_types, run_batch
from wdsprep.storage.folder import Folder
from wdsprep.storage.slices import DamagedScratchError

Types = dict[str, dict[str, str]]  # For each entry of `embed`: the type of each field that it gives.
NewValues = dict[str, dict[int, np.ndarray]]  # By field, and then by row.


def field_types(types: Types) -> dict[str, str]:
    """Of all entries, in the order in which they are stored."""
    return {field: dtype for fields in types.values() for field, dtype in fields.items()}


@dataclass
class Prepared:
    drops: Drops
    batches: dict[str, list[Batch]]  # By the entry of `embed`.
    base_values: dict[str, Any]  # Those that the late conditions need.


def read_piece(spec: LayerSpec, split: str, numbers: np.ndarray) -> BaseRows:
    wanted = dict(spec.base.columns_for(split, _late_base_fields(spec)))
    for computation in spec.computations:
        wanted |= computation.columns(split)
    return spec.base.read(split, numbers, wanted, with_keys=True)


def _late_base_fields(spec: LayerSpec) -> set[str]:
    return {field for condition in spec.late_conditions for field in condition.fields if not spec.is_new(field)}


def prepare_rows(spec: LayerSpec, rows: BaseRows) -> Prepared:
    drops = Drops(rows.names, spec.recipe.base.on_error)
    inputs = {computation: computation.inputs(rows, drops) for computation in spec.computations}
    kept = drops.kept_rows
    batches = {
        computation.name: computation.batches(rows.names.split, {row: own[row] for row in kept}, drops) if kept else []
        for computation, own in inputs.items()
    }
    return Prepared(drops, batches, {field: rows[field] for field in _late_base_fields(spec)})


def compute_rows(spec: LayerSpec, prepared: Prepared, device: str, types: Types) -> NewValues:
    """An entry that is not in `types` yet gets those of its first row."""
    values: NewValues = {}
    for computation in spec.computations:
        for batch in prepared.batches[computation.name]:
            outputs = run_batch(computation, batch, device, prepared.drops.names)
            first = {field: type_name(arrays[0].dtype) for field, arrays in outputs.items()}
            require_types(outputs, types.setdefault(computation.name, first), batch.rows, prepared.drops.names)
            for field, arrays in outputs.items():
                values.setdefault(field, {}).update(zip(batch.rows, arrays, strict=True))
    return values


def late_values(spec: LayerSpec, prepared: Prepared, values: NewValues) -> filters.FieldValues:
    """What the late conditions measure. A row that is dropped already has another's new values."""
    stacked = {}
    for condition in spec.late_conditions:
        for field in filter(spec.is_new, condition.fields):
            if field not in values:
                raise RecipeError(f"the filter names {field}, but embed gives only {', '.join(values)}.")
            if len({array.shape for array in values[field].values()}) > 1:
                raise RecipeError(f"the filter names {field}, whose shape differs from row to row.")
            any_row = next(iter(values[field].values()))
            stacked[field] = np.stack([values[field].get(row, any_row) for row in range(len(prepared.drops.kept))])
    return stacked | prepared.base_values


class ScratchFile(msgspec.Struct, frozen=True):
    """Its hash is one that nobody can forge, since a prepared piece is a pickle."""

    name: str
    size: int
    sha256: str

    @classmethod
    def write(cls, scratch: Folder, name: str, data: bytes) -> "ScratchFile":
        scratch.write(name, data)
        return cls(name, len(data), hashlib.sha256(data).hexdigest())

    def read(self, scratch: Folder) -> bytes:
        try:
            data = scratch.read(self.name)
        except NotFoundError:
            data = b""
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise DamagedScratchError(f"the scratch file {scratch.url_of(self.name)} is damaged")
        return data


class PrepareTask(Task, frozen=True):
    split: str
    rows: RowSet
    run_id: str  # So that no pickle of another run is ever loaded.


class PrepareResult(Result):
    stored: ScratchFile


class ComputeTask(Task, frozen=True):
    split: str
    rows: RowSet
    types: Types
    prepared: ScratchFile | None = None  # None where the task was finished in an earlier run.

    def identity(self) -> Any:
        return replace(self, prepared=None)

    def work(self) -> int:
        return len(self.rows)


class Sample(msgspec.Struct, array_like=True):
    key: bytes  # Another tool's need not be UTF-8.
    members: list[bytes]  # A .npy file for each field, in the order of the types.


class Computed(Result):
    rows: RowSet | None  # Those that are kept.
    counts: Counts
    samples: ScratchFile | None  # A Sample for each of them.


def compute_pieces(runner: AnyRunner, tasks: Iterable[ComputeTask], bar: tqdm | None) -> Iterator[Computed]:
    """Each task's result, in order. Without a `bar`, the caller may stop early."""

    def is_finished(task: ComputeTask) -> bool:
        return runner.earlier_result(compute, task) is not None

    tasks, ahead = itertools.tee(tasks)
    unprepared = (PrepareTask(task.split, task.rows, runner.job.run_id) for task in ahead if not is_finished(task))
    prepared = runner.each(prepare, unprepared, speculative=True)  # So that few inputs wait for a slow device.
    ready = (task if is_finished(task) else replace(task, prepared=next(prepared)[1].stored) for task in tasks)
    for task, computed in runner.each(compute, ready, bar, need="device", speculative=bar is None):
        if task.prepared:
            runner.job.scratch.remove([task.prepared.name])
        yield computed


def prepare(job: LayerJob, task: PrepareTask) -> PrepareResult:
    prepared = prepare_rows(job.spec, read_piece(job.spec, task.split, task.rows.numbers()))
    try:
        data = pickle.dumps(prepared, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise RecipeError(f"what a sample_transform returns must pickle, to leave a worker: {error}.") from error
    return PrepareResult(ScratchFile.write(job.scratch, task.name, data))


def compute(job: LayerJob, task: ComputeTask, device: str) -> Computed:
    assert task.prepared is not None
    prepared: Prepared = pickle.loads(task.prepared.read(job.scratch))
    drops, values = prepared.drops, compute_rows(job.spec, prepared, device, task.types)
    if not values:
        return Computed(None, drops.counts, None)
    filters.apply(job.spec.late_conditions, late_values(job.spec, prepared, values), drops)
    in_order = [values[field] for field in field_types(task.types)]
    samples = [
        Sample(drops.names.keys[row].encode(errors="surrogateescape"), [npy_file(arrays[row]) for arrays in in_order])
        for row in drops.kept_rows
    ]
    stored = ScratchFile.write(job.scratch, task.name, msgspec.msgpack.encode(samples))
    return Computed(RowSet.of(drops.names.numbers[drops.kept]), drops.counts, stored, files={stored.name: stored.size})
