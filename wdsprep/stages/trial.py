"""The trial stage: read a few rows of each source, so that a write which must stop does so before the long work.

A source may be sorted, so its first rows alone prove little. A problem counts only if it shows in every batch at
every one of a few regions that are spread over the source. Most sources are cleared by the very first batch.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import msgspec
import numpy as np

from wdsprep.counts import Tally
from wdsprep.errors import WdsprepError
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.shaper import Shaper
from wdsprep.recipe.allow import Problem, stop_unless_allowed
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import InputFile, Inputs, Part, read_documents
from wdsprep.stages.stops import is_certain, problems_of
from wdsprep.stages.units import MAX_FILES_A_UNIT, input_bytes, parts_by_file
from wdsprep.tokenizing.backend import Backend

WORTH_A_TRIAL_BYTES = 8 << 20  # Less is read whole in a moment.
_REGIONS = 4
_REGION_BYTES = 1 << 20
_BATCHES, _SLOW_BATCHES = 8, 2  # At most, of a region. They double in size. A map function or blobs make them slow.


class TrialTask(Task, frozen=True):
    source: str
    region: int
    parts: list[Part]

    def identity(self) -> object:
        return self.source, self.region  # Without URLs, which differ between runs if they are signed.


class TrialResult(Result):
    tally: Tally = msgspec.field(default_factory=Tally)


def try_sources(runner: Runner, inputs: Mapping[str, Inputs]) -> None:
    recipe = runner.job.recipe
    if recipe.limit or (input_bytes(inputs) < WORTH_A_TRIAL_BYTES and not recipe.blob_templates):
        return

    def tally_of(task: TrialTask) -> Tally:
        return next(runner.each(run_trial, [task]))[1].tally

    problems = [each for name in inputs for each in sampled_problems(recipe, name, inputs[name].files, tally_of)]
    stop_unless_allowed(recipe.allow, *problems)


def sampled_problems(
    recipe: Recipe, name: str, files: list[InputFile], tally_of: Callable[[TrialTask], Tally]
) -> list[Problem]:
    problems: list[Problem] = []
    for region, parts in enumerate(_regions(recipe, name, files)):
        found = problems_of(recipe, name, tally_of(TrialTask(name, region, parts)), is_sample=True)
        if certain := [(word, text) for word, text in found if is_certain(word)]:
            return certain
        problems = [(word, text) for word, text in problems if word in dict(found)] if region else found
        if not problems:
            break
    return problems


def _regions(recipe: Recipe, name: str, files: list[InputFile]) -> Iterator[list[Part]]:
    """Each is one part of a large file, or some small files. Long documents are left out."""
    ends, previous = np.cumsum([file.size for file in files]), None
    for offset in (int(ends[-1]) * region // _REGIONS for region in range(_REGIONS)):
        first = min(int(np.searchsorted(ends, offset, "right")), len(files) - 1)
        start, size = int(ends[first]) - files[first].size, max(_REGION_BYTES, files[first].size // _REGIONS**2)
        end = min(max(int(np.searchsorted(ends, start + _REGION_BYTES)), first + 1), first + MAX_FILES_A_UNIT)
        own, *following = parts_by_file(recipe, name, files[first:end], size)
        parts = [next(part for part in reversed(own) if part.start <= offset - start), *(each[0] for each in following)]
        if parts != previous:
            yield [part for part in parts if not part.long]
        previous = parts


def run_trial(job: Job, task: TrialTask) -> TrialResult:
    return TrialResult(trial_tally(job.spec, job.backend, task))


def trial_tally(spec: RowSpec, backend: Backend | None, task: TrialTask) -> Tally:
    """That of the first batch without a problem, or else of all that were read."""
    recipe, shaper, total = spec.recipe, Shaper(spec, backend, task.source, Tally()), Tally()
    is_slow = recipe.sources[task.source].map or recipe.blob_templates
    batches = read_documents(recipe, task.source, *task.parts, trial=True)
    with contextlib.suppress(WdsprepError):  # The read stage meets errors in their order.
        for documents in islice(batches, _SLOW_BATCHES if is_slow else _BATCHES):
            shaper.shape(documents)
            tally = shaper.tally.take()
            if tally.read > 1 and not problems_of(recipe, task.source, tally, is_sample=True):
                return tally
            total.add(tally)
    return total
