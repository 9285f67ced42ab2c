"""The read stage: hand out units until the sources end or the quotas are met."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace
from tqdm import tqdm

from wdsprep.console import progress
from wdsprep.counts import Tally
from wdsprep.errors import WdsprepError
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.sources import Inputs
from wdsprep.stages.intake import Intake, LongDocument
from wdsprep.stages.read_task import ReadResult, ReadTask, read
from wdsprep.stages.stops import problems_of
from wdsprep.stages.units import Units, input_bytes


class MoreRowsNeeded(Exception):
    """Only the first `rows` of a source were copied, and they do not meet the limit."""

    def __init__(self, source: str) -> None:
        self.source = source


def read_sources(runner: Runner, inputs: Mapping[str, Inputs], quotas: Mapping[str, int]) -> Intake:
    """`quotas` has the weight to read for each split that has a limit."""
    stage = _ReadStage(runner, inputs)
    title = "tokenize" if runner.job.spec.tokenizer or runner.job.spec.sequence else "read"
    with progress(title, None if quotas else input_bytes(inputs), "row" if quotas else "B") as bar:
        if quotas:
            for name in inputs:
                stage.read_up_to(quotas, name, bar)
                stage.check(name)
        else:
            stage.read_everything(bar)
    return stage.intake


class _ReadStage:
    def __init__(self, runner: Runner, inputs: Mapping[str, Inputs]) -> None:
        self._runner, self._recipe, self._units = runner, runner.job.recipe, Units(runner, inputs)
        self.intake = Intake(inputs, {name: Tally() for name in inputs}, {split: [] for split in self._recipe.splits})
        self._kept_weights: Counter[str] = Counter()
        self._placed_documents: Counter[str] = Counter()  # By source.
        self._unsettled: list[ReadResult] = []  # Of a long document, which a later unit may yet drop.

    def read_everything(self, bar: tqdm) -> None:
        current = next(iter(self.intake.tallies))
        for task, result in self._runner.each(read, self._all_tasks(), bar):
            if task.source != current:
                self.check(current)
                current = task.source
            self._add(task, result)
            # Not under a limit, where a higher quota may need the same parts again.
            self._runner.release([part.stored_as for part in task.parts if part.stored_as])
        bar.update(input_bytes(self.intake.inputs) - bar.n)  # The sizes of cut parts are only estimates.
        self.check(current)

    def check(self, name: str) -> None:
        """Once a source has been read."""
        stop_unless_allowed(self._recipe.allow, *problems_of(self._recipe, name, self.intake.tallies[name]))

    def _all_tasks(self) -> Iterator[ReadTask]:
        for name in self.intake.tallies:
            yield from self._units.tasks(name, None)
            self.intake.whole_sources[name] = self._units.end_source(name)

    def read_up_to(self, quotas: Mapping[str, int], name: str, bar: tqdm) -> None:
        """Read as much of one source as its splits need, and note a gap if that is not all of it."""
        source, gaps = self._recipe.sources[name], self.intake.gaps
        splits = self._recipe.splits_of(source)
        # Any held-out text can remove its copy from training, so all of it must be known.
        needs_all = any(split not in quotas for split in splits) or self._recipe.removes_from_train(source.into)
        quota = None if needs_all else {split: quotas[split] for split in splits}
        is_needless = quota is not None and (self._is_met(quota) or all(split in gaps for split in splits))
        if is_needless or self._read_until_met(name, quota, bar):
            for split in splits:
                gaps.setdefault(split, len(self.intake.spills[split]))

    def _read_until_met(self, name: str, quota: dict[str, int] | None, bar: tqdm) -> bool:
        """Returns whether it stopped before the source's end."""
        for task, result in self._runner.each(read, self._units.tasks(name, quota), speculative=quota is not None):
            bar.update(result.tally.read)
            self._add(task, result)
            # A unit that was given no quota must be followed to its document's end.
            may_stop = task.ends_document or task.quota is not None
            if result.stopped_early or (quota is not None and may_stop and self._is_met(quota)):
                self._settle(task)
                self._units.go_on_after(task)
                return True
            if result.error:
                raise WdsprepError(result.error)
        if not self.intake.inputs[name].is_whole:
            raise MoreRowsNeeded(name)
        self.intake.whole_sources[name] = self._units.end_source(name)
        return False

    def _is_met(self, quota: Mapping[str, int]) -> bool:
        weights = self._kept_weights.copy()
        for result in self._unsettled:
            for spill in result.spills:
                weights[spill.split] += spill.weight
        return all(weights[split] >= wanted for split, wanted in quota.items())

    def _add(self, task: ReadTask, result: ReadResult) -> None:
        self.intake.tallies[task.source].add(result.tally)
        self._unsettled.append(result)
        if task.ends_document:
            self._settle(task)

    def _settle(self, last_task: ReadTask) -> None:
        results, self._unsettled = self._unsettled, []
        spills = last_task.kept_spills(self._runner.job.spec, results, self.intake.tallies[last_task.source])
        if spills and last_task.parts[0].long:
            file = last_task.file_number, last_task.parts[0].file
            self.intake.long_documents.append(
                LongDocument(last_task.source, spills[0].split, *file, spills[0].first_ordinal)
            )
        documents_before = self._placed_documents[last_task.source]
        for spill in spills:
            self.intake.spills[spill.split].append(replace(spill, documents_before=documents_before))
            self._kept_weights[spill.split] += spill.weight
        self._placed_documents[last_task.source] += sum(result.placed_documents for result in results)
