"""The read stage's task: shape a unit's documents, and spill the records sorted by their keys."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar

import msgspec
import numpy as np

from wdsprep.arrays import seeded_hash
from wdsprep.counts import Tally
from wdsprep.execution import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.side_file_lists import save_noted
from wdsprep.execution.tasks import Result, Task
from wdsprep.fields.own_text import OWN_PROMPTS, OWN_WORDS
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.shaper import Shaper
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import TRAIN, VALIDATION
from wdsprep.records import KeyedRecords, concat_columns
from wdsprep.sources import Part, read_documents
from wdsprep.sources.documents import FatalRowError
from wdsprep.stages.compare import dedup
from wdsprep.stages.intake import RecordSpill
from wdsprep.stages.ordinals import ROW_BITS, sort_keys_of
from wdsprep.storage.folder import Folder
from wdsprep.storage.spill import write_sorted
from wdsprep.tokenizing.backend import Backend


class ReadResult(Result):
    spills: list[RecordSpill] = []
    tally: Tally = msgspec.field(default_factory=Tally)
    placed_documents: int = 0  # Of all splits, and before dedup.
    stopped_early: bool = False
    error: str | None = None  # Of a bad row that ended it. That fails the write unless the rows before meet the quota.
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
        spans = [(part.start, part.end, part.stored_as) for part in self.parts]
        return self.source, self.number, self.file_number, spans, self.quota

    def work(self) -> int:
        return sum(part.size for part in self.parts)

    def records(
        self, shaper: Shaper, scratch: Folder | None, result: ReadResult
    ) -> Generator[KeyedRecords, None, None]:
        """A batch at a time, and not yet with their ordinals."""
        batches = read_documents(shaper.recipe, self.source, *self.parts, scratch=scratch, trial=bool(self.quota))
        yield from map(shaper.shape, batches)

    def document_starts(self, ordinals: np.ndarray) -> np.ndarray:
        """For each record, the ordinal at which its document starts."""
        return ordinals

    def kept_spills(self, spec: RowSpec, results: Sequence[ReadResult], tally: Tally) -> list[RecordSpill]:
        """In the driver, once a document has ended: what to keep of the results since the previous end."""
        return [spill for result in results for spill in result.spills]


def read(job: Job, task: ReadTask) -> ReadResult:
    result = ReadResult()
    held: dict[str, list[KeyedRecords]] = defaultdict(list)
    held_bytes = 0
    try:
        for split, records in records_by_split(job.spec, job.backend, task, result, job.scratch):
            held[split].append(records)
            held_bytes += sum(column.nbytes for name, column in records.to_columns().items() if name != "sort_key")
            if held_bytes >= exchange.SPILL_BYTES:
                _spill(job, task, held, result)
                held_bytes = 0
    except FatalRowError as error:
        if not task.quota:
            raise
        result.error = str(error)
    _spill(job, task, held, result)
    return result


def records_by_split(
    spec: RowSpec, backend: Backend | None, task: ReadTask, result: ReadResult, scratch: Folder | None = None
) -> Iterator[tuple[str, KeyedRecords]]:
    """The unit's records, some at a time and with their split, until the quota is met. Counts go to `result`."""
    recipe, next_ordinal, missing = spec.recipe, task.number << ROW_BITS, dict(task.quota or {})
    shaper = Shaper(spec, backend, task.source, result.tally)
    with closing(task.records(shaper, scratch, result)) as batches:
        for unplaced in batches:
            numbered = replace(unplaced, ordinal=np.arange(next_ordinal, next_ordinal + len(unplaced), dtype=np.uint64))
            next_ordinal += len(numbered)
            result.placed_documents += int(numbered.starts_document.sum())
            for split, records in _divide_into_splits(recipe, shaper.source.into, numbered).items():
                if len(records):
                    missing[split] = missing.get(split, 0) - int(spec.mode.weights(records).sum())
                    yield (
                        split,
                        replace(records, sort_key=sort_keys_of(recipe, split, task.document_starts(records.ordinal))),
                    )
            if task.quota and max(missing.values()) <= 0:
                result.stopped_early = True
                return


def _divide_into_splits(recipe: Recipe, into: str, records: KeyedRecords) -> dict[str, KeyedRecords]:
    if not recipe.holdout or into != TRAIN:
        return {into: records}
    assert records.digest is not None
    known_by = records.digest[:, 0] if records.holdout_hash is None else records.holdout_hash
    held_out = seeded_hash(known_by, recipe.seed) < np.uint64(int(recipe.holdout * 2**64))
    return {TRAIN: records.select(~held_out), VALIDATION: records.select(held_out)}


def _spill(job: Job, task: ReadTask, held: dict[str, list[KeyedRecords]], result: ReadResult) -> None:
    save_noted(job.scratch)  # So that a task with millions of side files does not hold all their names.
    for split in list(held):
        name, records = f"{task.name}-{len(result.spills)}", KeyedRecords.concat(held.pop(split))
        digests = texts = None
        if job.recipe.dedup:
            records, digests = dedup.spill_digests(job, f"{name}-digests", split, records, result.tally)
        columns = replace(records, digest=records.digest if job.recipe.dedup else None, holdout_hash=None).to_columns()
        forms = [
            {"sort_key": records.ordinal, "text": columns.pop(each)}
            for each in (OWN_WORDS, OWN_PROMPTS)
            if each in columns
        ]
        if forms and split in (TRAIN, *job.recipe.decontaminate):
            texts = write_sorted(job.scratch, f"{name}-texts", concat_columns(forms))
        spill = write_sorted(job.scratch, name, columns)
        result.files |= {written.name: written.size for written in (spill, digests, texts) if written}
        described = RecordSpill(
            records=spill,
            source=task.source,
            split=split,
            documents=int(records.starts_document.sum()),
            weight=int(job.spec.mode.weights(records).sum()),
            holds_pieces=task.gives_pieces,
            first_ordinal=int(records.ordinal[0]),
            digests=digests,
            texts=texts,
        )
        result.spills.append(described)
