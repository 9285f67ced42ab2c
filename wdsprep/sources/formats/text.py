"""Plain text: a document a line, a paragraph or a file."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from wdsprep.sources import limits, strings
from wdsprep.sources.formats.encodings import encoding_fault, is_utf8
from wdsprep.sources.formats.lines import PARAGRAPH_END, LineNumbers, PartText, unix_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import Block, RowBatch
from wdsprep.sources.types import Part

_TOO_LONG = f"{limits.TOO_LONG}. A text of any size needs document: file, and no map, clean or template"
_HEADER = RowBatch.header({"text": pa.large_string()})


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[Block]:
    yield _HEADER
    yield from {"line": _lines, "paragraph": _paragraphs, "file": _file}[sniffed.document](sniffed, part)


def part_starts(sniffed: SniffedFile, part_bytes: int) -> list[int]:
    return sniffed.even_starts(part_bytes) if sniffed.seekable and sniffed.document != "file" else []


def _rows(sniffed: SniffedFile, texts: list[bytes], locate: Callable[[int], str]) -> RowBatch:
    faults = {}
    if not is_utf8(b"\n".join(texts)):
        faults = {row: fault for row, text in enumerate(texts) if (fault := encoding_fault(text, sniffed.encoding))}
        texts = [b"" if row in faults else text for row, text in enumerate(texts)]
    column = strings.from_bytes(texts)
    return RowBatch({"text": column}, len(texts), locate, column.nbytes, faults)


def _lines(sniffed: SniffedFile, part: Part) -> Iterator[Block]:
    return PartText(sniffed, part).unparsed(_split_lines, _TOO_LONG)


def _split_lines(block: bytes, line_count: int, numbers: LineNumbers) -> RowBatch:
    return _rows(numbers.sniffed, block.removesuffix(b"\n").split(b"\n"), numbers.locator(range(line_count)))


def _paragraphs(sniffed: SniffedFile, part: Part) -> Iterator[RowBatch]:
    text = PartText(sniffed, part, PARAGRAPH_END)
    held: list[bytes] = []  # The lines of the current paragraph.
    held_bytes = first_line = line_number = 0
    most_bytes = limits.ROW_BYTES + 1  # Its last line's end is counted, and not kept.
    for block in text.blocks():
        paragraphs, first_lines = [], []
        for line in [None] if block is None else block.removesuffix(b"\n").split(b"\n"):
            line_number += 1
            if line is not None and not line.strip():
                if held:
                    paragraphs.append(b"\n".join(held))
                    first_lines.append(first_line)
                held, held_bytes, first_line = [], 0, line_number
            elif held_bytes <= most_bytes:  # Or else the paragraph has been refused.
                held_bytes += most_bytes + 1 if line is None else len(line) + 1
                held.append(line or b"")
                if held_bytes > most_bytes:
                    yield _rows(sniffed, paragraphs, text.locator(0, first_lines))
                    yield RowBatch.too_long(text.locator(first_line, [0]), _TOO_LONG)
                    held, paragraphs, first_lines = [], [], []
        yield _rows(sniffed, paragraphs, text.locator(0, first_lines))
    if held:
        yield _rows(sniffed, [b"\n".join(held)], text.locator(first_line, [0]))


def _file(sniffed: SniffedFile, part: Part) -> Iterator[RowBatch]:
    text = bytearray()
    for chunk in unix_line_ends(sniffed.chunks()):
        text += chunk
        if len(text) > limits.ROW_BYTES:
            yield RowBatch.too_long(lambda _: f"{sniffed.name}:1", _TOO_LONG)
            return
    line = 1  # Or that of the first bad byte.
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
    yield _rows(sniffed, [bytes(text)], lambda _: f"{sniffed.name}:{line}")
