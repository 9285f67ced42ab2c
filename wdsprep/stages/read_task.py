"""The read stage's task: shape a unit's documents, and spill the records sorted by their keys."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import msgspec
import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import seeded_hash
from wdsprep.counts import Tally
from wdsprep.execution import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.side_file_lists import save_noted
from wdsprep.execution.tasks import Result, Task
from wdsprep.fields.own_text import OWN_PROMPTS, OWN_WORDS
from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import TRAIN, VALIDATION
from wdsprep.records import KeyedRecords, concat_columns
from wdsprep.sources import Part
from wdsprep.stages.compare import dedup
from wdsprep.stages.intake import RecordSpill
from wdsprep.stages.places import ROW_BITS, keys_of
from wdsprep.stages.read_parts import Batches, read_parts
from wdsprep.storage.spill import write_sorted
from wdsprep.tokenizing.backend import Backend


class ReadResult(Result):
    spills: list[RecordSpill] = []
    tally: Tally = msgspec.field(default_factory=Tally)
    placed_documents: int = 0  # Of all splits, and before dedup.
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

    def batches(self, spec: RowSpec, backend: Backend | None, result: ReadResult) -> Generator[Batches, None, None]:
        """Counts go to `result`."""
        return read_parts(spec, backend, self.source, self.parts, result.tally, trial=bool(self.quota))

    def document_starts(self, places: np.ndarray) -> np.ndarray:
        """For each record, the place at which its document starts."""
        return places

    def kept_spills(self, spec: RowSpec, results: Sequence[ReadResult], tally: Tally) -> list[RecordSpill]:
        """In the driver, once a document has ended: what to keep of the results since the previous end."""
        return [spill for result in results for spill in result.spills]


def read(job: Job, task: ReadTask) -> ReadResult:
    result = ReadResult()
    held: dict[str, list[KeyedRecords]] = defaultdict(list)
    held_bytes = 0
    for batches in _placed_batches(job.spec, job.backend, task, result):
        # The task spills after the very batch that fills it, so batches are taken apart only when one of them does.
        fit_together = held_bytes + sum(map(batches.bytes_of, batches.by_split.values())) < exchange.SPILL_BYTES
        for some in [batches] if fit_together else batches.one_by_one():
            for split, records in some.by_split.items():
                held[split].append(records)
                held_bytes += some.bytes_of(records)
                if held_bytes >= exchange.SPILL_BYTES:
                    _spill(job, task, held, result)
                    held_bytes = 0
    _spill(job, task, held, result)
    return result


def records_by_split(
    spec: RowSpec, backend: Backend | None, task: ReadTask, result: ReadResult
) -> Iterator[tuple[str, KeyedRecords]]:
    """The unit's records, some at a time and with their split, until the quota is met. Counts go to `result`."""
    for batches in _placed_batches(spec, backend, task, result):
        yield from batches.by_split.items()


@dataclass
class _PlacedBatches:
    """Whole batches, whose records have their places and keys."""

    by_split: dict[str, KeyedRecords]  # None is empty.
    end_places: np.ndarray  # For each batch, the place after its last.

    def bytes_of(self, records: KeyedRecords) -> int:
        """What one split's records take as separate batches, in which each Ragged has one offset more than rows."""
        columns = [column for name, column in records.to_columns().items() if name != "key"]
        batch_count = np.count_nonzero(np.diff(np.searchsorted(records.place, self.end_places), prepend=0))
        offset_bytes = sum(column.offsets.itemsize for column in columns if isinstance(column, Ragged))
        return sum(column.nbytes for column in columns) + (int(batch_count) - 1) * offset_bytes

    def one_by_one(self) -> Iterator["_PlacedBatches"]:
        edges = {split: [0, *np.searchsorted(each.place, self.end_places)] for split, each in self.by_split.items()}
        for batch in range(len(self.end_places)):
            rows = {split: slice(*edges[split][batch : batch + 2]) for split in edges}
            by_split = {split: records.select(rows[split]) for split, records in self.by_split.items()}
            yield _PlacedBatches(_without_empty(by_split), self.end_places[batch : batch + 1])


def _placed_batches(
    spec: RowSpec, backend: Backend | None, task: ReadTask, result: ReadResult
) -> Iterator[_PlacedBatches]:
    recipe, next_place, missing = spec.recipe, task.number << ROW_BITS, dict(task.quota or {})
    with closing(task.batches(spec, backend, result)) as all_batches:
        for unplaced, ends in all_batches:
            placed = replace(unplaced, place=np.arange(next_place, next_place + len(unplaced), dtype=np.uint64))
            result.placed_documents += int(placed.starts_document.sum())
            by_split = _without_empty(_divide_into_splits(recipe, recipe.sources[task.source].into, placed))
            for split, records in by_split.items():
                by_split[split] = replace(records, key=keys_of(recipe, split, task.document_starts(records.place)))
                missing[split] = missing.get(split, 0) - int(spec.mode.weights(records).sum())
            yield _PlacedBatches(by_split, np.array(ends, np.uint64) + np.uint64(next_place))
            next_place += len(placed)
            if task.quota and max(missing.values()) <= 0:
                result.stopped_early = True
                return


def _without_empty(by_split: dict[str, KeyedRecords]) -> dict[str, KeyedRecords]:
    return {split: records for split, records in by_split.items() if len(records)}


def _divide_into_splits(recipe: Recipe, into: str, records: KeyedRecords) -> dict[str, KeyedRecords]:
    if not recipe.holdout or into != TRAIN:
        return {into: records}
    assert records.digest is not None
    known_by = records.digest[:, 0] if records.holdout_hash is None else records.holdout_hash
    held_out = seeded_hash(known_by, recipe.seed) < np.uint64(int(recipe.holdout * 2**64))
    return {TRAIN: records.select(~held_out), VALIDATION: records.select(held_out)}


def _spill(job: Job, task: ReadTask, held: dict[str, list[KeyedRecords]], result: ReadResult) -> None:
    save_noted(job.scratch)  # So that a task with millions of image files does not hold all their names.
    for split in list(held):
        name, records = f"{task.name}-{len(result.spills)}", KeyedRecords.concat(held.pop(split))
        digests = texts = None
        if job.recipe.dedup:
            records, digests = dedup.spill_digests(job, f"{name}-digests", split, records, result.tally)
        columns = replace(records, digest=records.digest if job.recipe.dedup else None, holdout_hash=None).to_columns()
        forms = [
            {"key": records.place, "text": columns.pop(each)} for each in (OWN_WORDS, OWN_PROMPTS) if each in columns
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
            first_place=int(records.place[0]),
            digests=digests,
            texts=texts,
        )
        result.spills.append(described)
