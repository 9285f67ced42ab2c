"""Units: the stretches of input that tasks read. They follow from the inputs, and never from the number of workers."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from train_io.store.filesystems import is_local
from wdsprep.errors import WdsprepError
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import InputFile, Inputs, Part, cut_into_parts
from wdsprep.sources.formats.sniffing import document_of
from wdsprep.sources.render.columns import true_names
from wdsprep.stages.long_documents import long_document_tasks, measured
from wdsprep.stages.read_task import ReadTask

MIN_UNIT_BYTES = 4 << 20
MAX_UNIT_BYTES = 128 << 20
MAX_FILES_A_UNIT = 256
_REMOTE_FILES_AT_ONCE = 16


def input_bytes(inputs: Mapping[str, Inputs]) -> int:
    return sum(file.size for found in inputs.values() for file in found.files)


class Units:
    """Numbers the units of all sources in turn. Records' keys follow from these numbers."""

    def __init__(self, runner: Runner, inputs: Mapping[str, Inputs]) -> None:
        self._runner, self._inputs = runner, inputs
        self._first_number = self._next_number = 0  # Of the units of the source that is being read.
        # Small enough to keep many cores busy, and for large inputs large enough to keep the tasks few.
        self._unit_bytes = min(max(input_bytes(inputs) // 256, MIN_UNIT_BYTES), MAX_UNIT_BYTES)

    def tasks(self, name: str, quota: dict[str, int] | None) -> Iterator[ReadTask]:
        job, self._first_number = self._runner.job, self._next_number
        files = parts_by_file(job.recipe, name, self._inputs[name].files, self._unit_bytes)
        # Under a quota each part is a unit, so that no file is opened that is not needed.
        for file_number, parts in _grouped(files, least_bytes=0 if quota else self._unit_bytes // 2):
            unit = ReadTask(source=name, number=self._next_number, file_number=file_number, parts=parts, quota=quota)
            tasks = long_document_tasks(job.spec, unit, measured(self._runner, unit)) if parts[0].long else [unit]
            self._next_number += len(tasks)
            yield from tasks

    def end_source(self, name: str) -> range:
        """The units of the source whose tasks have just ended. The numbers after them are kept for its repeats."""
        units = range(self._first_number, self._next_number)
        self._next_number += len(units) * (self._runner.job.recipe.sources[name].passes - 1)
        return units

    def go_on_after(self, task: ReadTask) -> None:
        """Forget the units that were only run ahead, as how many there are depends on the workers."""
        self._next_number = task.number + 1


def _grouped(files: Iterable[list[Part]], least_bytes: int) -> Iterator[tuple[int, list[Part]]]:
    """Neighbouring parts, each group with the number of its first file. A long document is a group alone."""
    group: list[Part] = []
    first_file = group_bytes = 0
    for file_number, parts in enumerate(files):
        if parts[0].long:
            if group:
                yield first_file, group
            group = []
            yield file_number, parts
            continue
        for part in parts:
            if not group:
                first_file, group_bytes = file_number, 0
            group.append(part)
            group_bytes += part.size
            if group_bytes >= least_bytes or len(group) == MAX_FILES_A_UNIT:
                yield first_file, group
                group = []
    if group:
        yield first_file, group


def parts_by_file(recipe: Recipe, name: str, files: list[InputFile], size: int) -> Iterator[list[Part]]:
    """Files are opened only as they are needed, so that a trial of a huge source is quick."""
    source = recipe.sources[name]

    def cut(file: InputFile) -> list[Part]:
        needs_one_row = (recipe.embed or recipe.keep) and document_of(source, file.url) == "file"
        return _with_true_names(recipe, name, cut_into_parts(source, file, 1 << 62 if needs_one_row else size))

    if is_local(files[0].url if files else ""):
        yield from map(cut, files)
        return
    start = 0
    while start < len(files):
        batch = files[start : start + min(start + 1, _REMOTE_FILES_AT_ONCE)]
        with ThreadPoolExecutor(len(batch)) as threads:
            parts = list(threads.map(cut, batch))
        yield from parts
        start += len(batch)


def _with_true_names(recipe: Recipe, name: str, parts: list[Part]) -> list[Part]:
    """Or each part would read its file's start to find them, as it does after a map, which the driver never runs."""
    if len(parts) == 1 or parts[0].long or recipe.sources[name].map:
        return parts
    try:
        names = tuple(true_names(recipe, name, parts[0].file))
    except WdsprepError:  # A task will meet it too, unless a limit ends the reading first.
        return parts
    return [replace(part, true_names=names) for part in parts]
