"""The stages of a write, in their order. docs/architecture.md follows a document through them."""

from collections.abc import Mapping

from train_io.format.manifest import Manifest
from wdsprep.execution.tasks import Runner
from wdsprep.sources import Inputs
from wdsprep.stages import arrange, count, dedup, embed, limit, read, shards
from wdsprep.storage.output import OutputFolder

# By their reason, the stages that compare records with each other to drop some. The first reason counts.
DROPPING_STAGES = {dedup.REASON: dedup.find_duplicates}


def run_stages(runner: Runner, inputs: Mapping[str, Inputs], output: OutputFolder) -> Manifest:
    job, quotas = runner.job, limit.limit_weights(runner.job)
    while True:  # Again only if drops leave a limit unmet.
        intake = read.read_sources(runner, inputs, quotas)
        drops = {reason: stage(runner, intake) for reason, stage in DROPPING_STAGES.items()}
        cutoffs = limit.find_cutoffs(job, intake, drops)
        if not (raised := limit.raised_quotas(quotas, intake, cutoffs)):
            break
        quotas |= raised
    arranged = {
        split: arrange.arrange_split(runner, intake, drops, cutoffs.get(split), split) for split in intake.spills
    }
    manifest = count.count_rows(job, inputs, intake.tallies, arranged)
    segments = embed.embed_segments(runner, arranged)
    return shards.write_dataset(runner, segments, manifest, output)
