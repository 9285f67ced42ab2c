"""The driver's side of reading: hand out units until the sources end or the limits are met."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from train_io.format.manifest import SourceCounts
from wdsprep.console import progress
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.schema import TRAIN
from wdsprep.shaping.counts import add_counts, add_to, count_lengths
from wdsprep.sources.meter import bytes_read
from wdsprep.sources.types import Inputs, Part
from wdsprep.stages import units
from wdsprep.stages.dedup import find_duplicates
from wdsprep.stages.limit import Cutoff, find_cutoff, needed_weight
from wdsprep.stages.long_documents import Measure, Measured, measure
from wdsprep.stages.read import Run, UnitRead, read
from wdsprep.stages.units import LongDocument, Read
from wdsprep.storage.spill import Spill


@dataclass
class Collected:
    counts: dict[str, SourceCounts]
    runs: dict[str, list[Run]]  # By split, in source order.
    tombstones: dict[str, list[Spill]] = field(default_factory=dict)
    cutoffs: dict[str, Cutoff | None] = field(default_factory=dict)
    embed_truncations: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    # For a split with a source that was not read to its end: how many of its runs come before the gap.
    unread: dict[str, int] = field(default_factory=dict)


def collect(runner: Runner, inputs: Mapping[str, Inputs]) -> Collected:
    job, recipe = runner.job, runner.job.recipe
    quotas = {split: needed_weight(recipe, split) for split in recipe.limit}
    total = None if recipe.limit else units.input_bytes(inputs)
    while True:
        with progress("tokenize", total, "row" if recipe.limit else "B") as bar:
            collected = _Reading(runner, inputs, quotas, bar).run()
        if recipe.dedup:
            collected.tombstones = find_duplicates(runner, [run for runs in collected.runs.values() for run in runs])
        for split in recipe.limit:
            tombstones = collected.tombstones.get(split, [])
            collected.cutoffs[split] = find_cutoff(job, needed_weight(recipe, split), collected.runs[split], tombstones)
        cutoffs = collected.cutoffs
        short = [split for split, runs in collected.unread.items() if not (cut := cutoffs[split]) or cut.runs > runs]
        if not short:
            return collected
        quotas |= {split: 3 * quotas[split] for split in short}  # Duplicates took too many, so read further.


class _Reading:
    def __init__(self, runner: Runner, inputs: Mapping[str, Inputs], quotas: Mapping[str, int], bar: tqdm) -> None:
        self._runner, self._inputs, self._quotas, self._bar = runner, inputs, quotas, bar
        self._recipe = recipe = runner.job.recipe
        self._collected = Collected({name: SourceCounts() for name in recipe.sources}, {s: [] for s in recipe.splits})
        self._filled = dict.fromkeys(recipe.splits, 0)
        self._long_runs: list[Run] = []  # Of the long document under way, which a later unit may yet drop.
        self._long_drop: str | None = None
        self._next_number = 0

    def run(self) -> Collected:
        if not self._recipe.limit:
            start = bytes_read()
            tasks = (task for name in self._recipe.sources for task in self._tasks(name, None))
            for task, result in self._runner.each(read, tasks, self._bar, meter=lambda: bytes_read() - start):
                self._add(task, result)
            return self._collected
        for name in self._recipe.sources:
            self._read_limited(name)
        return self._collected

    def _read_limited(self, name: str) -> None:
        source = self._recipe.sources[name]
        splits = self._recipe.splits_of(source)
        # Any held-out text can remove its copy from training, so all of it must be known.
        whole = any(split not in self._quotas for split in splits) or (self._recipe.dedup and source.into != TRAIN)
        quota = None if whole else {split: self._quotas[split] for split in splits}

        def is_met() -> bool:
            filled = {split: sum(run.weight for run in self._long_runs if run.split == split) for split in splits}
            return not whole and all(self._filled[s] + filled[s] >= self._quotas[s] for s in splits)

        stopped = is_met() or (not whole and all(split in self._collected.unread for split in splits))
        if not stopped:
            number = self._next_number
            for task, result in self._runner.each(read, self._tasks(name, quota), speculative=not whole):
                self._bar.update(result.counts.read)
                number = task.number + 1
                self._add(task, result)
                undecided = task.long and not task.long.is_last_unit and task.quota is None
                if stopped := result.stopped_early or (is_met() and not undecided):
                    break
            self._next_number = number  # Units that were only run ahead must not shift later ones.
            self._end_long_document(name)
        for split in splits if stopped else []:
            self._collected.unread.setdefault(split, len(self._collected.runs[split]))

    def _tasks(self, name: str, quota: dict[str, int] | None) -> Iterator[Read]:
        size = units.unit_bytes(self._inputs)
        group: list[Part] = []
        first_file = 0

        def task(file_number: int, parts: list[Part], long: LongDocument | None = None) -> Read:
            self._next_number += 1
            read_whole = long and self._recipe.filter.vocab_size  # Its last id can still drop it.
            return Read(name, self._next_number - 1, file_number, parts, None if read_whole else quota, long)

        for file_number, parts in enumerate(units.parts_by_file(self._recipe, name, self._inputs[name].files, size)):
            if parts and parts[0].long:
                if group:
                    yield task(first_file, group)
                group = []
                whole, first_unit = self._measure(name, file_number, parts), self._next_number
                splittable = self._recipe.sequence.packs and not self._recipe.sources[name].max_chars
                shares = [[part] for part in parts] if splittable else [parts]
                for share in shares:
                    long = LongDocument(first_unit, share is shares[-1], whole.digest, whole.drop_reason)
                    yield task(file_number, share, long)
                continue
            for part in parts:
                first_file = first_file if group else file_number
                group.append(part)
                # A trial takes one part at a time, so that it opens no file that it does not need.
                if quota or sum(each.size for each in group) >= size // 2 or len(group) == units.MAX_FILES_A_UNIT:
                    yield task(first_file, group)
                    group = []
        if group:
            yield task(first_file, group)

    def _measure(self, name: str, file_number: int, parts: list[Part]) -> Measured:
        if self._recipe.sources[name].tokens and not (self._recipe.dedup or self._recipe.holdout):
            return Measured(bytes(16))
        return next(self._runner.each(measure, [Measure(name, file_number, parts)]))[1]

    def _add(self, task: Read, result: UnitRead) -> None:
        add_counts(self._collected.counts[task.source], result.counts)
        add_to(self._collected.embed_truncations, result.embed_truncations)
        add_to(self._collected.left_out, result.left_out)
        if task.long is None:
            self._keep(result.runs)
            return
        self._long_runs += result.runs
        self._long_drop = self._long_drop or result.drop_reason
        if task.long.is_last_unit:
            self._end_long_document(task.source)

    def _keep(self, runs: list[Run]) -> None:
        for run in runs:
            self._collected.runs[run.split].append(run)
            self._filled[run.split] += run.weight

    def _end_long_document(self, name: str) -> None:
        runs, reason, self._long_runs, self._long_drop = self._long_runs, self._long_drop, [], None
        sequence, counts = self._recipe.sequence, self._collected.counts[name]
        if runs and sequence.packs and not reason:
            tokens = sum(run.weight for run in runs)
            count_lengths(counts, np.array([tokens]), sequence.length)
            reason = "overflow" if sequence.overflow == "drop" and tokens > sequence.length else None
        if reason:
            add_to(counts.dropped, {reason: 1})
        else:
            self._keep(runs)
