"""The choose stage: the filters that need only the base's fields, a task for each of its shards."""

from collections.abc import Iterator

import msgspec
import numpy as np
from tqdm import tqdm

from train_io.format.manifest import Choice
from train_io.ragged import offsets_of
from wdsprep.execution.tasks import AnyRunner, Result, Task
from wdsprep.layers import filters
from wdsprep.layers.base import RowSet
from wdsprep.layers.drops import Counts, Drops
from wdsprep.layers.job import LayerJob, LayerSpec


class ChooseTask(Task, frozen=True):
    split: str
    rows: RowSet

    def work(self) -> int:
        return len(self.rows)


class Chosen(Result):
    rows: RowSet | None
    counts: Counts = msgspec.field(default_factory=Counts)


def choose_rows(runner: AnyRunner, spec: LayerSpec, split: str, bar: tqdm | None = None) -> Iterator[Chosen]:
    """For each of the base's shards. Without a `bar`, the caller may stop early."""
    shard_rows = spec.base.datasets[split].shard_rows
    spans = zip(offsets_of(shard_rows).tolist(), shard_rows.tolist(), strict=False)
    whole = [RowSet(Choice(first, rows, rows, None), b"") for first, rows in spans if rows]
    if not spec.early_conditions:
        return map(Chosen, whole)
    tasks = (ChooseTask(split, rows) for rows in whole)
    return (chosen for _, chosen in runner.each(choose, tasks, bar, speculative=bar is None))


def choose(job: LayerJob, task: ChooseTask) -> Chosen:
    spec, kept, counts = job.spec, [], Counts()
    fields = {field for condition in spec.early_conditions for field in condition.fields}
    for rows in spec.base.scan(task.split, task.rows.numbers(), fields):
        drops = Drops(rows.names, spec.recipe.base.on_error)
        filters.apply(spec.early_conditions, rows, drops)
        kept.append(rows.names.numbers[drops.kept])
        counts.add(drops.counts)
    return Chosen(RowSet.of(np.concatenate(kept)), counts)
