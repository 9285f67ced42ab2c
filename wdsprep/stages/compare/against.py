"""`dedup.against`: the digests of earlier datasets meet this write's in buckets. near.py finds their near copies."""

import numpy as np

from wdsprep.counts import EXAMPLES_A_REASON, own_reason
from wdsprep.execution.exchange import Bucket, exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.records import Columns
from wdsprep.stages.compare.dedup import DigestColumns
from wdsprep.stages.compare.matches import Document, Match, MatchResult, add_examples_of_copies
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.stages.tombstones import by_split, gathered, write_tombstones
from wdsprep.storage.spill import Spill, read_columns, write_sorted

REASON = own_reason("against", "A dataset in dedup.against holds them already. To keep them, remove it there.")
_DIGEST_BYTES = 16
_ANY_LABEL = 0  # In place of the second half of a digest.


class EarlierDigestsTask(Task, frozen=True):
    dataset: int  # Its index in `dedup.against`.
    checksum: str


class EarlierDigestsResult(Result):
    spill: Spill


class AgainstTask(Task, frozen=True):
    bucket: Bucket


def find_copies_of_earlier(runner: Runner, intake: Intake) -> Tombstones:
    datasets = enumerate(runner.job.spec.earlier)
    files = [EarlierDigestsTask(number, checksum) for number, dataset in datasets for checksum in dataset.digests]
    if not files:
        return {}
    earlier = [result.spill for result in runner.all(spill_earlier_digests, files, "earlier hashes")]
    buckets = exchange(runner, intake.digests, companions={REASON: earlier})
    results = runner.all(drop_copies, [AgainstTask(bucket) for bucket in buckets if bucket.companions], "against")
    add_examples_of_copies(runner, intake, REASON, results)
    return gathered(results)


def spill_earlier_digests(job: Job, task: EarlierDigestsTask) -> EarlierDigestsResult:
    dataset = job.spec.earlier[task.dataset]
    high, low = dataset.read(task.checksum, _DIGEST_BYTES).view("<u8").T
    low = low if dataset.has_same_labels else np.full_like(low, _ANY_LABEL)
    columns = {"sort_key": high, "low": low, "dataset": np.full(len(high), task.dataset, np.uint16)}
    spill = write_sorted(job.scratch, task.name, columns)
    return EarlierDigestsResult(spill, files={spill.name: spill.size})


def drop_copies(job: Job, task: AgainstTask) -> MatchResult:
    own = DigestColumns(**read_columns(job.scratch, task.bucket.ranges))
    earlier = read_columns(job.scratch, task.bucket.companions[REASON])
    equal = _rows_with(earlier, own.sort_key, own.low)
    if not all(dataset.has_same_labels for dataset in job.spec.earlier):
        equal = np.where(equal >= 0, equal, _rows_with(earlier, own.sort_key, np.full_like(own.low, _ANY_LABEL)))
    copies = np.flatnonzero(equal >= 0)
    written = write_tombstones(job, task, by_split(job, own.ordinal[copies], own.split[copies]))
    matches = [
        Match(Document(int(own.ordinal[row]), job.recipe.splits[own.split[row]]), int(earlier["dataset"][equal[row]]))
        for row in copies[np.argsort(own.ordinal[copies])[:EXAMPLES_A_REASON]]
    ]
    return MatchResult(written.tombstones, matches, files=written.files)


def _rows_with(earlier: Columns, high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """For each of these digests, the first earlier row that has it, or -1."""
    known = _as_strings(earlier["sort_key"], earlier["low"])
    order, wanted = np.lexsort((earlier["low"], earlier["sort_key"])), _as_strings(high, low)
    nearest = order.take(np.searchsorted(known[order], wanted), mode="clip")
    return np.where(known[nearest] == wanted, nearest, -1)


def _as_strings(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """They sort as the pairs do."""
    return np.stack([high, low], axis=1).astype(">u8").view(f"S{_DIGEST_BYTES}").reshape(-1)
