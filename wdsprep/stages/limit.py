"""The limit stage: where a split's limit falls among its surviving records, in source order."""

from collections.abc import Mapping

import msgspec
import numpy as np

from wdsprep.counts import own_reason
from wdsprep.execution.job import Job
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import TRAIN
from wdsprep.records import KeyedRecords
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.storage.spill import read_columns, read_outlines

REASON = own_reason("limit", advice=None)
_MORE_TO_READ = 3


class Cutoff(msgspec.Struct, frozen=True):
    spill_count: int  # How many of the split's spills hold records that are kept.
    last_ordinal: int  # Of the last record kept.
    surplus_tokens: int  # At that record's end, which no row needs.


def limit_weights(job: Job) -> dict[str, int]:
    """For each split with a limit, the weight of records that makes so many rows."""
    return {split: job.spec.mode.weight_of_rows(rows) for split, rows in job.recipe.limit.items()}


def find_cutoffs(
    job: Job, intake: Intake, drops: Mapping[str, Tombstones], weights: Mapping[str, int]
) -> dict[str, Cutoff | None]:
    return {split: find_cutoff(job, intake, drops, split, weight) for split, weight in weights.items()}


def raised_quotas(quotas: Mapping[str, int], intake: Intake, cutoffs: Mapping[str, Cutoff | None]) -> dict[str, int]:
    """New quotas for the splits in which so much was dropped that the limit lies beyond what was read."""
    raised = {}
    for split, spills_before_gap in intake.gaps.items():
        cutoff = cutoffs[split]
        if cutoff is None or cutoff.spill_count > spills_before_gap:
            raised[split] = _MORE_TO_READ * quotas[split]
    return raised


def find_cutoff(job: Job, intake: Intake, drops: Mapping[str, Tombstones], split: str, weight: int) -> Cutoff | None:
    """Where the surviving records add up to `weight`, or None if they never do."""
    tombstones = [spill.whole for by_split in drops.values() for spill in by_split.get(split, [])]
    dropped_keys = np.sort(read_columns(job.scratch, tombstones)["sort_key"]) if tombstones else None
    missing = weight
    for spill_count, spill in enumerate(intake.spills[split], 1):
        if dropped_keys is None and spill.weight < missing:  # All of it is kept, so it need not be read.
            missing -= spill.weight
            continue
        records = KeyedRecords.from_columns(read_outlines(job.scratch, [spill.records.whole]))
        survivors = _survivors_in_source_order(records, dropped_keys)
        weights = job.spec.mode.weights(records)[survivors]
        if weights.sum() < missing:
            missing -= int(weights.sum())
            continue
        last = int(np.searchsorted(np.cumsum(weights), missing))
        surplus = job.spec.mode.surplus_tokens(int(weights[last]), wanted=missing - int(weights[:last].sum()))
        return Cutoff(spill_count, int(records.ordinal[survivors[last]]), surplus)
    return None


def _survivors_in_source_order(records: KeyedRecords, dropped_keys: np.ndarray | None) -> np.ndarray:
    order = np.argsort(records.ordinal)
    if dropped_keys is None:
        return order
    keys = records.sort_key[order]
    nearest_dropped = dropped_keys.take(np.searchsorted(dropped_keys, keys), mode="clip")
    return order[nearest_dropped != keys]


def require_no_weights(recipe: Recipe) -> None:
    """For a limit that cuts `train`. It keeps the first rows in source order, whatever their shares should be."""
    training = {name: source for name, source in recipe.sources.items() if source.into == TRAIN}
    if len(training) > 1 and (weighted := [name for name, source in training.items() if source.repeat != 1]):
        problem = (
            f"limit keeps the first {recipe.limit[TRAIN]:,} rows of train in the order of the sources, which undoes "
            f"the weight of sources.{weighted[0]}.repeat. Remove the limit, and lower every source's repeat instead."
        )
        stop_unless_allowed(recipe.allow, ("repeat", problem))
