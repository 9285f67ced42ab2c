"""The arrange stage: put each bucket's records in their final order, count them, and store them as segments."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from train_io.ragged import offsets_of
from wdsprep.arrays import group_starts, truncate
from wdsprep.counts import Tally
from wdsprep.execution.exchange import Bucket, exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.modes.mode import token_members
from wdsprep.records import KeyedRecords, Records
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.stages.limit import Cutoff, find_cutoff, limit_weights
from wdsprep.storage.spill import Range, read_columns, sorted_by_key, write_columns
from wdsprep.storage.tar import sample_sizes

EMBEDDED_ROWS_A_SEGMENT = 8192  # A segment is embedded by one task, and a kill loses no more than that.
_MARKS_A_SHARD = 32
_PROPORTIONAL_GUESSES = 4


class Segment(msgspec.Struct, frozen=True):
    """Neighbouring records of a split, in their final order."""

    stored: Range
    positions: int
    marks: list[tuple[int, int]]  # Where rows vary in size: stretches of them, each as its rows and its tar bytes.


class ArrangeTask(Task, frozen=True):
    split: str
    bucket: Bucket
    cutoff: Cutoff | None


class ArrangeResult(Result):
    segments: list[Segment] = []
    tallies: dict[int, Tally] = {}  # By the source's place in the recipe.
    tokens_past_limit: int = 0
    highest_id: int = 0


def row_count(job: Job, results: list[ArrangeResult]) -> int:
    return job.spec.mode.row_count(sum(segment.positions for result in results for segment in result.segments))


def arrange_split(
    runner: Runner, intake: Intake, drops: Mapping[str, Tombstones], cutoff: Cutoff | None, split: str
) -> list[ArrangeResult]:
    job, spills = runner.job, intake.spills[split]
    if cutoff:
        for spill in spills[cutoff.spill_count :]:
            intake.tallies[spill.source].count_drops("limit", spill.documents)
        spills = spills[: cutoff.spill_count]
    buckets = exchange(
        runner,
        plain=[spill.records for spill in spills if not spill.holds_pieces],
        one_key=[spill.records for spill in spills if spill.holds_pieces],
        tombstones={reason: by_split.get(split, []) for reason, by_split in drops.items()},
    )

    def arrange_up_to(cutoff: Cutoff | None) -> list[ArrangeResult]:
        return runner.all(arrange, [ArrangeTask(split, bucket, cutoff) for bucket in buckets], f"arrange {split}")

    results, limit = arrange_up_to(cutoff), job.recipe.limit.get(split)
    if limit is None or row_count(job, results) <= limit:
        return results
    weight = min(limit_weights(job)[split], sum(spill.weight for spill in spills))
    return _shrink_to_limit(
        job, lambda less: arrange_up_to(find_cutoff(job, intake, drops, split, less)), limit, weight, results
    )


def _shrink_to_limit(
    job: Job,
    arrange_weight: Callable[[int], list[ArrangeResult]],
    limit: int,
    weight: int,
    results: list[ArrangeResult],
) -> list[ArrangeResult]:
    """Padding made too many rows of `weight`, so search for a shorter start of the split that fills just the limit."""
    too_little, too_much = 0, weight
    for attempt in itertools.count():
        in_proportion = weight * limit // row_count(job, results)
        halfway = max(1, (too_little + too_much) // 2)
        weight = in_proportion if attempt < _PROPORTIONAL_GUESSES and too_little < in_proportion < too_much else halfway
        results = arrange_weight(weight)
        if row_count(job, results) == limit or weight == too_little:
            break
        if row_count(job, results) < limit:
            too_little = weight
        else:
            too_much = weight
    return results


def arrange(job: Job, task: ArrangeTask) -> ArrangeResult:
    result = ArrangeResult()
    records = KeyedRecords.from_columns(sorted_by_key(read_columns(job.scratch, task.bucket.ranges)))
    if task.cutoff:
        records = _without(records, records.place > task.cutoff.last_place, "limit", result)
        records = _without_surplus(records, task.cutoff, result)
    for reason, tombstones in task.bucket.tombstones.items():
        records = _without(records, np.isin(records.key, read_columns(job.scratch, tombstones)["key"]), reason, result)
    if not len(records):
        return result
    _count_kept(records, result)

    arranged = job.spec.mode.arrange(records.without_keys(), job.recipe.shuffles(task.split))
    step = EMBEDDED_ROWS_A_SEGMENT if job.spec.embeddings else len(arranged)
    for start in range(0, len(arranged), step):
        part = arranged.select(slice(start, start + step))
        stored = write_columns(job.scratch, f"{task.name}-{start}", part.to_columns())
        result.files[stored.name] = stored.end
        result.segments.append(Segment(stored, int(job.spec.mode.positions(part)[-1]), _marks(job, part)))
    return result


def _sums_by_source(records: Records, amounts: np.ndarray, result: ArrangeResult) -> list[tuple[Tally, int]]:
    sums = np.bincount(records.source, amounts)
    return [(result.tallies.setdefault(source, Tally()), int(sums[source])) for source in np.flatnonzero(sums).tolist()]


def _without(records: KeyedRecords, unwanted: np.ndarray, reason: str, result: ArrangeResult) -> KeyedRecords:
    for tally, documents in _sums_by_source(records, unwanted & records.starts_document, result):
        tally.count_drops(reason, documents)
    return records.select(~unwanted)


def _without_surplus(records: KeyedRecords, cutoff: Cutoff, result: ArrangeResult) -> KeyedRecords:
    surplus = np.where(records.place == cutoff.last_place, cutoff.surplus_tokens, 0)
    result.tokens_past_limit = int(surplus.sum())
    tokens, lengths = records.tokens, records.tokens.ids.lengths - surplus
    loss = None if tokens.loss is None else truncate(tokens.loss, lengths)
    return replace(records, tokens=replace(tokens, ids=truncate(tokens.ids, lengths), loss=loss))


def _count_kept(records: KeyedRecords, result: ArrangeResult) -> None:
    result.highest_id = int(records.tokens.ids.values.max())
    counted = {
        "documents": records.starts_document,
        "tokens": records.tokens.ids.lengths,
        "truncated_documents": records.truncated_tokens > 0,
        "truncated_tokens": records.truncated_tokens,
    }
    for name, amounts in counted.items():
        for tally, amount in _sums_by_source(records, amounts, result):
            setattr(tally, name, amount)


def _marks(job: Job, records: Records) -> list[tuple[int, int]]:
    """Enough for the driver to cut shards near their size, without knowing every row's."""
    fields, output = job.spec.stored_fields(), job.recipe.output
    if all(field.is_fixed for field in fields):
        return []
    members = token_members(records) | job.spec.field_members(records)  # Padding them would change no size.
    offsets = offsets_of(sample_sizes(members, len(records), fields, output.group))
    bytes_a_mark = output.shard_size // _MARKS_A_SHARD + 1
    stretches = itertools.pairwise(group_starts(offsets[1:] // bytes_a_mark))
    return [(end - start, int(offsets[end] - offsets[start])) for start, end in stretches]
