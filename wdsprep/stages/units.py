"""Units: the stretches of input that tasks read. They follow from the inputs, and never from the number of workers."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from train_io.storage import is_local
from wdsprep.execution.tasks import Task
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import cut_into_parts
from wdsprep.sources.types import InputFile, Inputs, Part

MIN_UNIT_BYTES = 4 << 20
MAX_UNIT_BYTES = 128 << 20
MAX_FILES_A_UNIT = 256
ROW_BITS = 36  # A record's place in source order is its unit's number, and then this many bits for its row.


class LongDocument(msgspec.Struct, frozen=True):
    """What each unit of a long document knows of the whole."""

    first_unit: int
    is_last_unit: bool
    digest: bytes  # Zeros where the recipe does not need it.
    drop_reason: str | None


class Read(Task, frozen=True):
    source: str
    number: int
    file_number: int  # Of its first part, in its source.
    parts: list[Part]
    quota: dict[str, int] | None = None  # It may stop when it has this much for each split.
    long: LongDocument | None = None

    def identity(self) -> Any:
        # Without URLs, which differ between runs if they are signed.
        return self.source, self.number, self.file_number, [(part.start, part.end) for part in self.parts], self.quota

    def weight(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def first_place(self) -> int:
        return self.number << ROW_BITS


def input_bytes(inputs: Mapping[str, Inputs]) -> int:
    return sum(file.size for found in inputs.values() for file in found.files)


def unit_bytes(inputs: Mapping[str, Inputs]) -> int:
    """Small enough to keep many cores busy, and for large inputs large enough to keep the tasks few."""
    return min(max(input_bytes(inputs) // 256, MIN_UNIT_BYTES), MAX_UNIT_BYTES)


def parts_by_file(recipe: Recipe, name: str, files: list[InputFile], size: int) -> Iterator[list[Part]]:
    """Files are opened only as they are needed, so that a trial of a huge source is quick."""
    source = recipe.sources[name]
    if source.document == "file" and (recipe.embed or recipe.keep):
        size = 1 << 62  # They need the whole text in one row.
    if is_local(files[0].url if files else ""):
        yield from (cut_into_parts(source, file, size) for file in files)
        return
    start = 0
    while start < len(files):
        batch = files[start : start + min(start + 1, 16)]
        with ThreadPoolExecutor(len(batch)) as threads:
            parts = list(threads.map(lambda file: cut_into_parts(source, file, size), batch))
        yield from parts
        start += len(batch)
