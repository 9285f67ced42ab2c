"""Exact deduplication. Hashes meet in buckets, and each later copy leaves a tombstone: its key in the final order."""

from collections.abc import Sequence

import numpy as np

from wdsprep.arrays import Table
from wdsprep.execution.exchange import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.recipe.schema import TRAIN
from wdsprep.stages.read import Run, later_copies
from wdsprep.storage.spill import Range, Spill, read_table, write_sorted


class Dedup(Task, frozen=True):
    hashes: list[Range]


class Deduplicated(Result):
    tombstones: dict[str, Spill] = {}  # By split.


def dedup(job: Job, task: Dedup) -> Deduplicated:
    table, result = read_table(job.scratch, task.hashes), Deduplicated()
    in_train = np.array([split == TRAIN for split in job.recipe.splits])[table["split"]]
    copies = table.select(later_copies(np.stack([table["key"], table["low"]], axis=1), table["place"], in_train))
    for number, split in enumerate(job.recipe.splits):
        if len(keys := copies["final"][copies["split"] == number]):
            spill = result.tombstones[split] = write_sorted(job.scratch, f"{task.name}-{number}", Table(key=keys))
            result.files[spill.name] = spill.size
    return result


def find_duplicates(runner: Runner, runs: Sequence[Run]) -> dict[str, list[Spill]]:
    """The tombstones of each split."""
    buckets = exchange(runner, [run.hashes for run in runs if run.hashes])
    results = runner.all(dedup, [Dedup(bucket.records) for bucket in buckets], "dedup")
    splits = runner.job.recipe.splits
    return {split: [result.tombstones[split] for result in results if split in result.tombstones] for split in splits}
