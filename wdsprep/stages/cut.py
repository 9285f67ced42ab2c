"""The cut stage: one task reads through a large file that cannot be divided, and stores it as parts in scratch.

Read tasks take each part as soon as it is there, so one compressed file or table keeps many workers busy.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from train_io.format.checksums import json_checksum
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.sources import Part
from wdsprep.sources.find.access import bytes_read
from wdsprep.sources.formats import stored_parts
from wdsprep.sources.formats.parts import read_unparsed
from wdsprep.sources.render.templates import reader_paths
from wdsprep.sources.rows import RowBatch

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.005, 0.2
_UNMETERED_RATIO = 2  # Arrow opens a local Parquet file itself, so the progress bar takes a usual ratio of compression.


class CutTask(Task, frozen=True):
    source: str
    file_number: int  # In its source.
    whole: Part  # A file, or a row group.
    part_bytes: int  # Decompressed.
    first: int = 0  # It stores the parts from this number up to `end`, and passes over those before.
    end: int | None = None

    def identity(self) -> Any:
        return self.name_of(self.first), self.end

    def name_of(self, number: int) -> str:
        """Of a stored part. Without the URL, which differs between runs if it is signed."""
        return f"part-{json_checksum([self.source, self.file_number, self.whole.start, self.part_bytes])}-{number}"

    def numbers(self) -> Iterator[int]:
        return itertools.islice(itertools.count(), self.first, self.end)


class CutResult(Result):
    sizes: list[int] = []  # For each part that it stored, about how many bytes of the input file it covers.


def cut(job: Job, task: CutTask) -> CutResult:
    result = CutResult()
    for number, (encoded, size) in enumerate(itertools.islice(_encoded_parts(job, task), task.end)):
        if number >= task.first:
            name = task.name_of(number)
            result.files[name] = stored_parts.write_part(job.scratch, name, encoded, size, job.run_id)
            result.sizes.append(size)
    return result


def _encoded_parts(job: Job, task: CutTask) -> Iterator[tuple[list[bytes], int]]:
    """Each with about how many bytes of the input file it covers."""
    source = job.recipe.sources[task.source]
    paths = reader_paths(job.recipe, task.source, task.whole.true_names or ())
    encoded: list[bytes] = []
    held_bytes, read_before = 0, bytes_read()
    for batch in read_unparsed(source, task.whole, paths):
        if isinstance(batch, RowBatch) and not batch.count:
            continue
        encoded.append(stored_parts.encode(batch))
        held_bytes += batch.nbytes
        if held_bytes >= task.part_bytes:
            yield encoded, bytes_read() - read_before or held_bytes // _UNMETERED_RATIO
            encoded, held_bytes, read_before = [], 0, bytes_read()
    if encoded:
        yield encoded, bytes_read() - read_before


class Cutting:
    """In the driver: a cut task that has been started."""

    def __init__(self, runner: Runner, task: CutTask) -> None:
        self._runner, self._task = runner, task
        self._started = runner.start(cut, task)

    def parts(self) -> Iterator[Part]:
        """Each as soon as it is stored. A task with an `end` is followed by one for as many parts again.

        So a reader that stops early has had at most twice as much cut as it took.
        """
        task, uncovered = self._task, self._task.whole.size
        while True:
            number = task.first
            for size in self._sizes(task):
                yield replace(task.whole, size=min(size, uncovered), stored_as=task.name_of(number), number=number)
                number, uncovered = number + 1, max(0, uncovered - size)
            if task.end is None or number < task.end:
                return
            task = structs.replace(task, first=task.end, end=2 * task.end)
            self._started = self._runner.start(cut, task)

    def _sizes(self, task: CutTask) -> Iterator[int]:
        """The task's error comes after all the parts that it has stored, however quick it was."""
        seen = 0
        for number in task.numbers():
            if (size := self._wait_for(task.name_of(number))) is None:
                break
            yield size
            seen += 1
        yield from self._started.result().sizes[seen:]  # All of them, if an earlier run finished the task.

    def _wait_for(self, name: str) -> int | None:
        """The part's size, or None if the task has ended without storing it in this run."""
        job, has_ended = self._runner.job, False
        while (size := stored_parts.covered_bytes(job.scratch, name, job.run_id)) is None and not has_ended:
            has_ended = self._started.wait(_LOCAL_POLL_SECONDS if job.scratch.local else _REMOTE_POLL_SECONDS)
        return size
