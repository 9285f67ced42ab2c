"""Exact deduplication. Digests meet in buckets, and each later copy leaves a tombstone: its key in the final order."""

from typing import NamedTuple

import numpy as np

from wdsprep.counts import Tally, own_reason
from wdsprep.execution.exchange import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Runner, Task
from wdsprep.recipe.values import TRAIN
from wdsprep.records import KeyedRecords
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.stages.tombstones import TombstoneResult, by_split, gathered, write_tombstones
from wdsprep.storage.spill import Range, Spill, read_columns, write_sorted

REASON = own_reason(
    "duplicate",
    "They occur earlier, or in a held-out split. If they differ in a kept value, make that part of the source's text; "
    "or remove dedup.",
)


class DigestColumns(NamedTuple):
    """Of a spill of digests."""

    sort_key: np.ndarray  # The digest's first half, so that copies meet in one bucket.
    low: np.ndarray  # Its second half.
    split: np.ndarray
    ordinal: np.ndarray


def spill_digests(
    job: Job, name: str, split: str, records: KeyedRecords, tally: Tally
) -> tuple[KeyedRecords, Spill | None]:
    """In a read task. Copies among its records go at once, so that a billion of one text cannot swell a bucket."""
    assert records.digest is not None
    copies = _later_copies(*records.digest.T, records.ordinal) & records.starts_document
    tally.count_drops(REASON, copies.sum())
    firsts = np.flatnonzero(records.starts_document & ~copies)
    if not len(firsts):
        return records, None
    (high, low), splits = records.digest[firsts].T, np.full(len(firsts), job.recipe.splits.index(split), np.uint16)
    digests = DigestColumns(high, low, splits, records.ordinal[firsts])
    return records.select(~copies), write_sorted(job.scratch, name, digests._asdict())


def find_duplicates(runner: Runner, intake: Intake) -> Tombstones:
    buckets = exchange(runner, intake.digests, needed_again=bool(runner.job.recipe.against))
    tasks = [DedupTask(bucket.ranges) for bucket in buckets]
    return gathered(runner.all(dedup, tasks, "dedup"))


class DedupTask(Task, frozen=True):
    digests: list[Range]


def dedup(job: Job, task: DedupTask) -> TombstoneResult:
    digests = DigestColumns(**read_columns(job.scratch, task.digests))
    in_train = np.array([split == TRAIN for split in job.recipe.splits])[digests.split]
    copies = _later_copies(digests.sort_key, digests.low, digests.ordinal, in_train)  # A held-out copy wins.
    return write_tombstones(job, task, by_split(job, digests.ordinal[copies], digests.split[copies]))


def _later_copies(high: np.ndarray, low: np.ndarray, *ranks: np.ndarray) -> np.ndarray:
    """Whether another row has the same digest and comes first by `ranks`, the most significant last."""
    order = np.lexsort((*ranks, low, high))
    this, previous = order[1:], order[:-1]
    is_later = np.zeros(len(order), bool)
    is_later[this] = (high[this] == high[previous]) & (low[this] == low[previous])
    return is_later
