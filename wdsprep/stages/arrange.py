"""The arrange stage: put each bucket's records in their final order, and count them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from train_io.ragged import offsets_of
from wdsprep.arrays import group_starts
from wdsprep.counts import Tally
from wdsprep.execution.exchange import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.fields.kind import Shape
from wdsprep.records import KeyedRecords, Records
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.stages.limit import Cutoff, find_cutoff, limit_weights
from wdsprep.stages.ordinals import is_repeat
from wdsprep.stages.segments import Segment, Selected, Selection, row_sizes, select
from wdsprep.storage.spill import Range, read_columns, read_outlines, write_columns

EMBEDDED_ROWS_A_SEGMENT = 8192  # A segment is embedded by one task, and a kill loses no more than that.
_MARKS_A_SHARD = 32
_PROPORTIONAL_GUESSES = 4


class ArrangeTask(Task, frozen=True):
    selection: Selection


class ArrangeResult(Result):
    segments: list[Segment] = []
    tallies: dict[int, Tally] = {}  # By the source's index in the recipe.
    tokens_past_limit: int = 0
    highest_id: int = 0  # Known only for token files, whose ids may be above the tokenizer's.
    shapes: dict[str, Shape] = {}  # Of the arrays that are kept, by their fields' names.
    value_counts: dict[str, dict[int | float, int]] = {}  # For the manifest's summaries, by their names.
    truncated_texts: dict[str, int] = {}  # By the name of their embedding, once they are embedded.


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
        companions={reason: by_split.get(split, []) for reason, by_split in drops.items()},
    )

    def arrange_up_to(cutoff: Cutoff | None) -> list[ArrangeResult]:
        tasks = [ArrangeTask(Selection(split, bucket, cutoff)) for bucket in buckets]
        return runner.all(arrange, tasks, f"arrange {split}")

    results, limit = arrange_up_to(cutoff), job.recipe.limit.get(split)
    if limit is None or row_count(job, results) <= limit or job.spec.drops_after_embedding:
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
    has_token_files = any(source.tokens for source in job.recipe.sources.values())
    read = read_columns if has_token_files or job.spec.embeddings else read_outlines
    columns = read(job.scratch, task.selection.bucket.ranges)
    selected = select(job, task.selection, columns)
    result = counted(job, task.selection, selected, columns["source"])
    if has_token_files:
        result.highest_id = int(selected.records.tokens.ids.values.max(initial=0))
    if job.spec.embeddings:
        result.segments = _stored_segments(job, task.name, selected.records)
        result.files = {each.stored.name: each.stored.end for each in result.segments if isinstance(each.stored, Range)}
    return result


def counted(job: Job, selection: Selection, selected: Selected, bucket_sources: np.ndarray) -> ArrangeResult:
    """What is kept, as one segment, and what is dropped. `bucket_sources` has the source of each row of the bucket."""
    result = ArrangeResult(tallies=_tallies(selected, bucket_sources), tokens_past_limit=selected.tokens_past_limit)
    if len(selected.records):
        arranged = job.spec.mode.arrange(selected.records.without_keys(), job.recipe.shuffles(selection.split))
        result.segments = [Segment(selection, _position_count(job, arranged), _marks(job, arranged))]
        result.shapes, result.value_counts = job.spec.shapes(arranged), job.spec.value_counts(arranged)
    return result


def _stored_segments(job: Job, name: str, records: KeyedRecords) -> list[Segment]:
    """For the embed stage. There a record is a row, so the mode has nothing to arrange."""
    step = min(EMBEDDED_ROWS_A_SEGMENT, *(field.rows_a_segment for field in job.spec.embeddings))
    parts = {start: records.select(slice(start, start + step)) for start in range(0, len(records), step)}
    return [
        Segment(write_columns(job.scratch, f"{name}-{start}", part.to_columns()), len(part), _marks(job, part))
        for start, part in parts.items()
    ]


def _position_count(job: Job, records: Records) -> int:
    return int(job.spec.mode.positions(records)[-1])


def _tallies(selected: Selected, bucket_sources: np.ndarray) -> dict[int, Tally]:
    records, tallies = selected.records, defaultdict[int, Tally](Tally)
    for reason, rows in selected.dropped_rows.items():
        for source, documents in _sums_by_source(bucket_sources[rows]):
            tallies[source].count_drops(reason, documents)
    counted = {
        "documents": records.starts_document,
        "repeats": records.starts_document & is_repeat(records.ordinal),
        "tokens": records.tokens.ids.lengths,
        "truncated_documents": records.truncated_tokens > 0,
        "truncated_tokens": records.truncated_tokens,
    }
    for name, amounts in counted.items():
        for source, amount in _sums_by_source(records.source, amounts):
            setattr(tallies[source], name, amount)
    return dict(tallies)


def _sums_by_source(sources: np.ndarray, amounts: np.ndarray | None = None) -> list[tuple[int, int]]:
    sums = np.bincount(sources, amounts)
    return [(source, int(sums[source])) for source in np.flatnonzero(sums).tolist()]


def _marks(job: Job, records: Records) -> list[tuple[int, int]]:
    """Enough for the driver to cut shards near their size, without knowing every row's."""
    if all(field.is_fixed for field in job.spec.stored_fields()):
        return []
    offsets = offsets_of(row_sizes(job, records))
    bytes_a_mark = job.recipe.output.shard_size // _MARKS_A_SHARD + 1
    stretches = itertools.pairwise(group_starts(offsets[1:] // bytes_a_mark))
    return [(end - start, int(offsets[end] - offsets[start])) for start, end in stretches]
