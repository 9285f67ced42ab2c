"""The stages of a write, in their order. docs/architecture.md follows a document through them."""

from collections.abc import Collection, Mapping

from train_io.format.manifest import Manifest
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.values import TRAIN
from wdsprep.sources import Inputs
from wdsprep.stages import arrange, count, embed, limit, publish, read, repeat, trial
from wdsprep.stages.arrange import ArrangeResult
from wdsprep.stages.compare import against, decontaminate, dedup, near
from wdsprep.stages.filter_embedded import FilterStage
from wdsprep.stages.intake import Intake
from wdsprep.storage.output import OutputFolder

# By their reason, the stages that compare records with each other to drop some. The first reason counts.
DROPPING_STAGES = {
    dedup.REASON: dedup.find_duplicates,
    against.REASON: against.find_copies_of_earlier,
    near.REASON: near.find_near_copies,
    decontaminate.REASON: decontaminate.find_contaminated,
    repeat.REASON: repeat.find_unshared,
}
Arranged = dict[str, list[ArrangeResult]]  # By split.


def run_stages(runner: Runner, inputs: Mapping[str, Inputs], output: OutputFolder) -> Manifest:
    job = runner.job
    trial.try_sources(runner, inputs)
    embed.check_models(runner)
    intake, arranged = _choose_rows(runner, inputs)
    manifest = count.count_rows(job, inputs, intake, arranged)
    return publish.write_dataset(runner, arranged, manifest, output)  # It embeds what is not embedded yet, on the way.


def rows_checksums(runner: Runner, inputs: Mapping[str, Inputs], names: Collection[str]) -> dict[str, str]:
    """What a write would record for those sources now. Under a limit, how much it reads depends on all stages."""
    if runner.job.recipe.limit:
        intake, _ = _choose_rows(runner, inputs)
    else:
        intake = read.read_sources(runner, {name: inputs[name] for name in names}, {})
    return {name: intake.tallies[name].rows_checksum for name in names}


def _choose_rows(runner: Runner, inputs: Mapping[str, Inputs]) -> tuple[Intake, Arranged]:
    if runner.job.spec.drops_after_embedding:
        return _read_arrange_and_filter(runner, inputs)
    return _read_and_arrange(runner, inputs, limit.limit_weights(runner.job))


def _read_and_arrange(
    runner: Runner, inputs: Mapping[str, Inputs], weights: Mapping[str, int]
) -> tuple[Intake, Arranged]:
    """`weights` has the weight of records to keep for each split that has a limit."""
    quotas = dict(weights)
    while True:  # Again only if drops leave a limit unmet.
        intake = read.read_sources(runner, inputs, quotas)
        drops = {reason: stage(runner, intake) for reason, stage in DROPPING_STAGES.items()}
        repeat.add_repeats(runner, intake, drops)
        cutoffs = limit.find_cutoffs(runner.job, intake, drops, weights)
        if not (raised := limit.raised_quotas(quotas, intake, cutoffs)):
            break
        quotas |= raised
    if cutoffs.get(TRAIN):
        limit.require_no_weights(runner.job.recipe)
    splits = intake.spills
    return intake, {split: arrange.arrange_split(runner, intake, drops, cutoffs.get(split), split) for split in splits}


def _read_arrange_and_filter(runner: Runner, inputs: Mapping[str, Inputs]) -> tuple[Intake, Arranged]:
    filter_stage = FilterStage(runner)
    weights = filter_stage.first_weights()
    while True:  # Again only if too few rows pass to meet a limit.
        intake, arranged = _read_and_arrange(runner, inputs, weights)
        if not (raised := filter_stage.raised_weights(weights, arranged)):
            break
        weights |= raised
    return intake, {split: filter_stage.filter_split(split, results) for split, results in arranged.items()}
