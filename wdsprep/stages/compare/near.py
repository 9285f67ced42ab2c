"""`dedup.near`: drop a document that is much like one that comes before it, in the order in which exact copies win.

Documents that agree in a whole band of their signatures meet, and each is compared with the first of them, the band's
*leader*. That happens first among neighbours in the input, and only their leaders go through the exchange. So a million
copies of one page add a few rows to a bucket, and no document is compared more than twice a band.

At `near: 0.8` a signature has 16 bands of 8 bytes, and two documents of similarity 0.9 share one with a probability of
99.99%. Lower thresholds take up to 32 narrower bands. A document that shares a band is dropped only if its whole
signature is close enough to the leader's, an estimate whose standard error is about 0.04.
"""

from typing import NamedTuple

import numpy as np

from wdsprep.counts import EXAMPLES_A_REASON, own_reason
from wdsprep.execution import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Runner, Task
from wdsprep.matching.minhash import SLOTS, band_count, band_keys, halved, similarities
from wdsprep.recipe.values import TRAIN
from wdsprep.records import KeyedRecords, take_rows
from wdsprep.stages.compare.matches import Document, Match, MatchResult, add_examples_of_copies, first_matches
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.stages.tombstones import by_split, gathered, write_tombstones
from wdsprep.storage.spill import Range, Spill, read_columns, read_outlines, write_sorted

REASON = own_reason(
    "near_duplicate",
    "Each is much like an earlier or held-out document. "
    "`wdsprep report` shows some. To keep them, raise dedup.near or remove it.",
)
_BYTES_A_BAND = 18 + SLOTS // 2


class _Documents(NamedTuple):
    """Columns. With a band's hash for their key, they are those of a spill of bands."""

    ordinal: np.ndarray
    home: np.ndarray  # The number of its split. The datasets of `dedup.against` follow the splits.
    halved: np.ndarray  # Its signature.


class BandsTask(Task, frozen=True):
    records: Range
    split: str


class EarlierBandsTask(Task, frozen=True):
    dataset: int  # Its index in `dedup.against`.
    checksum: str


class BandsResult(MatchResult):
    bands: list[Spill] = []


class NearTask(Task, frozen=True):
    bands: list[Range]


def find_near_copies(runner: Runner, intake: Intake) -> Tombstones:
    if not runner.job.recipe.near:
        return {}
    datasets, spills = enumerate(runner.job.spec.earlier), intake.every_spill
    files = [EarlierBandsTask(number, checksum) for number, dataset in datasets for checksum in dataset.signatures]
    banded = runner.all(spill_earlier_bands, files, "earlier bands")
    tasks = [BandsTask(spill.records.whole, spill.split) for spill in spills if spill.documents]
    banded += runner.all(spill_bands, tasks, "bands")
    buckets = exchange.exchange(runner, [spill for result in banded for spill in result.bands])
    results = [*banded, *runner.all(compare_leaders, [NearTask(bucket.ranges) for bucket in buckets], "near")]
    add_examples_of_copies(runner, intake, REASON, results)
    return gathered(results)


def spill_bands(job: Job, task: BandsTask) -> BandsResult:
    records = KeyedRecords.from_columns(read_outlines(job.scratch, [task.records]))
    assert records.signature is not None
    rows = np.flatnonzero(records.starts_document)
    rows = rows[np.argsort(records.ordinal[rows])]
    return _spill_leaders(
        job, task, records.signature[rows], records.ordinal[rows], job.recipe.splits.index(task.split)
    )


def spill_earlier_bands(job: Job, task: EarlierBandsTask) -> BandsResult:
    signatures = job.spec.earlier[task.dataset].read(task.checksum, SLOTS)
    ordinals = np.arange(len(signatures), dtype=np.uint64)
    return _spill_leaders(job, task, signatures, ordinals, len(job.recipe.splits) + task.dataset)


def _spill_leaders(job: Job, task: Task, signatures: np.ndarray, ordinals: np.ndarray, home: int) -> BandsResult:
    """Compare neighbours, as many at a time as fill a spill, and spill the leaders of their bands."""
    documents, bands = _Documents(ordinals, np.full(len(ordinals), home, np.uint16), halved(signatures)), _bands(job)
    step, comparisons = max(1, exchange.SPILL_BYTES // (bands * _BYTES_A_BAND)), _Comparisons(job, documents)
    spills: list[Spill] = []
    for start in range(0, len(ordinals), step):
        keys = band_keys(signatures[start : start + step], bands).reshape(-1)
        rows = start + np.arange(len(keys)) // bands
        followers, leaders = _followers_and_leaders(keys, rows)
        comparisons.compare(rows[followers], rows[leaders])
        leading = np.delete(np.arange(len(keys)), followers)
        leading = leading[np.argsort(keys[leading])]  # Sorted here, the wide columns are copied only once.
        columns = take_rows(documents._asdict(), rows[leading]) | {"sort_key": keys[leading]}
        spills.append(write_sorted(job.scratch, f"{task.name}-bands-{len(spills)}", columns))
    found = comparisons.result(task)
    files = found.files | {spill.name: spill.size for spill in spills}
    return BandsResult(found.tombstones, found.matches, spills, files=files)


def compare_leaders(job: Job, task: NearTask) -> MatchResult:
    columns = read_columns(job.scratch, task.bands)
    keys, documents = columns.pop("sort_key"), _Documents(**columns)
    # Earlier datasets win, and then held-out splits.
    precedence = np.array([2 if split == TRAIN else 1 for split in job.recipe.splits] + [0] * len(job.spec.earlier))
    comparisons = _Comparisons(job, documents)
    comparisons.compare(*_followers_and_leaders(keys, documents.home, documents.ordinal, precedence[documents.home]))
    return comparisons.result(task)


def _bands(job: Job) -> int:
    assert job.recipe.near is not None
    return band_count(job.recipe.near)


def _followers_and_leaders(keys: np.ndarray, *ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are not the first of their key by `ranks`, the most significant last; and for each, that first."""
    order = np.argsort(keys)
    equals_next = np.append(np.diff(keys[order]) == 0, False)
    shared = order[equals_next | np.roll(equals_next, 1)]  # Few are, and only they need the slower sort.
    shared = shared[np.lexsort((*(rank[shared] for rank in ranks), keys[shared]))]
    leaders = shared[np.searchsorted(keys[shared], keys[shared])]
    return shared[shared != leaders], leaders[shared != leaders]


class _Comparisons:
    """What one task finds among its documents."""

    def __init__(self, job: Job, documents: _Documents) -> None:
        self._job, self._documents, self._splits = job, documents, job.recipe.splits
        self._is_dropped = np.zeros(len(documents.ordinal), bool)
        self._matches: list[Match] = []

    def compare(self, followers: np.ndarray, leaders: np.ndarray) -> None:
        is_own = self._documents.home[followers] < len(self._splits)
        followers, leaders = followers[is_own], leaders[is_own]
        scores = similarities(self._documents.halved[followers], self._documents.halved[leaders])
        alike = np.flatnonzero(scores >= self._job.recipe.near)
        self._is_dropped[followers[alike]] = True
        once_each = alike[np.unique(self._documents.ordinal[followers[alike]], return_index=True)[1]]
        for pair in once_each[np.argsort(scores[once_each] == 1, kind="stable")[:EXAMPLES_A_REASON]]:
            dropped, matched = self._described(followers[pair]), self._described(leaders[pair])
            assert isinstance(dropped, Document)
            if scores[pair] < 1 or isinstance(matched, Document):  # Otherwise it is likely an exact copy.
                self._matches.append(Match(dropped, matched, round(float(scores[pair]), 3)))

    def _described(self, row: int) -> Document | int:
        ordinal, home = int(self._documents.ordinal[row]), int(self._documents.home[row])
        return Document(ordinal, self._splits[home]) if home < len(self._splits) else home - len(self._splits)

    def result(self, task: Task) -> MatchResult:
        ordinals, homes = self._documents.ordinal[self._is_dropped], self._documents.home[self._is_dropped]
        written = write_tombstones(self._job, task, by_split(self._job, ordinals, homes))
        return MatchResult(written.tombstones, first_matches(self._matches), files=written.files)
