"""Reading a part of a text file as blocks of whole lines, and numbering those lines."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

from wdsprep.sources import limits
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.types import InputFile, Part

# A cut moves forwards to the end of the first match. Both neighbours find the same one, so no row is lost or doubled.
LINE_END = re.compile(rb"[\r\n](?!(?<=\r)\n)")
PARAGRAPH_END = re.compile(LINE_END.pattern + rb"[ \t]{0,200}\r?" + LINE_END.pattern)
_SEARCH_BYTES, _LONGEST_MATCH = 1 << 16, 256


def part_starts(sniffed: SniffedFile, part_bytes: int) -> list[int]:
    return sniffed.even_starts(part_bytes) if sniffed.seekable else []


class PartText:
    """The text of a part, from the first `boundary` after its start to the first after its end."""

    def __init__(self, sniffed: SniffedFile, part: Part, boundary: re.Pattern[bytes] = LINE_END) -> None:
        self._sniffed, self._part, self._boundary = sniffed, part, boundary
        self._start = 0  # The offset of its text in the file, once that has been found.

    def blocks(self) -> Iterator[bytes | None]:
        """Blocks of whole lines that end in "\\n", and None in place of a line over the limit."""
        return line_blocks(unix_line_ends(self._chunks()))

    def _chunks(self) -> Iterator[bytes]:
        sniffed, part = self._sniffed, self._part
        if not sniffed.seekable:
            yield from sniffed.chunks()
            return
        with open_stored(sniffed.source, sniffed.file, part.end) as stream:
            start = sniffed.mark_bytes
            if part.start:
                start = part.start
                for chunk in self._until_boundary(stream, part.start):
                    start += len(chunk)
                    if start > part.end + _LONGEST_MATCH:  # One row covers this part, and an earlier part reads it.
                        return
            self._start = start
            yield from read_range(stream, start, part.end)
            position = part.end
            for chunk in self._until_boundary(stream, part.end):
                yield chunk[max(start - position, 0) :]
                position += len(chunk)

    def _until_boundary(self, stream: BinaryIO, position: int) -> Iterator[bytes]:
        while True:
            stream.seek(position)
            data = stream.read(_SEARCH_BYTES + _LONGEST_MATCH)
            found = self._boundary.search(data)
            if found and found.start() < _SEARCH_BYTES:
                yield data[: found.end()]
                return
            if not data:
                return
            yield data[:_SEARCH_BYTES]
            position += _SEARCH_BYTES

    def locator(self, first: int, lines: Sequence[int]) -> Callable[[int], str]:
        """For rows that lie `lines` past the line `first` of this text. Both count from 0."""
        return lambda row: f"{self._sniffed.name}:{self._lines_before + first + lines[row] + 1}"

    @functools.cached_property
    def _lines_before(self) -> int:
        return lines_before(self._sniffed, self._start)


def line_end(data: bytes, position: int) -> int:
    """Where the next line starts."""
    return found.end() if (found := LINE_END.search(data, position)) else len(data)


def read_range(stream: BinaryIO, start: int, end: int, size: int | None = None) -> Iterator[bytes]:
    size = size or limits.BLOCK_BYTES
    stream.seek(start)
    for position in range(start, end, size):
        yield stream.read(min(size, end - position))


def lines_before(sniffed: SniffedFile, offset: int) -> int:
    """Counted only when a message needs it, and from the nearest offset that this process has counted up to."""
    known = _counted(sniffed.file)
    if offset not in known:
        start = max(position for position in known if position < offset)
        with open_stored(sniffed.source, sniffed.file, offset) as stream:
            chunks = unix_line_ends(read_range(stream, start, offset))
            known[offset] = known[start] + sum(chunk.count(b"\n") for chunk in chunks)
    return known[offset]


@functools.lru_cache(maxsize=64)
def _counted(file: InputFile) -> dict[int, int]:
    return {0: 0}


def whole_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, with no CRLF split between chunks."""
    held = b""
    for chunk in chunks:
        chunk, held = held + chunk, b""
        if chunk.endswith(b"\r"):
            chunk, held = chunk[:-1], b"\r"
        yield chunk
    yield held


def unix_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in whole_line_ends(chunks):
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def line_blocks(chunks: Iterable[bytes]) -> Iterator[bytes | None]:
    """Blocks of whole lines, and None in place of a line over the limit. No chunk may end inside a CRLF."""
    held: list[bytes] = []
    line_bytes, skipping = 0, False  # Of the unfinished line.
    for chunk in chunks:
        first_end = LINE_END.search(chunk) if b"\n" in chunk or b"\r" in chunk else None
        line_bytes += len(chunk[: first_end.end()].rstrip(b"\r\n")) if first_end else len(chunk)
        if line_bytes > limits.ROW_BYTES and not skipping:
            held, skipping = [], True
            yield None
        if not first_end:
            if not skipping:
                held.append(chunk)
            continue
        after_last_lf = chunk.rfind(b"\n") + 1
        last_end = chunk.rfind(b"\r", after_last_lf) + 1 or after_last_lf
        if block := b"".join([*held, memoryview(chunk)[first_end.end() if skipping else 0 : last_end]]):
            yield block
        held, line_bytes, skipping = [chunk[last_end:]], len(chunk) - last_end, False
    if block := b"".join(held):
        yield block
