"""The count stage: the manifest without its shards, and the check that every row is accounted for."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from train_io.format.checksums import json_checksum
from train_io.format.manifest import Field, Manifest, Summary
from wdsprep import __version__
from wdsprep.console import drops_text, shape_text, warn
from wdsprep.counts import Tally, add_to, histogram_of
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.job import Job
from wdsprep.fields.embedded_filter import SCORES
from wdsprep.fields.kind import common_shape
from wdsprep.recipe.allow import Problem, stop_unless_allowed
from wdsprep.recipe.public import public_path, public_recipe
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import TRAIN, VALIDATION
from wdsprep.sources import Inputs
from wdsprep.stages import limit
from wdsprep.stages.arrange import ArrangeResult, row_count
from wdsprep.stages.compare import against, dedup, near
from wdsprep.stages.intake import Intake
from wdsprep.stages.stops import (
    advice_on,
    doubtful_classes,
    empty_columns,
    empty_source,
    empty_split,
    problems_of,
    warn_of_the_rest,
)

_LOSING_NOTHING = (dedup.REASON, against.REASON, near.REASON, limit.REASON)
_MOST_SURPLUS_SHARE, _MOST_SURPLUS_ROWS = 0.1, 50  # That holdout may take beyond its share.


def count_rows(
    job: Job, inputs: Mapping[str, Inputs], intake: Intake, arranged: Mapping[str, list[ArrangeResult]]
) -> Manifest:
    source_names, tallies, splits, total = list(job.recipe.sources), intake.tallies, {}, Tally()
    dropped_tokens: dict[str, int] = {}
    for name, results in arranged.items():
        kept = Tally()
        for result in results:
            add_to(dropped_tokens, {"limit": result.tokens_past_limit})
            for source, tally in result.tallies.items():
                tallies[source_names[source]].add(tally)
                kept.add(tally)
        splits[name] = job.spec.mode.describe_split(row_count(job, results), kept.documents, kept.tokens)
        add_to(dropped_tokens, {"tail": kept.tokens - splits[name].tokens})
    for tally in tallies.values():
        total.add(tally)

    every_result = [result for results in arranged.values() for result in results]
    job.spec.add_classes(total.classes)
    manifest = Manifest(
        writer=f"wdsprep {__version__}",
        fingerprint=job.fingerprint,
        fields=_stored_fields(job, every_result),
        group=job.recipe.output.group,
        sequence=job.spec.sequence,
        kept_sequences=job.spec.kept_sequences,
        tokenizer=_describe_tokenizer(job),
        models=_describe_models(job, every_result),
        inputs={name: _describe_inputs(found, tallies[name]) for name, found in inputs.items()},
        recipe=public_recipe(job.recipe),
        splits=splits,
        source_names=source_names,
        sources={name: tally.for_manifest() for name, tally in tallies.items()},
        dropped_tokens=dropped_tokens,
        summaries=_summaries(job, every_result),
        dropped_examples=[example for example in total.examples if example.reason in total.dropped],
        shardlist=[],
    )
    recipe, whole = job.recipe, {name: tallies[name] for name in intake.whole_sources}
    # Under a limit, an empty column is the only sign of members that lie apart, far beyond what was read.
    tars = {name: tally for name, tally in tallies.items() if recipe.sources[name].shards}
    _require_rows(recipe, manifest, tallies, total)
    stop_unless_allowed(
        recipe.allow,
        *(problem for name, tally in tallies.items() for problem in problems_of(recipe, name, tally)),
        *empty_columns(recipe, whole | tars),
        *_empty_sources(recipe, whole),
        *(empty_split(recipe, name, split.documents) for name, split in manifest.splits.items() if not split.samples),
        *_swollen_holdout(recipe, intake),
        *doubtful_classes(job.spec, tallies),
    )
    for name, tally in tallies.items():
        warn_of_the_rest(recipe, name, tally)
    if recipe.limit:
        _warn_of_classes_past_the_limit(manifest)
    return manifest


def _warn_of_classes_past_the_limit(manifest: Manifest) -> None:
    """Class folders, and many tables, are sorted by class."""
    for name, summary in manifest.summaries.items():
        if missing := sum(not rows for rows in summary.classes.values()):
            warn(
                f"keep.{name}: {missing:,} of {len(summary.classes):,} classes have no row, and a limit keeps only the "
                "first rows. For a share of all, give the source a repeat below 1."
            )


def _stored_fields(job: Job, results: list[ArrangeResult]) -> list[Field]:
    names = {name for result in results for name in result.shapes}
    shapes = {name: common_shape([result.shapes[name] for result in results if result.shapes]) for name in names}
    if job.recipe.output.group > 1 and (varying := sorted(name for name in shapes if None in shapes[name])):
        raise RecipeError(
            f"keep.{varying[0]} has the shape {shape_text(shapes[varying[0]])}, and output.group needs rows of one "
            "shape. Remove it, or have a map function pad the arrays."
        )
    return job.spec.stored_fields(max((result.highest_id for result in results), default=0), shapes)


def _describe_models(job: Job, results: list[ArrangeResult]) -> dict[str, dict[str, Any]]:
    """Texts that are embedded only while the shards are written are counted then."""
    truncated: dict[str, int] = {}
    for result in results:
        add_to(truncated, result.truncated_texts)
    return {
        each.name: each.record
        | {"model": public_path(each.record["model"]), "truncated_texts": truncated.get(each.name, 0)}
        for each in job.spec.embeddings
    }


def _summaries(job: Job, results: list[ArrangeResult]) -> dict[str, Summary]:
    def counts_of(name: str) -> dict[float, int]:
        totals: dict[float, int] = {}
        for result in results:
            add_to(totals, result.value_counts.get(name, {}))
        return totals

    summaries = {field.name: field.summary(counts_of(field.name)) for field in job.spec.fields}
    if job.recipe.filter.similarity:
        summaries[SCORES] = Summary(histogram=histogram_of(counts_of(SCORES)))
    return {name: summary for name, summary in summaries.items() if summary is not None}


def _describe_tokenizer(job: Job) -> dict[str, Any] | None:
    if job.backend is None:
        return None
    tokenizer = job.backend.tokenizer
    identity = {key: getattr(tokenizer, key) for key in ("name", "revision", "fingerprint", "vocabulary")}
    identity["name"] = public_path(tokenizer.name)
    if job.recipe.has_chats:
        identity["chat_template"] = json_checksum(tokenizer.chat_template)
    return identity | {"backend": job.backend.name, "truncation_side": tokenizer.truncation_side}


def _describe_inputs(found: Inputs, tally: Tally) -> dict[str, Any]:
    size = sum(file.size for file in found.files)
    described = {"fingerprint": found.fingerprint, "files": len(found.files), "bytes": size, "revision": found.revision}
    return described | ({"rows_checksum": tally.rows_checksum} if tally.has_side_files else {})


def _require_rows(recipe: Recipe, manifest: Manifest, tallies: Mapping[str, Tally], total: Tally) -> None:
    for name, counts in manifest.sources.items():
        if counts.read + counts.repeats != counts.documents + sum(counts.dropped.values()):
            raise AssertionError(f"the rows of {name} do not add up: {msgspec.structs.replace(counts, lengths={})}")
    filled = {name: split for name, split in manifest.splits.items() if split.samples}
    if TRAIN in filled or (filled and TRAIN not in manifest.splits):
        return
    reasons = [drops_text(total.dropped, "dropped as ")] if total.dropped else []
    if tail := manifest.dropped_tokens.get("tail"):
        reasons.append(f"the {tail:,} tokens kept fill no row, so lower sequence.length or add text")
    if elsewhere := sum(split.documents for split in filled.values()):
        reasons.append(f"{elsewhere:,} went to other splits (holdout moves whole documents, and a token file is one)")
    where = " for train" if elsewhere else ""
    worst = max(tallies, key=lambda name: sum(tallies[name].dropped.values()))
    advice = advice_on(recipe, worst, tallies[worst]) if total.dropped else "Check the sources, templates and filters."
    raise WdsprepError(
        f"no rows were kept{where} of the {total.read:,} read: {'; '.join(reasons) or 'the input is empty'}. {advice}"
    )


def _empty_sources(recipe: Recipe, tallies: Mapping[str, Tally]) -> Iterator[Problem]:
    """A source that lies past a limit, or whose documents the dataset or an earlier one holds anyway, is none."""
    for name, tally in tallies.items():
        if not tally.documents and tally.dropped.keys().isdisjoint(_LOSING_NOTHING):
            yield empty_source(recipe, name, tally)


def _swollen_holdout(recipe: Recipe, intake: Intake) -> Iterator[Problem]:
    """All rows of one prompt go the same way, and a prompt can be that of most rows."""
    if not recipe.holdout:
        return
    training, held_out = (
        sum(spill.documents for spill in intake.spills[split] if recipe.sources[spill.source].into == TRAIN)
        for split in (TRAIN, VALIDATION)
    )
    if held_out > (recipe.holdout + _MOST_SURPLUS_SHARE) * (training + held_out) + _MOST_SURPLUS_ROWS:
        problem = (
            f"holdout: {recipe.holdout:g} sends {held_out:,} of {training + held_out:,} rows to validation, since many "
            "have the same prompt, text, image or file. Try another seed, or split the data yourself and use into."
        )
        yield "holdout", problem
