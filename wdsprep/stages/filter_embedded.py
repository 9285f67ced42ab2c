"""The filter stage, for recipes that drop rows once they are embedded. It embeds every segment, and counts again.

A limit counts the rows that pass, and nobody knows beforehand how many must be embedded for that. A small probe tells
the share that passes, and a later round embeds enough.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from train_io.format.manifest import DroppedExample
from wdsprep.counts import EXAMPLES_A_REASON, Tally, add_to, coarse_counts
from wdsprep.execution.exchange import Bucket
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.fields.embedded_filter import SCORES, SIMILARITY
from wdsprep.stages.arrange import ArrangeResult, counted
from wdsprep.stages.embed import EmbedResult, embed_segments
from wdsprep.stages.limit import Cutoff
from wdsprep.stages.segments import Selection, select
from wdsprep.storage.spill import Range, read_columns, read_outlines

PROBE_ROWS = 512
_SPARE_SHARE, _SPARE_ROWS = 0.1, 16
_MOST_GROWTH = 16  # From one round to the next, in case the probe met only bad rows.


class SurveyTask(Task, frozen=True):
    embedded: Range


class SurveyResult(Result):
    passing_ordinals: bytes  # As uint64.


class FilterTask(Task, frozen=True):
    selection: Selection


@dataclass
class FilterStage:
    runner: Runner
    # By the segment that they are of. A later round needs those of the splits that it does not read further.
    _embedded: dict[Range | Selection, EmbedResult] = field(default_factory=dict)

    def first_weights(self) -> dict[str, int]:
        """For each split with a limit, how many rows to embed in the first round."""
        return {split: min(_with_spare(rows), PROBE_ROWS) for split, rows in self.runner.job.recipe.limit.items()}

    def raised_weights(self, weights: Mapping[str, int], arranged: Mapping[str, list[ArrangeResult]]) -> dict[str, int]:
        """For the splits that have more rows, and in which too few of those that were arranged pass."""
        raised = {}
        for split, limit in self.runner.job.recipe.limit.items():
            rows = sum(segment.positions for result in arranged[split] for segment in result.segments)
            passing = len(self._passing_ordinals(arranged[split]))
            if passing < limit and rows == weights[split]:
                estimate = _with_spare(limit * rows / max(passing, 1))
                raised[split] = min(estimate, max(_MOST_GROWTH * rows, 2 * limit))
        return raised

    def filter_split(self, split: str, arranged: list[ArrangeResult]) -> list[ArrangeResult]:
        """Results whose segments have their vectors, and hold the rows that pass."""
        cutoff, limit = None, self.runner.job.recipe.limit.get(split)
        if limit and len(ordinals := self._passing_ordinals(arranged)) >= limit:
            cutoff = Cutoff(0, int(np.partition(ordinals, limit - 1)[limit - 1]), 0)
        embedded = self._embed(arranged)
        selections = [Selection(split, Bucket([each.stored], {}), cutoff, is_embedded=True) for each in embedded]
        filtered = self.runner.all(filter_segment, list(map(FilterTask, selections)), f"filter {split}")
        self._add_examples(filtered, selections)
        for result, done in zip(filtered, embedded, strict=True):
            result.truncated_texts = done.truncated_texts
        return [*map(_only_drops, arranged), *filtered]

    def _embed(self, arranged: list[ArrangeResult]) -> list[EmbedResult]:
        segments = [segment for result in arranged for segment in result.segments]
        if new := [segment for segment in segments if segment.stored not in self._embedded]:
            results = embed_segments(self.runner, new)
            self._embedded |= {segment.stored: result for segment, result in zip(new, results, strict=True)}
        return [self._embedded[segment.stored] for segment in segments]

    def _passing_ordinals(self, arranged: list[ArrangeResult]) -> np.ndarray:
        tasks = [SurveyTask(result.stored) for result in self._embed(arranged)]
        return np.frombuffer(b"".join(result.passing_ordinals for _, result in self.runner.each(survey, tasks)), "<u8")

    def _add_examples(self, filtered: list[ArrangeResult], selections: list[Selection]) -> None:
        """Here, since every task would otherwise decode a few images for examples that nobody keeps."""
        room = EXAMPLES_A_REASON
        for result, selection in zip(filtered, selections, strict=True):
            if room and any(SIMILARITY in tally.dropped for tally in result.tallies.values()):
                examples = _examples(self.runner.job, selection, room)
                for source, example in examples:
                    result.tallies[source].add_examples([example])
                room -= len(examples)


def _with_spare(rows: float) -> int:
    return math.ceil(rows * (1 + _SPARE_SHARE)) + _SPARE_ROWS


def _only_drops(arranged: ArrangeResult) -> ArrangeResult:
    return ArrangeResult(tallies={source: Tally(dropped=tally.dropped) for source, tally in arranged.tallies.items()})


def survey(job: Job, task: SurveyTask) -> SurveyResult:
    assert job.spec.embedded_filter is not None
    columns = read_outlines(job.scratch, [task.embedded])
    is_unwanted = np.logical_or.reduce(list(job.spec.embedded_filter.unwanted(columns).values()))
    return SurveyResult(columns["ordinal"][~is_unwanted].astype("<u8").tobytes())


def filter_segment(job: Job, task: FilterTask) -> ArrangeResult:
    embedded_filter, ranges = job.spec.embedded_filter, task.selection.bucket.ranges
    assert embedded_filter is not None
    columns = read_outlines(job.scratch, ranges)
    selected = select(job, task.selection, columns)
    result = counted(job, task.selection, selected, columns["source"])
    if len(bad_rows := selected.dropped_rows["bad_row"]):
        problems = embedded_filter.bad_rows(read_columns(job.scratch, ranges), bad_rows)
        for source, problem in zip(columns["source"][bad_rows].tolist(), problems, strict=True):
            result.tallies[source].list_bad_rows([problem])
    if embedded_filter.similarity:
        scores = result.value_counts[SCORES] = coarse_counts(embedded_filter.scores(selected.records.fields))
        add_to(scores, coarse_counts(embedded_filter.scores(columns)[selected.dropped_rows[SIMILARITY]]))
    return result


def _examples(job: Job, selection: Selection, count: int) -> list[tuple[int, DroppedExample]]:
    """Each with its source."""
    assert job.spec.embedded_filter is not None
    columns = read_columns(job.scratch, selection.bucket.ranges)
    rows = select(job, selection, columns).dropped_rows[SIMILARITY][:count].tolist()
    return [(int(columns["source"][row]), job.spec.embedded_filter.example(columns, row)) for row in rows]
