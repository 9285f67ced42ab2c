"""Plain text: a document a line, a paragraph or a file."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources import arrays, limits
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.encodings import encoding_fault, is_utf8
from wdsprep.sources.formats.lines import PARAGRAPH_END, Stretch, line_blocks, lines_before, read_range, unix_line_ends
from wdsprep.sources.formats.sniffing import Content, sniff
from wdsprep.sources.rows import Rows
from wdsprep.sources.types import Part

_TEXT_CHUNK_BYTES = 1 << 20
_TOO_LONG = f"{limits.TOO_LONG}. A text of any size needs document: file, and no map, clean or template"


def read(content: Content, part: Part, survey: bool) -> Iterator[Rows]:
    if survey:
        return iter([_rows(content, [], str)])
    return {"line": _lines, "paragraph": _paragraphs, "file": _file}[content.source.document](content, part)


def _rows(content: Content, texts: list[bytes], locate: Callable[[int], str]) -> Rows:
    faults = {}
    if not is_utf8(b"\n".join(texts)):
        faults = {row: fault for row, text in enumerate(texts) if (fault := encoding_fault(text, content.encoding))}
        texts = [b"" if row in faults else text for row, text in enumerate(texts)]
    column = arrays.from_bytes(texts)
    return Rows({"text": column}, len(texts), locate, column.nbytes, faults)


def _too_long(locate: Callable[[int], str]) -> Rows:
    return Rows({"text": arrays.from_bytes([b""])}, 1, locate, limits.ROW_BYTES, {0: _TOO_LONG})


def _split_lines(stretch: Stretch) -> Iterator[list[bytes] | None]:
    for block in line_blocks(unix_line_ends(stretch.chunks())):
        yield None if block is None else block.removesuffix(b"\n").split(b"\n")


def _lines(content: Content, part: Part) -> Iterator[Rows]:
    stretch, first = Stretch(content, part), 0
    for lines in _split_lines(stretch):
        numbers = range(1 if lines is None else len(lines))
        locate = stretch.locator(first, numbers)
        yield _too_long(locate) if lines is None else _rows(content, lines, locate)
        first += len(numbers)


def _paragraphs(content: Content, part: Part) -> Iterator[Rows]:
    stretch = Stretch(content, part, PARAGRAPH_END)
    held: list[bytes] = []
    number = start = length = 0
    for lines in _split_lines(stretch):
        texts, starts = [], []
        batch: Sequence[bytes | None] = [None] if lines is None else lines
        for line in batch:
            if line is not None and not line.strip():
                if held:
                    texts.append(b"\n".join(held))
                    starts.append(start)
                held, length, start = [], 0, number + 1
            elif length <= limits.ROW_BYTES + 1:  # Or else the paragraph has been refused.
                length += limits.ROW_BYTES + 2 if line is None else len(line) + 1
                held.append(line or b"")
                if length > limits.ROW_BYTES + 1:
                    yield _rows(content, texts, stretch.locator(0, starts))
                    yield _too_long(stretch.locator(0, [start]))
                    held, texts, starts = [], [], []
            number += 1
        yield _rows(content, texts, stretch.locator(0, starts))
    if held:
        yield _rows(content, [b"\n".join(held)], stretch.locator(0, [start]))


def _file(content: Content, part: Part) -> Iterator[Rows]:
    text = bytearray()
    for chunk in unix_line_ends(content.chunks()):
        text += chunk
        if len(text) > limits.ROW_BYTES:
            yield _too_long(lambda _: f"{content.name}:1")
            return
    line = 1
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
    yield _rows(content, [bytes(text)], lambda _: f"{content.name}:{line}")


def read_text(source: Source, part: Part) -> Iterator[str]:
    """The text of a long part, in chunks, with "\\n" for line ends. Neighbouring parts join to the whole text."""
    if part.start >= part.end:
        return
    content = sniff(source, part.file)
    if not content.seekable:
        yield from _decode(content, content.chunks(_TEXT_CHUNK_BYTES), 0)
        return
    with open_stored(source, part.file, part.end) as stream:
        start, end = (max(_character_start(stream, offset), content.mark) for offset in (part.start, part.end))
        yield from _decode(content, read_range(stream, start, end, _TEXT_CHUNK_BYTES), start)


def _character_start(stream: BinaryIO, offset: int) -> int:
    """The first offset from `offset` on that is inside neither a character nor a CRLF."""
    if offset == 0:
        return 0
    stream.seek(offset - 1)
    around = stream.read(4)
    if around.startswith(b"\r\n"):
        return offset + 1
    return offset + len(around[1:]) - len(around[1:].lstrip(bytes(range(0x80, 0xC0))))


def _decode(content: Content, chunks: Iterator[bytes], offset: int) -> Iterator[str]:
    decoder, lines = codecs.getincrementaldecoder("utf-8")(), 0
    try:
        for chunk in unix_line_ends(chunks):
            for start in range(0, len(chunk), _TEXT_CHUNK_BYTES):
                if text := decoder.decode(chunk[start : start + _TEXT_CHUNK_BYTES]):
                    yield text
                lines += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line = lines_before(content, offset) + lines + error.object.count(b"\n", 0, error.start) + 1
        raise WdsprepError(f"{content.name}:{line}: {encoding_fault(error.object, content.encoding)}") from None
