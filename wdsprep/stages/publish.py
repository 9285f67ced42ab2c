"""The last stage: have every shard written, and then publish the manifest."""

import itertools
from collections.abc import Mapping

from train_io.format.manifest import MANIFEST_NAME, Manifest
from wdsprep.console import progress
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.values import TRAIN
from wdsprep.stages.arrange import ArrangeResult
from wdsprep.stages.compare.keep_hashes import keep_hashes
from wdsprep.stages.embed import with_vectors
from wdsprep.stages.shards import plan_shards, share_cores, write_shard
from wdsprep.storage.examples import save_examples, without_examples
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import REPLACEMENT_FOLDER, finish_replacement


def write_dataset(
    runner: Runner, arranged: Mapping[str, list[ArrangeResult]], manifest: Manifest, output: OutputFolder
) -> Manifest:
    """A finished dataset in the output stays whole until the new one is complete beside it."""
    job, subfolder = runner.job, REPLACEMENT_FOLDER if output.has_dataset else ""
    segments = {split: [each for result in results for each in result.segments] for split, results in arranged.items()}
    tasks = [
        task for split in segments for task in plan_shards(job, split, segments[split], manifest.fields, subfolder)
    ]
    tasks = share_cores(tasks, runner.cores())
    names, folder = [task.file_name for task in tasks], job.output.sub(subfolder)
    output.require_free(names)
    target = OutputFolder(folder) if subfolder else output
    job.lease.check()
    target.clear_for(names)
    if job.recipe.dedup:
        manifest.hashes = keep_hashes(runner, itertools.chain(*arranged.values()), subfolder, target)
    needs_vectors = job.spec.embeddings and not job.spec.drops_after_embedding
    ready = with_vectors(runner, tasks, segments, manifest) if needs_vectors else tasks
    with progress("write", sum(task.work() for task in tasks), "B") as bar:
        written = runner.each(
            write_shard, ready, bar, need="upload", still_valid=lambda done: target.holds(done.shard, done.stamp)
        )
        stamps = {result.shard: result.stamp for _, result in written}
    listed_split = TRAIN if TRAIN in segments else tasks[0].split
    manifest.shardlist = [shard for shard in stamps if shard.split == listed_split]
    manifest.other_shards = [shard for shard in stamps if shard.split != listed_split]
    target.complete(manifest, stamps, job.spec.tokenizer_json)
    job.lease.check()
    save_examples(manifest)
    folder.publish(MANIFEST_NAME, [without_examples(manifest).to_bytes()])
    folder.sync()
    if subfolder:
        finish_replacement(job.output)
    return manifest
