"""The last stage: have every shard written, and then publish the manifest."""

import itertools
from collections.abc import Collection, Mapping

from train_io.format.manifest import MANIFEST_NAME, Manifest, Shard
from train_io.store.filesystems import Stamp
from wdsprep.console import progress
from wdsprep.execution.job import HoldsOutput
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.values import TRAIN
from wdsprep.stages.arrange import ArrangeResult
from wdsprep.stages.compare.keep_hashes import keep_hashes
from wdsprep.stages.embed import with_vectors
from wdsprep.stages.shards import ShardResult, plan_shards, share_cores, write_shard
from wdsprep.storage.examples import save_examples, without_examples
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import REPLACEMENT_FOLDER, finish_replacement
from wdsprep.storage.tokenizer_files import StoredTokenizer


def write_dataset(
    runner: Runner, arranged: Mapping[str, list[ArrangeResult]], manifest: Manifest, output: OutputFolder
) -> Manifest:
    job, subfolder = runner.job, subfolder_for(output)
    segments = {split: [each for result in results for each in result.segments] for split, results in arranged.items()}
    tasks = [
        task for split in segments for task in plan_shards(job, split, segments[split], manifest.fields, subfolder)
    ]
    tasks = share_cores(tasks, runner.cores())
    target = cleared_target(job, output, [task.file_name for task in tasks])
    if job.recipe.dedup:
        manifest.hashes = keep_hashes(runner, itertools.chain(*arranged.values()), subfolder, target)

    def is_stored(result: ShardResult | None) -> bool:
        return result is not None and target.holds(result.shard, result.stamp)

    needs_vectors = job.spec.embeddings and not job.spec.drops_after_embedding
    ready = with_vectors(runner, tasks, is_stored, segments, manifest) if needs_vectors else tasks
    stamps = {}
    with progress("write", sum(task.work() for task in tasks), "B") as bar:
        for task, result in runner.each(write_shard, ready, bar, need="upload", still_valid=is_stored):
            stamps[result.shard] = result.stamp
            runner.release([segment.name for segment in task.embedded[:-1]])  # The next shard may start in the last.
    publish(job, subfolder, target, manifest, stamps, job.spec.stored_tokenizer())
    return manifest


def subfolder_for(output: OutputFolder) -> str:
    """Where shards go. A finished dataset in the output stays whole until the new one is complete beside it."""
    return REPLACEMENT_FOLDER if output.has_dataset else ""


def cleared_target(job: HoldsOutput, output: OutputFolder, shard_names: Collection[str]) -> OutputFolder:
    """That folder, ready for the shards."""
    output.require_free(shard_names)
    target = OutputFolder(job.output.sub(REPLACEMENT_FOLDER)) if output.has_dataset else output
    job.lease.check()
    target.clear_for(shard_names)
    return target


def publish(
    job: HoldsOutput,
    subfolder: str,
    target: OutputFolder,
    manifest: Manifest,
    stamps: Mapping[Shard, Stamp],
    tokenizer: StoredTokenizer,
) -> None:
    """Give the manifest its shards and the tokenizer's files, and store it."""
    listed_split = TRAIN if TRAIN in manifest.splits else next((shard.split for shard in stamps), None)
    manifest.shardlist = [shard for shard in stamps if shard.split == listed_split]
    manifest.other_shards = [shard for shard in stamps if shard.split != listed_split]
    if manifest.tokenizer:
        manifest.tokenizer["files"] = tokenizer.checksums
    target.complete(manifest, stamps, tokenizer)
    job.lease.check()
    save_examples(manifest)
    folder = job.output.sub(subfolder)
    folder.publish(MANIFEST_NAME, [without_examples(manifest).to_bytes()])
    folder.sync()
    if subfolder:
        finish_replacement(job.output)
