"""One document that is too long to hold, as a stream of text."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO

from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.encodings import encoding_fault
from wdsprep.sources.formats.lines import lines_before, read_range, unix_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.formats.sniffing import sniff
from wdsprep.sources.types import Part

_TEXT_CHUNK_BYTES = 1 << 20
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # In UTF-8, all but the first byte of a character.


def read_text(source: Source, part: Part) -> Iterator[str]:
    """The text of a long part, in chunks, with "\\n" for line ends. Neighbouring parts join to the whole text."""
    if part.start >= part.end or not (sniffed := sniff(source, part.file)):
        return
    if not sniffed.seekable:
        yield from _decode(sniffed, sniffed.chunks(_TEXT_CHUNK_BYTES), 0)
        return
    with open_stored(source, part.file, part.end) as stream:
        start, end = (max(_character_start(stream, offset), sniffed.mark_bytes) for offset in (part.start, part.end))
        yield from _decode(sniffed, read_range(stream, start, end, _TEXT_CHUNK_BYTES), start)


def _character_start(stream: BinaryIO, offset: int) -> int:
    """The first offset from `offset` on that is inside neither a character nor a CRLF."""
    if offset == 0:
        return 0
    stream.seek(offset - 1)
    before, after = stream.read(1), stream.read(3)
    if before == b"\r" and after.startswith(b"\n"):
        return offset + 1
    return offset + len(after) - len(after.lstrip(_CONTINUATION_BYTES))


def _decode(sniffed: SniffedFile, chunks: Iterator[bytes], offset: int) -> Iterator[str]:
    decoder, lines = codecs.getincrementaldecoder("utf-8")(), 0
    try:
        for chunk in unix_line_ends(chunks):
            for start in range(0, len(chunk), _TEXT_CHUNK_BYTES):
                if text := decoder.decode(chunk[start : start + _TEXT_CHUNK_BYTES]):
                    yield text
                lines += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line = lines_before(sniffed, offset) + lines + error.object.count(b"\n", 0, error.start) + 1
        raise WdsprepError(f"{sniffed.name}:{line}: {encoding_fault(error.object, sniffed.encoding)}") from None
