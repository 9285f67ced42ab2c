"""Where a split's limit falls among its surviving records, in source order."""

from collections.abc import Sequence

import msgspec
import numpy as np

from wdsprep.execution.job import Job
from wdsprep.recipe.schema import Recipe
from wdsprep.stages.read import Run, weights
from wdsprep.storage.spill import Spill, read_table


class Cutoff(msgspec.Struct, frozen=True):
    runs: int  # How many of the split's runs hold records that are kept.
    place: int  # Of the last record kept.
    surplus: int  # Tokens at that record's end that no row needs.


def needed_weight(recipe: Recipe, split: str) -> int:
    """How many records, or tokens where rows are packed, make the split's limit of rows."""
    sequence = recipe.sequence
    return recipe.limit[split] * sequence.length + sequence.targets if sequence.packs else recipe.limit[split]


def find_cutoff(job: Job, missing: int, runs: Sequence[Run], tombstones: Sequence[Spill]) -> Cutoff | None:
    """Where the runs' weight reaches `missing`, or None if it does not."""
    # `fit` cuts a document only where it would split it anyway.
    step = job.recipe.sequence.length if job.recipe.sequence.mode == "fit" else 1
    dead = np.sort(read_table(job.scratch, [spill.whole for spill in tombstones])["key"]) if tombstones else None
    for count, run in enumerate(runs, 1):
        if dead is None and run.weight < missing:
            missing -= run.weight
            continue
        records = read_table(job.scratch, [run.spill.whole])
        order = np.argsort(records["place"])
        if dead is not None:
            keys = records["key"][order]
            order = order[dead.take(np.searchsorted(dead, keys), mode="clip") != keys]
        sizes = weights(job.recipe, records)[order]
        totals = np.cumsum(sizes)
        if (last := np.searchsorted(totals, missing)) < len(totals):
            wanted = missing - int(totals[last] - sizes[last])
            surplus = max(0, int(sizes[last]) - -(-wanted // step) * step)
            return Cutoff(count, int(records["place"][order[last]]), surplus)
        missing -= int(totals[-1:].sum())
    return None
