"""Units: the stretches of input that tasks read. They follow from the inputs, and never from the number of workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from train_io.store.filesystems import is_local
from wdsprep.errors import WdsprepError
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.sources import InputFile, Inputs, Part, divide_into_parts
from wdsprep.sources.formats.sniffing import document_of
from wdsprep.sources.render.columns import true_names
from wdsprep.stages.cut import CutTask, Cutting
from wdsprep.stages.long_documents import long_document_tasks, measured
from wdsprep.stages.read_task import ReadTask

MIN_UNIT_BYTES = 4 << 20
MAX_UNIT_BYTES = 128 << 20
MIN_SLOW_UNIT_BYTES = 256 << 10  # Where each row costs a call of a map function, or the reading of a file.
_EFFICIENT_UNIT_BYTES = 16 << 20  # Each slice of a spill has a fixed cost, which is small beside a slice of this.
MAX_UNCUT_BYTES = 1 << 30
MAX_FILES_A_UNIT = 256
_REMOTE_FILES_AT_ONCE = 16


def input_bytes(inputs: Mapping[str, Inputs]) -> int:
    return sum(file.size for found in inputs.values() for file in found.files)


def unit_bytes(source: Source, all_bytes: int) -> int:
    """Small enough to keep many cores busy, and for large inputs large enough to keep the tasks few."""
    if source.map or (source.blob_templates and not source.shards):
        least = min(MIN_UNIT_BYTES, MIN_SLOW_UNIT_BYTES)
    else:
        least = max(MIN_UNIT_BYTES, min(all_bytes // 64, _EFFICIENT_UNIT_BYTES))
    return min(max(all_bytes // 256, least), MAX_UNIT_BYTES)


def is_worth_cutting(source: Source, size: int, all_bytes: int) -> bool:
    """For a part that cannot be divided. Cutting costs a copy, and many such parts keep the workers busy."""
    if source.format == "file":  # Its one row holds only its name.
        return False
    if source.rows:  # Their files are small, and no part that is cut may hold a pickle.
        return False
    enough_parts = 16 if source.reads_blobs else 32  # Copying images adds a tenth to the time; text, next to none.
    return size > min(max(all_bytes // enough_parts, 2 * unit_bytes(source, all_bytes)), MAX_UNCUT_BYTES)


class Units:
    """Numbers the units of all sources in turn. Records' ordinals follow from these numbers."""

    def __init__(self, runner: Runner, inputs: Mapping[str, Inputs]) -> None:
        self._runner, self._inputs = runner, inputs
        self._first_number = self._next_number = 0  # Of the units of the source that is being read.
        self._all_bytes = input_bytes(inputs)

    def tasks(self, name: str, quota: dict[str, int] | None) -> Iterator[ReadTask]:
        self._first_number = self._next_number
        for file_number, parts in self._parts_by_unit(name, has_quota=bool(quota)):
            unit = ReadTask(source=name, number=self._next_number, file_number=file_number, parts=parts, quota=quota)
            tasks = [unit]
            if parts[0].long:
                tasks = long_document_tasks(self._runner.job.spec, unit, measured(self._runner, unit))
            self._next_number += len(tasks)
            yield from tasks

    def _parts_by_unit(self, name: str, has_quota: bool) -> Iterator[tuple[int, list[Part]]]:
        """Each with the number of its first file. Under a quota, nothing is opened or cut long before it is needed."""
        recipe = self._runner.job.recipe
        source = recipe.sources[name]
        size = unit_bytes(source, self._all_bytes)

        def needs_cut(part: Part) -> bool:
            return not part.long and is_worth_cutting(source, part.size, self._all_bytes)

        def begin(file_number: int, parts: list[Part]) -> Iterator[tuple[int, list[Part]]]:
            if not needs_cut(parts[0]):
                return iter([(file_number, parts)])
            (whole,) = _with_true_names(recipe, name, parts)
            cutting = Cutting(self._runner, CutTask(name, file_number, whole, size, end=1 if has_quota else None))
            return ((file_number, [part]) for part in cutting.parts())

        files = parts_by_file(recipe, name, self._inputs[name].files, size)
        begun: deque[Iterator[tuple[int, list[Part]]]] = deque()  # So that several files are cut at once.
        least_bytes = 0 if has_quota and source.format != "file" else size // 2
        for file_number, parts in _grouped(files, least_bytes, needs_cut):
            begun.append(begin(file_number, parts))
            if has_quota or len(begun) >= self._runner.cores():
                yield from begun.popleft()
        for units in begun:
            yield from units

    def end_source(self, name: str) -> range:
        """The units of the source whose tasks have just ended. The numbers after them are kept for its repeats."""
        units = range(self._first_number, self._next_number)
        self._next_number += len(units) * (self._runner.job.recipe.sources[name].passes - 1)
        return units

    def go_on_after(self, task: ReadTask) -> None:
        """Forget the units that were only run ahead, as how many there are depends on the workers."""
        self._next_number = task.number + 1


def _grouped(
    files: Iterable[list[Part]], least_bytes: int, needs_cut: Callable[[Part], bool]
) -> Iterator[tuple[int, list[Part]]]:
    """Neighbouring parts, each group with its first file's number. What is long, or needs a cut, is a group alone."""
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
            if group and needs_cut(part):
                yield first_file, group
                group = []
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

    def divide(file: InputFile) -> list[Part]:
        needs_one_row = (recipe.embed or recipe.keep) and document_of(source, file.url) == "file"
        parts = divide_into_parts(source, file, 1 << 62 if needs_one_row else size)
        return _with_true_names(recipe, name, parts) if len(parts) > 1 else parts

    if is_local(files[0].url if files else ""):
        yield from map(divide, files)
        return
    start = 0
    while start < len(files):
        some = files[start : start + min(start + 1, _REMOTE_FILES_AT_ONCE)]
        with ThreadPoolExecutor(len(some)) as threads:
            parts = list(threads.map(divide, some))
        yield from parts
        start += len(some)


def _with_true_names(recipe: Recipe, name: str, parts: list[Part]) -> list[Part]:
    """Find once which columns are really named like `input?`, so that no part reads its file's start for that.

    After a map each part must, since the driver never runs one.
    """
    if parts[0].long or recipe.sources[name].map:
        return parts
    try:
        names = tuple(true_names(recipe, name, parts[0].file))
    except WdsprepError:  # A task will meet it too, unless a limit ends the reading first.
        return parts
    return [replace(part, true_names=names) for part in parts]
