"""The embed stage. Workers *prepare* each segment for the models, and a device then *embeds* it.

Each runs a little ahead of the step after it, so preparing, embedding and writing shards overlap.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from train_io.format.manifest import Manifest
from wdsprep.console import note, progress
from wdsprep.execution.job import Job
from wdsprep.execution.models import embedder_for, vectors_of
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.stages.segments import Segment, Selection
from wdsprep.stages.shards import ShardResult, ShardTask, write_shard
from wdsprep.storage.spill import Range, read_columns, write_columns

_DELETED_AT_ONCE = 16  # Files of prepared inputs. A remote store deletes so many in the time of one.


class PrepareTask(Task, frozen=True):
    segment: Range | Selection


class PrepareResult(Result):
    stored: Range  # The segment with the models' inputs.
    truncated_texts: dict[str, int]  # By the name of their embedding.


class EmbedTask(Task, frozen=True):
    segment: Segment
    prepared: PrepareResult | None = None  # None where the task was finished in an earlier run.

    def identity(self) -> Any:
        return self.segment.stored

    def work(self) -> int:
        return self.segment.positions


class EmbedResult(Result):
    stored: Range  # The segment with the vectors.
    truncated_texts: dict[str, int]
    in_bfloat16: list[str]  # The names of the embeddings that needed it.


def check_models(runner: Runner) -> None:
    """Load and try the weights on a device, so that bad ones fail before the long work."""
    fields = runner.job.spec.embeddings
    if not fields:
        return
    device = runner.ask(_load_models, "device").decode()
    in_float32 = [field.key for field in fields if field.settings.precision == "float32"]
    if in_float32 and device != "cpu":
        note(f"hint: float32 is slow on a GPU. For more speed, set precision: half in {' and '.join(in_float32)}.")


def with_vectors(
    runner: Runner,
    shards: Sequence[ShardTask],
    is_stored: Callable[[ShardResult | None], bool],
    segments: Mapping[str, list[Segment]],
    manifest: Manifest,
) -> Iterator[ShardTask]:
    """Each shard's task, as soon as its segments have their vectors. The manifest gets the count of truncated texts."""
    in_order = [segment for listed in segments.values() for segment in listed]
    # A stored shard's vectors are released, and the shard can be lost between two runs. Their file has its task's name.
    unwritten = (shard for shard in shards if not is_stored(runner.earlier_result(write_shard, shard)))
    needed = {stored for shard in unwritten for stored in shard.segments}
    runner.need_again(EmbedTask(segment).name for segment in in_order if segment.stored in needed)
    waiting, embedded = deque(shards), {}
    for segment, result in zip(in_order, embed_segments(runner, in_order), strict=True):
        embedded[segment.stored] = result.stored
        for name, count in result.truncated_texts.items():
            manifest.models[name]["truncated_texts"] += count
        while waiting and waiting[0].segments[-1] in embedded:
            shard = waiting.popleft()
            yield msgspec.structs.replace(shard, embedded=[embedded[stored] for stored in shard.segments])


def embed_segments(runner: Runner, segments: Sequence[Segment]) -> Iterator[EmbedResult]:
    """Each segment's result, in order."""
    used_inputs: list[str] = []
    in_bfloat16: set[str] = set()
    with progress("embed", sum(segment.positions for segment in segments), "row") as bar:
        for task, result in runner.each(embed, _prepared_tasks(runner, segments), bar, need="device"):
            if task.prepared:
                used_inputs.append(task.prepared.stored.name)
            if len(used_inputs) >= (1 if runner.job.scratch.local else _DELETED_AT_ONCE):
                runner.job.scratch.remove(used_inputs)
                used_inputs.clear()
            for name in sorted(set(result.in_bfloat16) - in_bfloat16):
                note(f"embed.{name} runs in bfloat16, since its model needs more range than float16 has.")
                in_bfloat16.add(name)
            yield result


def _prepared_tasks(runner: Runner, segments: Sequence[Segment]) -> Iterator[EmbedTask]:
    finished = {segment.stored for segment in segments if runner.earlier_result(embed, EmbedTask(segment))}
    tasks = (PrepareTask(segment.stored) for segment in segments if segment.stored not in finished)
    prepared = runner.each(prepare, tasks, speculative=True)  # So that few inputs wait for a slow device.
    for segment in segments:
        yield EmbedTask(segment, None if segment.stored in finished else next(prepared)[1])


def prepare(job: Job, task: PrepareTask) -> PrepareResult:
    assert isinstance(task.segment, Range)
    columns = read_columns(job.scratch, [task.segment])
    inputs = {field: field.model_inputs(columns) for field in job.spec.embeddings}
    columns |= {field.key: each.values for field, each in inputs.items()}
    if job.spec.embedded_filter:
        faults = {row: fault for each in inputs.values() for row, fault in each.faults.items()}
        columns |= job.spec.embedded_filter.fault_column(columns, faults)
    truncated_texts = {field.name: each.truncated_rows for field, each in inputs.items()}
    stored = write_columns(job.scratch, task.name, columns)
    return PrepareResult(stored, truncated_texts, files={stored.name: stored.end})


def embed(job: Job, task: EmbedTask, device: str) -> EmbedResult:
    assert task.prepared is not None
    columns, in_bfloat16 = read_columns(job.scratch, [task.prepared.stored]), []
    for field in job.spec.embeddings:
        columns[field.key] = vectors_of(field, columns[field.key], device)
        if embedder_for(field, device).compute_dtype == "bfloat16":
            in_bfloat16.append(field.name)
    stored = write_columns(job.scratch, task.name, columns)
    return EmbedResult(stored, task.prepared.truncated_texts, in_bfloat16, files={stored.name: stored.end})


def _load_models(job: Job, device: str) -> bytes:
    for field in job.spec.embeddings:
        embedder_for(field, device)
    return device.encode()
