"""The counting stage: put a bucket's records in their final order, and store them as segments of known size."""

import itertools

import msgspec
import numpy as np

from train_io.format.manifest import SourceCounts
from wdsprep.arrays import Table, offsets_of
from wdsprep.execution.exchange import Bucket, exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.shaping import fit
from wdsprep.shaping.counts import add_to
from wdsprep.stages.collect import Collected
from wdsprep.stages.limit import Cutoff, find_cutoff, needed_weight
from wdsprep.storage.spill import Range, read_table, sorted_by_key, write_table
from wdsprep.storage.tar import sample_sizes

EMBEDDED_ROWS_A_SEGMENT = 8192  # A segment is embedded by one task, and a kill loses no more than that.
_MARKS_A_SHARD = 32


class Segment(msgspec.Struct, frozen=True):
    """A run of a split's rows or, in pack mode, of its stream of tokens."""

    where: Range
    size: int  # Rows, or tokens.
    marks: list[tuple[int, int]]  # Where samples vary in size: runs of its rows, and their bytes in a tar.


class Arrange(Task, frozen=True):
    split: str
    bucket: Bucket
    cutoff: Cutoff | None


class Arranged(Result):
    segments: list[Segment] = []
    counts: dict[int, SourceCounts] = {}  # By the source's number.
    tokens_past_limit: int = 0
    highest_id: int = 0


def arrange_split(runner: Runner, collected: Collected, split: str) -> list[Arranged]:
    job, runs, tombstones = runner.job, collected.runs[split], collected.tombstones.get(split, [])
    cutoff = collected.cutoffs.get(split)
    for run in runs[cutoff.runs :] if cutoff else []:
        add_to(collected.counts[run.source].dropped, {"limit": run.documents})
    runs = runs[: cutoff.runs] if cutoff else runs
    plain, long = ([run.spill for run in runs if run.long == kind] for kind in (False, True))
    buckets = exchange(runner, plain, long, tombstones)

    def arranged(cutoff: Cutoff | None) -> list[Arranged]:
        return runner.all(arrange, [Arrange(split, bucket, cutoff) for bucket in buckets], f"arrange {split}")

    results = arranged(cutoff)
    limit = job.recipe.limit.get(split)
    if job.recipe.sequence.mode == "fit" and limit and _size(results) > limit:
        # Padding made too many rows, so search for a shorter start of the split that fills just the limit.
        too_few, too_many = 0, min(needed_weight(job.recipe, split), sum(run.weight for run in runs))
        tokens = too_many
        for attempt in itertools.count():
            guess = tokens * limit // _size(results)
            tokens = guess if too_few < guess < too_many and attempt < 4 else max(1, (too_few + too_many) // 2)
            results = arranged(find_cutoff(job, tokens, runs, tombstones))
            if _size(results) == limit or tokens == too_few:
                break
            too_few, too_many = (tokens, too_many) if _size(results) < limit else (too_few, tokens)
    return results


def _size(results: list[Arranged]) -> int:
    return sum(segment.size for result in results for segment in result.segments)


def arrange(job: Job, task: Arrange) -> Arranged:
    recipe, sequence, result = job.recipe, job.recipe.sequence, Arranged()

    def by_source(records: Table, amounts: np.ndarray) -> list[tuple[SourceCounts, int]]:
        sums = np.bincount(records["source"], amounts)
        return [(result.counts.setdefault(n, SourceCounts()), int(sums[n])) for n in np.flatnonzero(sums).tolist()]

    def without(records: Table, unwanted: np.ndarray, reason: str) -> Table:
        for counts, amount in by_source(records, unwanted & records["first"]):
            add_to(counts.dropped, {reason: amount})
        return records.select(~unwanted)

    records = sorted_by_key(read_table(job.scratch, task.bucket.records))
    if task.cutoff:
        records = without(records, records["place"] > task.cutoff.place, "limit")
        surplus = task.cutoff.surplus * (records["place"] == task.cutoff.place)
        result.tokens_past_limit = int(surplus.sum())
        for name in records.keys() & fit.TOKEN_COLUMNS:
            records[name] = records[name].truncate(records[name].lengths - surplus)
    if task.bucket.tombstones:
        dead = read_table(job.scratch, task.bucket.tombstones)["key"]
        records = without(records, np.isin(records["key"], dead), "duplicate")
    if sequence.mode == "fit" and records.count:
        records = fit.split_long(records, sequence.length)
    if not records.count:
        return result

    totals = {"documents": records["first"], "tokens": records["ids"].lengths, "truncated_tokens": records["cut"]}
    for name, amounts in (totals | {"truncated_documents": records["cut"] > 0}).items():
        for counts, amount in by_source(records, amounts):
            setattr(counts, name, amount)
    result.highest_id = int(records["ids"].values.max())
    if sequence.mode == "fit":
        records = fit.join_rows(records, fit.assign_rows(records, sequence.length, recipe.shuffles(task.split)))
    for name in ("key", "place", "cut"):
        records.pop(name, None)

    step = EMBEDDED_ROWS_A_SEGMENT if recipe.embed else records.count
    for start in range(0, records.count, step):
        part = records.select(slice(start, start + step))
        name, _, size = where = write_table(job.scratch, f"{task.name}-{start}", part)
        result.files[name] = size
        count = len(part["ids"].values) if sequence.mode == "pack" else part.count
        result.segments.append(Segment(where, count, _marks(job, part)))
    return result


def _marks(job: Job, records: Table) -> list[tuple[int, int]]:
    """Enough for the driver to cut shards near their size, without knowing every row's."""
    varied = [field for field in job.shape.fields() if not field.is_fixed]
    if not varied:
        return []
    columns = {"input_ids": records["ids"], "loss_mask": records.get("loss")}
    rows = Table({field.name: columns.get(field.name) or records[f"keep.{field.name}"] for field in varied})
    ends = offsets_of(sample_sizes(rows, job.shape.fields(), job.recipe.output.group))
    step = job.recipe.output.shard_size // _MARKS_A_SHARD + 1
    cuts = [0, *(np.flatnonzero(np.diff(ends[1:] // step)) + 1).tolist(), records.count]
    return [(end - start, int(ends[end] - ends[start])) for start, end in itertools.pairwise(cuts)]
