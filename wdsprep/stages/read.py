"""The first stage's task: read a unit, shape its documents, and spill them sorted by their key in the final order.

Beside the columns of `shaping.records`, a spilled record has `place` (in source order), `key` (in the final order),
`source`, and `first`, which is false for the later pieces of a long document.
"""

from collections.abc import Iterator

import msgspec
import numpy as np

from train_io.format.manifest import SourceCounts
from wdsprep.arrays import Ragged, Table, scramble
from wdsprep.execution import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result
from wdsprep.recipe.schema import TRAIN, VALIDATION, Recipe
from wdsprep.shaping.counts import MAX_LISTED_BAD_ROWS, add_to
from wdsprep.shaping.records import Shaper, hash_columns
from wdsprep.shaping.shape import Shape
from wdsprep.sources import read_documents
from wdsprep.stages.long_documents import pieces_of_ids
from wdsprep.stages.units import ROW_BITS, Read
from wdsprep.storage.spill import Spill, write_sorted


class Run(msgspec.Struct, frozen=True):
    """Consecutive records of one source and split."""

    spill: Spill
    hashes: Spill | None
    source: str
    split: str
    documents: int
    weight: int  # What it counts towards a limit.
    long: bool


class UnitRead(Result):
    runs: list[Run] = []
    counts: SourceCounts = msgspec.field(default_factory=SourceCounts)
    embed_truncations: dict[str, int] = {}
    left_out: dict[str, int] = {}
    stopped_early: bool = False
    drop_reason: str | None = None  # Of the long document that the unit is a part of.


def weights(recipe: Recipe, records: Table) -> np.ndarray:
    """What each record counts towards a limit: its tokens where rows are packed, and otherwise one."""
    return records["ids"].lengths if recipe.sequence.packs else np.ones(records.count, np.int64)


def later_copies(hashes: np.ndarray, *ranks: np.ndarray) -> np.ndarray:
    """Whether another row has the same hash and comes first by `ranks`, the most significant last."""
    order = np.lexsort((*ranks, hashes[:, 1], hashes[:, 0]))
    later = np.zeros(len(hashes), bool)
    later[order[1:]] = (hashes[order[1:]] == hashes[order[:-1]]).all(axis=1)
    return later


def read(job: Job, task: Read) -> UnitRead:
    result = UnitRead()
    waiting: dict[str, list[Table]] = {}
    waiting_bytes = 0
    for split, records in unit_records(job.shape, job.fast, task, result):
        waiting.setdefault(split, []).append(records)
        if (waiting_bytes := waiting_bytes + records.nbytes) >= exchange.SPILL_BYTES:
            _spill(job, task, waiting, result)
            waiting_bytes = 0
    _spill(job, task, waiting, result)
    del result.counts.bad_rows[MAX_LISTED_BAD_ROWS:]
    return result


def unit_records(shape: Shape, fast: bool, task: Read, result: UnitRead) -> Iterator[tuple[str, Table]]:
    """The unit's records in batches, each with its split, until the quota is met. Counts go to `result`."""
    recipe, source = shape.recipe, shape.recipe.sources[task.source]
    place, missing = task.first_place, dict(task.quota or {})
    for records in _long_records(shape, fast, task, result) if task.long else _records(shape, fast, task, result):
        records["place"] = np.arange(place, place + records.count, dtype=np.uint64)
        records["source"] = np.full(records.count, list(recipe.sources).index(task.source), np.uint16)
        records.setdefault("first", np.ones(records.count, bool))
        place += records.count
        by_split = {source.into: records}
        if recipe.holdout and source.into == TRAIN:
            held_out = scramble(records["hash"][:, 0], recipe.seed) < np.uint64(int(recipe.holdout * 2**64))
            by_split = {TRAIN: records.select(~held_out), VALIDATION: records.select(held_out)}
        for split, chosen in by_split.items():
            if chosen.count:
                missing[split] = missing.get(split, 0) - int(weights(recipe, chosen).sum())
                yield split, chosen
        if task.quota and max(missing.values()) <= 0:
            result.stopped_early = True
            return


def _records(shape: Shape, fast: bool, task: Read, result: UnitRead) -> Iterator[Table]:
    shaper = Shaper(shape, shape.recipe.sources[task.source], fast, result.counts)
    result.embed_truncations, result.left_out = shaper.embed_truncations, shaper.left_out
    for part in task.parts:
        for documents in read_documents(shape.recipe, task.source, part, trial=bool(task.quota)):
            yield shaper.records(documents)


def _long_records(shape: Shape, fast: bool, task: Read, result: UnitRead) -> Iterator[Table]:
    assert task.long is not None
    recipe, source = shape.recipe, shape.recipe.sources[task.source]
    is_first, is_last = task.long.first_unit == task.number, task.long.is_last_unit
    result.counts.read += is_first
    result.drop_reason = task.long.drop_reason
    if result.drop_reason:
        return

    def record(ids: np.ndarray, cut: int = 0) -> Table:
        records = Table(ids=Ragged.single(ids), cut=np.array([cut], np.int64))
        if task.long and (recipe.dedup or recipe.holdout):
            records["hash"] = hash_columns([task.long.digest])
        return records

    pieces = pieces_of_ids(shape, fast, source, task.parts, is_first, is_last)
    if not recipe.sequence.packs:  # One row, so only the end that truncation keeps is held.
        kept, total = Ragged.single(np.zeros(0, np.uint32)), 0
        for ids in pieces:
            kept = kept.join(Ragged.single(ids)).truncate(recipe.sequence.length, shape.truncation_side)
            total += len(ids)
        yield Shaper(shape, source, fast, result.counts).truncated(record(kept.values, total - len(kept.values)))
        return

    def with_special_tokens() -> Iterator[np.ndarray]:
        # A token file has the tokenizer's own special tokens already.
        prefix, suffix = ([], shape.eos) if source.tokens else (shape.prefix, shape.suffix)
        yield np.array(prefix * is_first)
        for ids in pieces:
            if recipe.filter.vocab_size and ids.max(initial=0) >= recipe.filter.vocab_size:
                result.drop_reason = "vocab_size"
                return
            yield ids
        yield np.array(suffix * is_last)

    starts_document = is_first
    for ids in filter(len, with_special_tokens()):
        records = record(ids.astype(shape.spill_dtype))
        records["first"], starts_document = np.array([starts_document]), False
        if shape.has_loss_mask:
            records["loss"] = Ragged.single(np.ones(len(ids), np.uint8))
        yield records
    if starts_document and not result.drop_reason:
        result.drop_reason = "blank"


def _spill(job: Job, task: Read, waiting: dict[str, list[Table]], result: UnitRead) -> None:
    recipe, long = job.recipe, task.long if job.recipe.sequence.packs else None
    for split in list(waiting):
        records = Table.concat(waiting.pop(split))
        if recipe.dedup and not long:  # Early, so that a text with a billion copies cannot swell one bucket.
            copies = later_copies(records["hash"], records["place"])
            add_to(result.counts.dropped, {"duplicate": copies.sum()})
            records = records.select(~copies)
        keys = np.full(records.count, long.first_unit << ROW_BITS, np.uint64) if long else records["place"]
        records["key"] = scramble(keys, recipe.seed) if recipe.shuffles(split) else keys
        name, digests, hashes = f"{task.name}-{len(result.runs)}", records.pop("hash", None), None
        if recipe.dedup and records["first"].any():
            splits = np.full(records.count, recipe.splits.index(split), np.uint16)
            table = Table(
                key=digests[:, 0], low=digests[:, 1], split=splits, place=records["place"], final=records["key"]
            )
            hashes = write_sorted(job.scratch, f"{name}-hashes", table.select(records["first"]))
        spill = write_sorted(job.scratch, name, records)
        result.files |= {written.name: written.size for written in (spill, hashes) if written}
        documents, weight = int(records["first"].sum()), int(weights(recipe, records).sum())
        result.runs.append(Run(spill, hashes, task.source, split, documents, weight, bool(long)))
