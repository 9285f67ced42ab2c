"""Dividing a file into parts that can be read alone, and reading the rows of one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.find.access import read_small
from wdsprep.sources.formats.compression import compression_of
from wdsprep.sources.formats.registry import FORMATS
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.formats.sniffing import document_of, sniff
from wdsprep.sources.formats.stored_parts import read_part
from wdsprep.sources.formats.text import read_long
from wdsprep.sources.formats.tokens import token_layout
from wdsprep.sources.rows import Lines, RowBatch
from wdsprep.sources.types import InputFile, Part
from wdsprep.storage.folder import Folder


def divide_into_parts(source: Source, file: InputFile, size: int) -> list[Part]:
    """Parts of about `size` stored bytes, which together hold each row of the file once, in order."""
    if source.format == "file":
        return [Part.whole(file)]
    if source.tokens:
        layout = token_layout(source, file)
        step = max(size // layout.dtype.itemsize, 1) * layout.dtype.itemsize
        return _parts(file, range(layout.offset + step, file.size, step), long=True)
    is_plain = not source.map and not source.clean and source.templates == {"text": "{text}"}
    may_be_long = document_of(source, file.url) == "file" and is_plain
    is_small = file.size <= size and not (may_be_long and _may_be_compressed(source, file))
    if is_small or not (sniffed := sniff(source, file)):  # A small file is spared the sniffing.
        return [Part.whole(file)]
    if may_be_long and sniffed.format == "text" and _is_longer(sniffed, size):
        return _parts(file, sniffed.even_starts(size) if sniffed.seekable and file.ranges else [], long=True)
    part_starts = FORMATS[sniffed.format].part_starts
    return _parts(file, part_starts(sniffed, size) if part_starts and file.ranges else [])


def read_rows(
    source: Source,
    part: Part,
    paths: Sequence[str] | None,
    scratch: Folder | None = None,
    may_use_arrow: bool = False,
) -> Iterator[RowBatch]:
    """The rows of a part, with at least the columns that `paths` need, or with all for None.

    `scratch` holds the parts that were cut from their file. Arrow's JSON parser starts a thread, which spoils a fork.
    """
    if not (sniffed := sniff(source, part.file)):
        return
    format = FORMATS[sniffed.format]
    batches: Any
    if part.stored_as:
        assert scratch is not None
        batches = read_part(scratch, part.stored_as, sniffed.name)
    else:
        batches = format.read(sniffed, part, paths)
    yield from format.parse(sniffed, batches, paths if may_use_arrow else None) if format.parse else batches


def read_unparsed(source: Source, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch | Lines]:
    """The first half of `read_rows`, which only a task that reads the part through can do."""
    if sniffed := sniff(source, part.file):
        yield from FORMATS[sniffed.format].read(sniffed, part, paths)


def read_text(source: Source, part: Part) -> Iterator[str]:
    """The text of a long part, some at a time, with "\\n" for line ends. Neighbouring parts join to the whole text."""
    if part.start < part.end and (sniffed := sniff(source, part.file)):
        yield from read_long(sniffed, part)


def _may_be_compressed(source: Source, file: InputFile) -> bool:
    return file.size > limits.SMALL_FILE_BYTES or compression_of(read_small(source, file)) is not None


def _is_longer(sniffed: SniffedFile, size: int) -> bool:
    if not sniffed.compression:
        return sniffed.file.size > size
    return any(total > size for total in accumulate(map(len, sniffed.utf8())))


def _parts(file: InputFile, starts: Iterable[int], *, long: bool = False) -> list[Part]:
    return [Part(file, start, end, end - start, long) for start, end in pairwise([0, *starts, file.size])]
