"""Cutting a file into parts that can be read alone."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

from train_io.storage import is_local
from wdsprep.recipe.schema import Source
from wdsprep.sources.formats import columnar
from wdsprep.sources.formats.sniffing import Content, sniff
from wdsprep.sources.formats.tokens import token_layout
from wdsprep.sources.types import InputFile, Part


def cut_into_parts(source: Source, file: InputFile, size: int) -> list[Part]:
    """Parts of about `size` stored bytes, which together hold each row of the file once, in order."""
    if source.tokens:
        layout = token_layout(source, file)
        step = max(size // layout.dtype.itemsize, 1) * layout.dtype.itemsize
        return _between(file, range(layout.offset + step, file.size, step), long=True)
    may_be_long = source.document == "file" and not source.map and not source.clean and _is_plain_text(source)
    if file.size <= size and not may_be_long:  # This spares small files a read.
        return [Part.whole(file)]
    content = sniff(source, file)
    count = -(-file.size // size) if file.ranges else 1
    even = [file.size * index // count for index in range(1, count)]
    if content.format == "text" and source.document == "file":
        long = may_be_long and _is_longer(content, size)
        return _between(file, even if long and content.seekable else [], long=long)
    if content.format in ("jsonl", "text") and content.seekable:
        return _between(file, even)
    if content.format == "arrow" and is_local(file.url):  # Passing over batches is free only in a mapped file.
        return _between(file, even)
    if content.format == "parquet" and file.ranges:
        starts = [0]
        for position in columnar.row_group_positions(content):
            if position - starts[-1] >= size:
                starts.append(position)
        return _between(file, starts[1:])
    return [Part.whole(file)]


def _is_plain_text(source: Source) -> bool:
    return source.templates == {"text": "{text}"}


def _is_longer(content: Content, size: int) -> bool:
    if not content.compression:
        return content.file.size > size
    return any(total > size for total in accumulate(map(len, content.chunks())))


def _between(file: InputFile, cuts: Iterable[int], *, long: bool = False) -> list[Part]:
    return [Part(file, start, end, end - start, long) for start, end in pairwise([0, *cuts, file.size])]
