"""A source's `repeat`: below 1 it drops all but a share of its training documents, and above 1 it adds *repeats*.

Each further *pass* over a source is a copy of its spills with ordinals of their own, right after the source's. So the
shuffle spreads the repeats, and a limit counts them in source order. A dropped document's tombstone is copied too.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from wdsprep.arrays import seeded_hash
from wdsprep.counts import own_reason
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.values import TRAIN
from wdsprep.records import KeyedRecords
from wdsprep.stages.intake import Intake, RecordSpill, Tombstones
from wdsprep.stages.ordinals import ordinals_of, repeated_ordinals, rows_of, sort_keys_of, units_of
from wdsprep.stages.tombstones import TombstoneResult, gathered, write_tombstones
from wdsprep.storage.spill import Range, read_columns, read_outlines, write_sorted

REASON = own_reason("repeat", advice=None)
_FEW_DOCUMENTS = 100
_MOST_ERROR = 1.5  # The factor by which the share of so few may miss.
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio.


def _in_share(spill: RecordSpill, starts: np.ndarray, share: float, seed: int) -> np.ndarray:
    """For the documents of `spill` that start at these ordinals, by their numbers in the source, which no unit changes.

    Steps of the golden ratio round a circle fall evenly, so even a small source gives close to its share.
    """
    if share >= 1:
        return np.ones(len(starts), bool)
    numbers = rows_of(starts) + np.uint64(spill.documents_before)
    return seeded_hash(np.zeros(1, np.uint64), seed) + numbers * _GOLDEN_STEP < np.uint64(int(share * 2**64))


class ShareTask(Task, frozen=True):
    spill: RecordSpill
    share: float


def find_unshared(runner: Runner, intake: Intake) -> Tombstones:
    """The documents outside the share of a source whose `repeat` is below 1."""
    sources, spills = runner.job.recipe.sources, intake.spills.get(TRAIN, [])
    tasks = [
        ShareTask(spill, sources[spill.source].repeat)
        for spill in spills
        if sources[spill.source].repeat < 1 and spill.documents
    ]
    return gathered(runner.all(drop_unshared, tasks, "share"))


def drop_unshared(job: Job, task: ShareTask) -> TombstoneResult:
    columns = read_outlines(job.scratch, [task.spill.records.whole])
    ordinals = columns["ordinal"][columns["starts_document"]]
    return write_tombstones(job, task, {TRAIN: ordinals[~_in_share(task.spill, ordinals, task.share, job.recipe.seed)]})


class _Pass(msgspec.Struct, frozen=True):
    """A further pass over the source whose units are from `first_unit` up to `end_unit`."""

    first_unit: int
    end_unit: int
    number: int  # From 1.
    share: float  # Below 1 for a last pass that takes only some documents.

    def moved(self, ordinals: np.ndarray) -> np.ndarray:
        return repeated_ordinals(ordinals, self.number * (self.end_unit - self.first_unit))


class RepeatTask(Task, frozen=True):
    spill: RecordSpill
    further: _Pass


class RepeatResult(Result):
    spill: RecordSpill | None = None  # None if the share has none of its documents.


class RepeatTombstonesTask(Task, frozen=True):
    tombstones: Range
    passes: list[_Pass]  # Of different sources.


def add_repeats(runner: Runner, intake: Intake, drops: Mapping[str, Tombstones]) -> None:
    """Extend `intake` and `drops`. A source that a limit left partly unread has no room for repeats."""
    sources = runner.job.recipe.sources
    passes = {
        name: [
            _Pass(units.start, units.stop, number, min(1, sources[name].repeat - number))
            for number in range(1, sources[name].passes)
        ]
        for name, units in intake.whole_sources.items()
    }
    for name in intake.whole_sources:
        _require_close_share(runner, intake, name)
    if any(passes.values()):
        _repeat_records(runner, intake, passes)
        _repeat_tombstones(runner, drops, passes)


class WeighTask(ShareTask, frozen=True):
    pass


class WeighResult(Result):
    weight_in_share: int


def weigh_share(job: Job, task: WeighTask) -> WeighResult:
    records = KeyedRecords.from_columns(read_outlines(job.scratch, [task.spill.records.whole]))
    is_in_share = _in_share(task.spill, ordinals_of(job.recipe, TRAIN, records.sort_key), task.share, job.recipe.seed)
    return WeighResult(int(job.spec.mode.weights(records)[is_in_share].sum()))


def _require_close_share(runner: Runner, intake: Intake, name: str) -> None:
    """A share is of whole documents, so with few of them its tokens can be far from what was asked for."""
    repeat = runner.job.recipe.sources[name].repeat
    spills, share = [spill for spill in intake.spills.get(TRAIN, []) if spill.source == name], repeat % 1
    documents = sum(spill.documents for spill in spills)
    if not share or not 0 < documents < _FEW_DOCUMENTS:
        return
    weighed = runner.each(weigh_share, [WeighTask(spill, share) for spill in spills])
    actual = sum(result.weight_in_share for _, result in weighed) / sum(spill.weight for spill in spills)
    if not share / _MOST_ERROR <= actual <= share * _MOST_ERROR:
        problem = (
            f"sources.{name}: repeat: {repeat:g} comes out as {repeat // 1 + actual:.2g}, since a share is of whole "
            f"documents, and it has only {documents}. A token file is one. Give more and smaller ones, or use a Mix."
        )
        stop_unless_allowed(runner.job.recipe.allow, ("repeat", problem))


def _repeat_records(runner: Runner, intake: Intake, passes: Mapping[str, list[_Pass]]) -> None:
    originals: dict[str, list[RecordSpill]] = {}
    for spill in intake.spills[TRAIN]:
        originals.setdefault(spill.source, []).append(spill)
    tasks = [
        RepeatTask(spill, further)
        for name, spills in originals.items()
        for further in passes.get(name, [])
        for spill in spills
    ]
    repeats = [result.spill for result in runner.all(repeat_spill, tasks, "repeat") if result.spill]
    for spill in repeats:
        originals[spill.source].append(spill)
    intake.spills[TRAIN] = [spill for spills in originals.values() for spill in spills]
    if TRAIN in intake.gaps:
        intake.gaps[TRAIN] += len(repeats)


def _repeat_tombstones(runner: Runner, drops: Mapping[str, Tombstones], passes: Mapping[str, list[_Pass]]) -> None:
    by_number = [list(filter(None, of_each_source)) for of_each_source in itertools.zip_longest(*passes.values())]
    for by_split in drops.values():
        spills = by_split.get(TRAIN, [])
        tasks = [RepeatTombstonesTask(spill.whole, together) for spill in spills for together in by_number]
        spills += gathered(runner.all(repeat_tombstones, tasks, "repeat")).get(TRAIN, [])


def repeat_spill(job: Job, task: RepeatTask) -> RepeatResult:
    records = KeyedRecords.from_columns(read_columns(job.scratch, [task.spill.records.whole]))
    starts = ordinals_of(job.recipe, TRAIN, records.sort_key)
    keys = sort_keys_of(job.recipe, TRAIN, task.further.moved(starts))
    repeats = replace(records, ordinal=task.further.moved(records.ordinal), sort_key=keys)
    repeats = repeats.select(_in_share(task.spill, starts, task.further.share, job.recipe.seed))
    if not len(repeats):
        return RepeatResult()
    spill = write_sorted(job.scratch, task.name, repeats.to_columns())
    described = RecordSpill(
        records=spill,
        source=task.spill.source,
        split=TRAIN,
        documents=0,
        weight=int(job.spec.mode.weights(repeats).sum()),
        holds_pieces=task.spill.holds_pieces,
        first_ordinal=int(repeats.ordinal.min()),
    )
    return RepeatResult(described, files={spill.name: spill.size})


def repeat_tombstones(job: Job, task: RepeatTombstonesTask) -> TombstoneResult:
    ordinals = ordinals_of(job.recipe, TRAIN, read_columns(job.scratch, [task.tombstones])["sort_key"])
    units = units_of(ordinals)
    moved = [each.moved(ordinals[(each.first_unit <= units) & (units < each.end_unit)]) for each in task.passes]
    return write_tombstones(job, task, {TRAIN: np.concatenate(moved)})
