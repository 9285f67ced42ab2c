"""Plain text: a document a line, a paragraph or a file."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from wdsprep.errors import WdsprepError
from wdsprep.sources import limits, strings
from wdsprep.sources.formats.lines import LINE_END, lines_before, part_text, read_lines, unix_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile, encoding_fault
from wdsprep.sources.rows import Locator, RowBatch
from wdsprep.sources.types import Part

_PARAGRAPH_END = re.compile(LINE_END.pattern + rb"[ \t]{0,200}\r?" + LINE_END.pattern)
_CHARACTER_END = re.compile(rb"(?s).(?![\x80-\xbf])(?!(?<=\r)\n)")  # A CRLF counts as one.
_TOO_LONG = f"{limits.TOO_LONG}. A text of any size needs document: file, and no map, clean or template"
_HEADER = RowBatch.header({"text": pa.large_string()})


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    yield _HEADER
    yield from {"line": _lines, "paragraph": _paragraphs, "file": _file}[sniffed.document](sniffed, part)


def part_starts(sniffed: SniffedFile, part_bytes: int) -> list[int]:
    return sniffed.even_starts(part_bytes) if sniffed.seekable and sniffed.document != "file" else []


def _rows(sniffed: SniffedFile, texts: list[bytes], locate: Locator) -> RowBatch:
    faults = {}
    if encoding_fault(b"\n".join(texts), sniffed.encoding):
        faults = {row: fault for row, text in enumerate(texts) if (fault := encoding_fault(text, sniffed.encoding))}
        texts = [b"" if row in faults else text for row, text in enumerate(texts)]
    column = strings.from_bytes(texts)
    return RowBatch({"text": column}, len(texts), locate, column.nbytes, faults)


def _lines(sniffed: SniffedFile, part: Part) -> Iterator[RowBatch]:
    for text, locate in read_lines(sniffed, part):
        yield RowBatch.too_long(locate, _TOO_LONG) if text is None else _rows(sniffed, text.split(b"\n")[:-1], locate)


def _paragraphs(sniffed: SniffedFile, part: Part) -> Iterator[RowBatch]:
    held: list[bytes] = []  # The lines of the current paragraph.
    held_bytes, first_line = 0, 1
    most_bytes = limits.ROW_BYTES + 1  # Its last line's end is counted, and not kept.
    for text, locate in read_lines(sniffed, part, _PARAGRAPH_END):
        paragraphs, first_lines = [], []
        lines = [None] if text is None else text.split(b"\n")[:-1]
        for number, line in zip(locate.places, lines, strict=True):
            if line is not None and not line.strip():
                if held:
                    paragraphs.append(b"\n".join(held))
                    first_lines.append(first_line)
                held, held_bytes, first_line = [], 0, number + 1
            elif held_bytes <= most_bytes:  # Or else the paragraph has been refused.
                held_bytes += most_bytes + 1 if line is None else len(line) + 1
                held.append(line or b"")
                if held_bytes > most_bytes:
                    yield _rows(sniffed, paragraphs, replace(locate, places=first_lines))
                    yield RowBatch.too_long(replace(locate, places=[first_line]), _TOO_LONG)
                    held, paragraphs, first_lines = [], [], []
        yield _rows(sniffed, paragraphs, replace(locate, places=first_lines))
    if held:
        yield _rows(sniffed, [b"\n".join(held)], replace(locate, places=[first_line]))


def _file(sniffed: SniffedFile, part: Part) -> Iterator[RowBatch]:
    text = bytearray()
    for more in unix_line_ends(sniffed.utf8()):
        text += more
        if len(text) > limits.ROW_BYTES:
            yield RowBatch.too_long(Locator(sniffed.name, [1]), _TOO_LONG)
            return
    line = 1  # Or that of the first bad byte.
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
    yield _rows(sniffed, [bytes(text)], Locator(sniffed.name, [line]))


def read_long(sniffed: SniffedFile, part: Part) -> Iterator[str]:
    """A part of one document that is too long to hold, some at a time."""
    line = 1
    try:
        for text in codecs.iterdecode(unix_line_ends(part_text(sniffed, part, _CHARACTER_END)), "utf-8"):
            yield text
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += lines_before(sniffed, part, _CHARACTER_END) + error.object.count(b"\n", 0, error.start)
        raise WdsprepError(f"{sniffed.name}:{line}: {encoding_fault(error.object, sniffed.encoding)}") from None
