"""The manifest of a dataset on a base, and the check that every row of the base is accounted for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from train_io.format.manifest import Base as StoredBase
from train_io.format.manifest import BaseSplit, Dtype, Field, Manifest, SourceCounts, Summary
from wdsprep import __version__
from wdsprep.console import drops_text
from wdsprep.counts import histogram_of
from wdsprep.errors import WdsprepError
from wdsprep.execution.tasks import AnyRunner
from wdsprep.fields.embedded_filter import SCORES
from wdsprep.layers.base import RowSet
from wdsprep.layers.drops import Counts
from wdsprep.layers.job import LayerJob, LayerSpec
from wdsprep.layers.survey import Survey, SurveyTask, summarized_fields, survey_base, surveyed_fields
from wdsprep.layers.trial import Trial
from wdsprep.recipe.allow import Problem, stop_unless_allowed
from wdsprep.recipe.public import public_recipe
from wdsprep.recipe.values import TRAIN
from wdsprep.stages import limit
from wdsprep.stages.stops import HARMLESS_ROWS, MOST_SHARE

SOURCE_NAME = "base"  # Under which the manifest counts the base's rows.


@dataclass
class Outcome:
    """Of all the shards."""

    kept: dict[str, list[RowSet]]  # By split.
    counts: Counts = field(default_factory=Counts)
    new_fields: Survey = field(default_factory=Survey)

    def rows(self, split: str) -> int:
        return sum(map(len, self.kept[split]))


def require_rows(spec: LayerSpec, outcome: Outcome) -> None:
    filled, dropped = [split for split in outcome.kept if outcome.rows(split)], outcome.counts.tally.dropped
    if not filled or (TRAIN in outcome.kept and TRAIN not in filled):
        raise WdsprepError(
            f"no rows of {spec.base.store} were kept{' for train' if filled else ''}: "
            f"{drops_text(dropped, 'dropped as ')}. Check the filters; `wdsprep preview` shows what each keeps."
        )
    stop_unless_allowed(spec.recipe.allow, *_problems(spec, outcome))


def _problems(spec: LayerSpec, outcome: Outcome) -> Iterator[Problem]:
    tally = outcome.counts.tally
    judged = sum(map(outcome.rows, outcome.kept)) + sum(tally.dropped.values())
    if (blank := tally.dropped.get("blank", 0)) > max(MOST_SHARE["blank"] * judged, HARMLESS_ROWS):
        yield "blank", f"{blank:,} of {judged:,} rows lack a value that a template or filter needs. Check its name."
    if (bad := tally.dropped.get("bad_row", 0)) > max(MOST_SHARE["bad_row"] * judged, HARMLESS_ROWS):
        yield "bad_row", f"{bad:,} of {judged:,} rows cannot be used. The first is {tally.bad_rows[0]}."
    for dataset in spec.base.filled:
        if not outcome.rows(dataset.split):
            yield "empty_split", f"no row of the split {dataset.split} is kept. Check the filters."


def describe_layer(runner: AnyRunner, job: LayerJob, trial: Trial, outcome: Outcome) -> Manifest:
    """Without its shards."""
    spec, new = job.spec, outcome.new_fields
    fields = [Field(name, cast(Dtype, dtype), new.shapes[name]) for name, dtype in trial.field_types.items()]
    taken = {
        split: BaseSplit(spec.base.datasets[split].fingerprint, [rows.choice for rows in kept])
        for split, kept in outcome.kept.items()
    }
    manifest = Manifest(
        writer=f"wdsprep {__version__}",
        fingerprint=job.fingerprint,
        base=StoredBase(job.pointer, taken),
        fields=fields,
        models=_models(spec, trial, outcome.counts),
        recipe=public_recipe(spec.recipe),
        splits=spec.base.manifest.splits,
        summaries={
            each.name: spec.base.manifest.summaries[each.name] for each in summarized_fields(spec.base.manifest)
        },
        shardlist=[],
    )
    if any(outcome.rows(split) < len(dataset) for split, dataset in spec.base.datasets.items()):
        _count_again(runner, spec, outcome.kept, manifest)
    manifest.summaries |= {each.name: new.summary(each) for each in fields if each.shape == ()}
    if spec.recipe.filter.similarity:
        manifest.summaries[SCORES] = Summary(histogram=histogram_of(outcome.counts.scores))
    manifest.sources = {SOURCE_NAME: _source_counts(spec, outcome, manifest)}
    return manifest


def _models(spec: LayerSpec, trial: Trial, counts: Counts) -> dict[str, dict[str, Any]]:
    models: dict[str, dict[str, Any]] = {}
    for computation in spec.computations:
        record = computation.record(trial.side_files)
        if "max_tokens" in record:
            record["truncated_texts"] = counts.truncated_texts.get(computation.name, 0)
        models |= dict.fromkeys(trial.types[computation.name], record)
    return models


def _count_again(runner: AnyRunner, spec: LayerSpec, kept: Mapping[str, list[RowSet]], manifest: Manifest) -> None:
    """Put the counts of the kept rows in place of the base's."""
    base, total, by_split = spec.base.manifest, Survey(), {split: Survey() for split in kept}
    tasks = [SurveyTask(split, rows) for split in kept for rows in kept[split]] if surveyed_fields(base) else []
    for task, survey in zip(tasks, runner.all(survey_base, tasks, "count", "row"), strict=True):
        by_split[task.split].add(survey)
        total.add(survey)
    manifest.splits = {split: by_split[split].split(base, sum(map(len, kept[split]))) for split in kept}
    for each in summarized_fields(base):
        manifest.summaries[each.name] = total.summary(each, base.summaries[each.name].classes)
    assert manifest.base is not None
    manifest.base.shapes = {name: cast(Any, shape) for name, shape in total.shapes.items() if None not in shape}


def _source_counts(spec: LayerSpec, outcome: Outcome, manifest: Manifest) -> SourceCounts:
    tally = outcome.counts.tally
    tally.read = sum(map(len, spec.base.datasets.values()))
    tally.documents = sum(map(outcome.rows, outcome.kept))
    tally.tokens = sum(split.tokens for split in manifest.splits.values())
    unaccounted = tally.read - tally.documents - sum(tally.dropped.values())
    if unaccounted < 0 or (unaccounted and not spec.recipe.limit):
        raise AssertionError(f"the rows of the base do not add up: {tally.for_manifest()}")
    tally.count_drops(limit.REASON, unaccounted)
    return tally.for_manifest()
