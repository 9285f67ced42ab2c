"""The stages of a write on a base, in their order. docs/architecture.md describes them."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

from msgspec.structs import replace
from tqdm import tqdm

from train_io.format.manifest import Manifest, Shard
from train_io.store.filesystems import Stamp
from wdsprep.console import note, progress
from wdsprep.execution.engine import Engine
from wdsprep.execution.tasks import AnyRunner
from wdsprep.layers.choose import choose_rows
from wdsprep.layers.compute import Computed, ComputeTask, compute_pieces
from wdsprep.layers.drops import Counts
from wdsprep.layers.job import LayerJob, LayerSpec
from wdsprep.layers.manifest import Outcome, describe_layer, require_rows
from wdsprep.layers.rerun import discard_stale_work, finished_layer
from wdsprep.layers.shards import PlannedShard, ShardResult, ShardTask, plan_shards, write_shard
from wdsprep.layers.trial import Trial, run_trial
from wdsprep.stages.publish import cleared_target, publish, subfolder_for
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.tokenizer_files import StoredTokenizer


def write_layer(job: LayerJob, engine: Engine, overwrite: bool) -> Manifest:
    """The dataset's own manifest."""
    trial = run_trial(AnyRunner(job, engine), job.spec)
    for field in trial.random_fields:
        note(f"{field} is random, so no rerun can check its values. If that is not meant, call the model's eval().")
    if finished := finished_layer(job, trial, overwrite):
        return finished
    discard_stale_work(job, trial)
    return _write_anew(job, engine, trial)


def _write_anew(job: LayerJob, engine: Engine, trial: Trial) -> Manifest:
    spec, output = job.spec, OutputFolder(job.output)
    planning = AnyRunner(job, engine)
    planned = {split: _plan_split(planning, spec, split, trial) for split in spec.base.datasets}
    subfolder, outcome = subfolder_for(output), Outcome({split: [] for split in planned})
    tasks = []
    for split, shards in planned.items():
        for shard in shards:
            outcome.counts.add(shard.counts)
        for number, shard in enumerate(shard for shard in shards if shard.pieces):
            name = f"{split}-{number:06d}.tar"
            tasks.append(ShardTask(split, subfolder, name, shard.pieces, shard.most_rows, trial.types))

    runner = AnyRunner(job, engine)  # A new one knows of the pieces that were computed to meet a limit.
    target = cleared_target(job, output, [task.file_name for task in tasks if task.types])
    stamps = _write_shards(runner, spec, tasks, target, outcome)
    require_rows(spec, outcome)
    manifest = describe_layer(runner, job, trial, outcome)
    target.clear_for([shard.url for shard in stamps])  # A filter may have left some shards without a row.
    publish(job, subfolder, target, manifest, stamps, StoredTokenizer())
    return manifest


def _plan_split(runner: AnyRunner, spec: LayerSpec, split: str, trial: Trial) -> list[PlannedShard]:
    def planned(bar: tqdm | None) -> Iterator[PlannedShard]:
        chosen = choose_rows(runner, spec, split, bar)
        return (shard for each in chosen for shard in plan_shards(spec, split, each, trial))

    if split in spec.recipe.limit:
        return _up_to_limit(runner, spec, split, planned(None), trial)
    if not spec.early_conditions:
        return list(planned(None))
    with progress(f"choose {split}", len(spec.base.datasets[split]), "row") as bar:
        return list(planned(bar))


def _up_to_limit(
    runner: AnyRunner, spec: LayerSpec, split: str, planned: Iterator[PlannedShard], trial: Trial
) -> list[PlannedShard]:
    """The first shards and pieces. Only computing a piece shows how many of its rows are kept."""
    planned, ahead = itertools.tee(planned)
    tasks = (ComputeTask(split, piece, trial.types) for shard in ahead for piece in shard.pieces)
    computed, needed, room = _computed(runner, spec, tasks, None), [], spec.recipe.limit[split]
    for shard in planned:
        needed.append(PlannedShard([], shard.counts, most_rows=room))
        for piece in shard.pieces:
            needed[-1].pieces.append(piece)
            room -= len(next(computed).rows or ())
            if room <= 0:
                return needed
    return needed


def _computed(runner: AnyRunner, spec: LayerSpec, tasks: Iterable[ComputeTask], bar: tqdm | None) -> Iterator[Computed]:
    if not spec.computations:
        return (Computed(task.rows, Counts(), None) for task in tasks)
    return compute_pieces(runner, tasks, bar)


def _write_shards(
    runner: AnyRunner, spec: LayerSpec, tasks: list[ShardTask], target: OutputFolder, outcome: Outcome
) -> dict[Shard, Stamp]:
    """Each is written as soon as its pieces are computed. `outcome` gets their rows and counts."""
    is_stored = functools.partial(_is_stored, target)
    unwritten = {task.file_name: task for task in tasks if not is_stored(runner.earlier_result(write_shard, task))}
    if len(unwritten) < len(tasks):
        note(f"Resumed: {len(tasks) - len(unwritten):,} of {len(tasks):,} shards were finished already.")
    pieces = [ComputeTask(task.split, piece, task.types) for task in unwritten.values() for piece in task.pieces]
    stamps: dict[Shard, Stamp] = {}
    with progress("embed", sum(task.work() for task in pieces), "row") if spec.computations else nullcontext() as bar:
        computed = _computed(runner, spec, pieces, bar)
        ready = (
            replace(task, computed=[next(computed) for _ in task.pieces]) if task.file_name in unwritten else task
            for task in tasks
        )
        for task, result in runner.each(write_shard, ready, need="upload", still_valid=is_stored):
            runner.job.scratch.remove([each.samples.name for each in task.computed if each.samples])
            outcome.kept[task.split] += [result.rows] if result.rows else []
            outcome.counts.add(result.counts)
            outcome.new_fields.add(result.survey)
            stamps.update([result.tar] if result.tar else [])
    return stamps


def _is_stored(target: OutputFolder, result: ShardResult | None) -> bool:
    if result is None:
        return False
    return (not result.tar or target.holds(*result.tar)) and (
        not result.rows or target.holds_choice(result.rows.choice)
    )
