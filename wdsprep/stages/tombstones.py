"""Tombstones: the keys of the records that a stage drops."""

from collections.abc import Iterable, Mapping

import numpy as np

from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Task
from wdsprep.stages.intake import Tombstones
from wdsprep.stages.ordinals import sort_keys_of
from wdsprep.storage.spill import Spill, write_sorted


class TombstoneResult(Result):
    tombstones: dict[str, Spill] = {}  # By split.


def write_tombstones(job: Job, task: Task, ordinals: Mapping[str, np.ndarray]) -> TombstoneResult:
    """For the documents that start at `ordinals`, by split."""
    result = TombstoneResult()
    for number, (split, starts) in enumerate(ordinals.items()):
        if len(starts):
            keys = np.unique(sort_keys_of(job.recipe, split, starts))
            spill = result.tombstones[split] = write_sorted(job.scratch, f"{task.name}-{number}", {"sort_key": keys})
            result.files[spill.name] = spill.size
    return result


def by_split(job: Job, ordinals: np.ndarray, split_numbers: np.ndarray) -> dict[str, np.ndarray]:
    return {split: ordinals[split_numbers == number] for number, split in enumerate(job.recipe.splits)}


def gathered(results: Iterable[TombstoneResult]) -> Tombstones:
    tombstones: Tombstones = {}
    for result in results:
        for split, spill in result.tombstones.items():
            tombstones.setdefault(split, []).append(spill)
    return tombstones
