"""Reading a part of a text file as whole lines, and numbering those lines."""

import codecs
import functools
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from wdsprep.sources import limits
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import Lines, Locator
from wdsprep.sources.types import InputFile, Part

LINE_END = re.compile(rb"[\r\n](?!(?<=\r)\n)")
_SEARCH_BYTES, _LONGEST_BOUNDARY = 1 << 16, 256
_WORTH_NUMPY_BYTES = 1 << 12


def part_starts(sniffed: SniffedFile, part_bytes: int) -> list[int]:
    return sniffed.even_starts(part_bytes) if sniffed.seekable else []


def read_lines(sniffed: SniffedFile, part: Part, boundary: re.Pattern[bytes] = LINE_END) -> Iterator[Lines]:
    """The part's lines, some at a time. Each ends in "\\n", whatever it ends with in the file."""
    count_earlier = functools.partial(lines_before, sniffed, part, boundary)
    first = 1
    for text in whole_lines(unix_line_ends(part_text(sniffed, part, boundary))):
        if text is not None and not text.endswith(b"\n"):
            text += b"\n"
        end = first + (1 if text is None else _count_line_feeds(text))
        yield Lines(text, Locator(sniffed.name, range(first, end), count_earlier=count_earlier))
        first = end


def part_text(sniffed: SniffedFile, part: Part, boundary: re.Pattern[bytes]) -> Iterator[bytes]:
    """The UTF-8 from the first `boundary` after the part's start to the first after its end.

    Neighbouring parts find the same boundary between them, so nothing is lost or doubled.
    """
    if not sniffed.seekable or part.is_whole:
        yield from sniffed.utf8()
        return
    with open_stored(sniffed.source, sniffed.file, part.end) as stream:
        start = _text_start(stream, part, boundary)
        if start is not None:
            yield from _read_range(stream, start, part.end)
            end = _after_boundary(stream, boundary, part.end, part.file.size) or part.file.size
            yield from _read_range(stream, max(start, part.end), end)


def _text_start(stream: BinaryIO, part: Part, boundary: re.Pattern[bytes]) -> int | None:
    """None if one row covers the part, so that an earlier part reads it."""
    if part.start == 0:
        return len(codecs.BOM_UTF8) if stream.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
    return _after_boundary(stream, boundary, part.start, part.end)


def _after_boundary(stream: BinaryIO, boundary: re.Pattern[bytes], start: int, end: int) -> int | None:
    """Where the first boundary ends that begins from `start` up to `end`."""
    for position in range(start, end, _SEARCH_BYTES):
        stream.seek(position)
        found = boundary.search(stream.read(_SEARCH_BYTES + _LONGEST_BOUNDARY))
        if found and found.start() < min(_SEARCH_BYTES, end - position):
            return position + found.end()
    return None


def _read_range(stream: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    stream.seek(start)
    for position in range(start, end, limits.READ_BYTES):
        yield stream.read(min(limits.READ_BYTES, end - position))


def lines_before(sniffed: SniffedFile, part: Part, boundary: re.Pattern[bytes]) -> int:
    """Those before `part_text`. They are counted from the nearest part that this process has counted up to."""
    counted = _counted(sniffed.file, boundary)
    if part.start not in counted:
        offset, count = counted[max(start for start in counted if start < part.start)]
        with open_stored(sniffed.source, sniffed.file, part.start) as stream:
            end = _text_start(stream, part, boundary) or offset
            count += sum(map(_count_line_feeds, unix_line_ends(_read_range(stream, offset, end))))
        counted[part.start] = end, count
    return counted[part.start][1]


@functools.lru_cache(maxsize=64)
def _counted(file: InputFile, boundary: re.Pattern[bytes]) -> dict[int, tuple[int, int]]:
    """By a part's start: the offset of its text, and the lines before that."""
    return {0: (0, 0)}


def _count_line_feeds(text: bytes) -> int:
    if len(text) < _WORTH_NUMPY_BYTES:
        return text.count(b"\n")
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def with_whole_line_ends(reads: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, with no CRLF split between two reads."""
    held = b""
    for text in reads:
        text, held = held + text, b""
        if text.endswith(b"\r"):
            text, held = text[:-1], b"\r"
        yield text
    if held:
        yield held


def unix_line_ends(reads: Iterable[bytes]) -> Iterator[bytes]:
    for text in with_whole_line_ends(reads):
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def whole_lines(reads: Iterable[bytes]) -> Iterator[bytes | None]:
    """The same bytes, divided only after line ends, and None in place of a line over the limit.

    No read may end inside a CRLF.
    """
    held: list[bytes] = []  # The start of a line.
    line_bytes, is_skipping = 0, False
    for text in reads:
        first_end = LINE_END.search(text) if b"\n" in text or b"\r" in text else None
        line_bytes += len(text[: first_end.end()].rstrip(b"\r\n")) if first_end else len(text)
        if line_bytes > limits.ROW_BYTES and not is_skipping:
            held, is_skipping = [], True
            yield None
        if not first_end:
            if not is_skipping:
                held.append(text)
            continue
        start = first_end.end() if is_skipping else 0
        after_last_feed = text.rfind(b"\n") + 1
        end = text.rfind(b"\r", after_last_feed) + 1 or after_last_feed
        if lines := b"".join([*held, memoryview(text)[start:end]]):
            yield lines
        held, line_bytes, is_skipping = [text[end:]], len(text) - end, False
    if last_line := b"".join(held):
        yield last_line
