"""The read stage's task: shape a unit's documents, and spill the records sorted by their keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import msgspec
import numpy as np

from wdsprep.arrays import seeded_hash
from wdsprep.counts import Tally
from wdsprep.execution import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Task
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.shaper import Shaper
from wdsprep.recipe.schema import TRAIN, VALIDATION, Recipe
from wdsprep.records import KeyedRecords
from wdsprep.sources import Part, read_documents
from wdsprep.stages import dedup
from wdsprep.stages.intake import RecordSpill
from wdsprep.storage.spill import write_sorted
from wdsprep.tokenizing.backend import Backend

ROW_BITS = 36  # A record's place is its unit's number, and then this many bits for its row in the unit.


class ReadResult(Result):
    spills: list[RecordSpill] = []
    tally: Tally = msgspec.field(default_factory=Tally)
    stopped_early: bool = False
    drop_reason: str | None = None  # Of the long document that the unit is a part of.


class ReadTask(Task, frozen=True, kw_only=True):
    """A unit of whole documents. long_documents.py has the other kinds."""

    gives_pieces: ClassVar[bool] = False

    source: str
    number: int  # Counts the units of all sources.
    file_number: int  # Of its first part, in its source.
    parts: list[Part]
    quota: dict[str, int] | None = None  # It may stop when it has this much weight for each split.
    ends_document: bool = True

    def identity(self) -> Any:
        # Without URLs, which differ between runs if they are signed.
        return self.source, self.number, self.file_number, [(part.start, part.end) for part in self.parts], self.quota

    def work(self) -> int:
        return sum(part.size for part in self.parts)

    def records(self, shaper: Shaper, result: ReadResult) -> Iterator[KeyedRecords]:
        for part in self.parts:
            for documents in read_documents(shaper.recipe, self.source, part, trial=bool(self.quota)):
                yield shaper.shape(documents)

    def unshuffled_keys(self, places: np.ndarray) -> np.ndarray:
        return places

    def kept_spills(self, spec: RowSpec, results: Sequence[ReadResult], tally: Tally) -> list[RecordSpill]:
        """In the driver, once a document has ended: what to keep of the results since the previous end."""
        return [spill for result in results for spill in result.spills]


def read(job: Job, task: ReadTask) -> ReadResult:
    result = ReadResult()
    held: dict[str, list[KeyedRecords]] = defaultdict(list)
    held_bytes = 0
    for split, records in records_by_split(job.spec, job.backend, task, result):
        held[split].append(records)
        held_bytes += sum(column.nbytes for name, column in records.to_columns().items() if name != "key")
        if held_bytes >= exchange.SPILL_BYTES:
            _spill(job, task, held, result)
            held_bytes = 0
    _spill(job, task, held, result)
    return result


def records_by_split(
    spec: RowSpec, backend: Backend | None, task: ReadTask, result: ReadResult
) -> Iterator[tuple[str, KeyedRecords]]:
    """The unit's records in batches, each with its split, until the quota is met. Counts go to `result`."""
    recipe, next_place, missing = spec.recipe, task.number << ROW_BITS, dict(task.quota or {})
    for batch in task.records(Shaper(spec, backend, task.source, result.tally), result):
        placed = replace(batch, place=np.arange(next_place, next_place + len(batch), dtype=np.uint64))
        next_place += len(batch)
        for split, records in _divide_into_splits(recipe, recipe.sources[task.source].into, placed).items():
            if len(records):
                keys = task.unshuffled_keys(records.place)
                yield split, replace(records, key=seeded_hash(keys, recipe.seed) if recipe.shuffles(split) else keys)
                missing[split] = missing.get(split, 0) - int(spec.mode.weights(records).sum())
        if task.quota and max(missing.values()) <= 0:
            result.stopped_early = True
            return


def _divide_into_splits(recipe: Recipe, into: str, records: KeyedRecords) -> dict[str, KeyedRecords]:
    if not recipe.holdout or into != TRAIN:
        return {into: records}
    assert records.digest is not None
    held_out = seeded_hash(records.digest[:, 0], recipe.seed) < np.uint64(int(recipe.holdout * 2**64))
    return {TRAIN: records.select(~held_out), VALIDATION: records.select(held_out)}


def _spill(job: Job, task: ReadTask, held: dict[str, list[KeyedRecords]], result: ReadResult) -> None:
    for split in list(held):
        name, records, digests = f"{task.name}-{len(result.spills)}", KeyedRecords.concat(held.pop(split)), None
        if job.recipe.dedup:
            records, digests = dedup.spill_digests(job, f"{name}-digests", split, records, result.tally)
        spill = write_sorted(job.scratch, name, replace(records, digest=None).to_columns())
        result.files |= {written.name: written.size for written in (spill, digests) if written}
        documents, weight = int(records.starts_document.sum()), int(job.spec.mode.weights(records).sum())
        result.spills.append(RecordSpill(spill, digests, task.source, split, documents, weight, task.gives_pieces))
