"""The stages of a write in their order, and the manifest that they add up to."""

from collections.abc import Mapping
from typing import Any

import msgspec

from train_io.format.manifest import MANIFEST_NAME, Manifest, Split
from wdsprep import __version__
from wdsprep.console import counted, warn
from wdsprep.errors import WdsprepError
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.load import public_recipe
from wdsprep.recipe.schema import TRAIN
from wdsprep.shaping.counts import add_counts, add_to
from wdsprep.sources.types import Inputs
from wdsprep.stages.arrange import Arranged, Segment, arrange_split
from wdsprep.stages.collect import Collected, collect
from wdsprep.stages.embed import Embed, embed, unload_models
from wdsprep.stages.shards import plan_shards, write_shard
from wdsprep.storage.output import Output


def run_stages(runner: Runner, output: Output, inputs: Mapping[str, Inputs], fingerprint: str) -> Manifest:
    job, recipe = runner.job, runner.job.recipe
    collected = collect(runner, inputs)
    arranged = {split: arrange_split(runner, collected, split) for split in recipe.splits}
    segments = {split: [s for result in results for s in result.segments] for split, results in arranged.items()}
    manifest = _describe(job, inputs, collected, fingerprint)
    for split, results in arranged.items():
        _count_split(job, manifest, split, results)
    _check_counts(manifest)
    for what, count in collected.left_out.items():
        warn(f"the chat template leaves out {what} in {counted(count, 'chat')}, as apply_chat_template does.")

    if recipe.embed:
        segments = _embedded(runner, segments)
    tasks = [task for split in recipe.splits for task in plan_shards(job, split, segments[split], manifest.fields)]
    job.lease.check()
    output.clear_for([task.file_name for task in tasks])
    written = runner.all(write_shard, tasks, "write", "B", need="upload", still_valid=output.holds)

    main_split = TRAIN if any(task.split == TRAIN for task in tasks) else tasks[0].split
    for shard in (result.shard for result in written):
        (manifest.shardlist if shard.split == main_split else manifest.other_shards).append(shard)
    output.complete(manifest, written, job.shape.tokenizer_json)
    job.lease.check()
    job.output.publish(MANIFEST_NAME, [manifest.to_bytes()])
    job.output.sync()
    return manifest


def _embedded(runner: Runner, segments: Mapping[str, list[Segment]]) -> dict[str, list[Segment]]:
    tasks = [Embed(segment) for listed in segments.values() for segment in listed]
    try:
        results = iter(runner.all(embed, tasks, "embed", "row", need="device"))
    finally:
        unload_models()
    return {split: [next(results).segment for _ in listed] for split, listed in segments.items()}


def _describe(job: Job, inputs: Mapping[str, Inputs], collected: Collected, fingerprint: str) -> Manifest:
    shape, pipeline = job.shape, job.shape.pipeline
    tokenizer: Any = pipeline and {
        "name": pipeline.name,
        "revision": pipeline.revision,
        "fingerprint": pipeline.fingerprint,
        "vocabulary": pipeline.vocabulary,
        "backend": "gigatoken" if job.fast else "tokenizers" if pipeline.json else "transformers",
        "truncation_side": pipeline.truncation_side,
    }
    return Manifest(
        writer=f"wdsprep {__version__}",
        fingerprint=fingerprint,
        fields=shape.fields(),
        group=job.recipe.output.group,
        sequence=shape.sequence,
        tokenizer=tokenizer,
        models={
            name: encoder.record | {"truncated_texts": collected.embed_truncations.get(name, 0)}
            for name, encoder in shape.encoders.items()
        },
        inputs={
            name: {
                "fingerprint": found.fingerprint,
                "files": len(found.files),
                "bytes": sum(file.size for file in found.files),
                "revision": found.revision,
            }
            for name, found in inputs.items()
        },
        recipe=public_recipe(job.recipe),
        splits={},
        source_names=list(job.recipe.sources),
        sources=collected.counts,
        shardlist=[],
    )


def _count_split(job: Job, manifest: Manifest, name: str, results: list[Arranged]) -> None:
    sequence, split = job.recipe.sequence, Split(samples=0)
    for result in results:
        for number, counts in result.counts.items():
            add_counts(manifest.sources[manifest.source_names[number]], counts)
            split.documents += counts.documents
            split.tokens += counts.tokens
        split.samples += sum(segment.size for segment in result.segments)
        add_to(manifest.dropped_tokens, {"limit": result.tokens_past_limit})
        wider = job.shape.fields(result.highest_id)
        manifest.fields = max(manifest.fields, wider, key=lambda fields: fields[0].row_bytes)
    if sequence.mode == "pack":
        split.samples = max(0, split.tokens - sequence.targets) // sequence.length
        stored = split.samples and split.samples * sequence.length + sequence.targets
        add_to(manifest.dropped_tokens, {"tail": split.tokens - stored})
        split.tokens = stored
    elif sequence.mode != "ragged":
        split.padding = split.samples * sequence.length - split.tokens
    manifest.splits[name] = split


def _check_counts(manifest: Manifest) -> None:
    dropped: dict[str, int] = {}
    for name, counts in manifest.sources.items():
        if counts.read != counts.documents + sum(counts.dropped.values()):
            raise AssertionError(f"the rows of {name} do not add up: {msgspec.structs.replace(counts, lengths={})}")
        counts.dropped, counts.lengths = dict(sorted(counts.dropped.items())), dict(sorted(counts.lengths.items()))
        add_to(dropped, counts.dropped)
    empty = [name for name, split in manifest.splits.items() if not split.samples]
    if len(empty) < len(manifest.splits) and TRAIN not in empty:
        for name in empty:
            warn(f"the split {name} has no rows.")
        for name, counts in manifest.sources.items():
            if counts.read and not counts.documents and "limit" not in counts.dropped:
                warn(f"every row of the source {name} was dropped: {', '.join(counts.dropped)}.")
        return
    read = sum(counts.read for counts in manifest.sources.values())
    reasons = [f"{count:,} dropped as {reason}" for reason, count in dropped.items()]
    if tail := manifest.dropped_tokens.get("tail"):
        reasons.append(f"the {tail:,} tokens kept fill no row, so lower sequence.length or add text")
    if elsewhere := sum(split.documents for split in manifest.splits.values() if split.samples):
        reasons.append(f"{elsewhere:,} went to other splits (holdout moves whole documents, and a token file is one)")
    examples = [row for counts in manifest.sources.values() for row in counts.bad_rows[:1]]
    why = "; ".join(reasons) or "the input is empty"
    raise WdsprepError(
        f"no rows were kept{' for train' * bool(elsewhere)} of the {read:,} read: {why}. "
        f"Check the sources, templates and filters.{''.join(f' First bad row: {row}' for row in examples[:1])}"
    )
