"""What a format's reader is given: a file's bytes, decompressed, and its text as UTF-8."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from train_io.arithmetic import ceil_div
from train_io.errors import redact
from wdsprep.errors import WdsprepError
from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.compression import decompressed
from wdsprep.sources.types import InputFile

_UTF8 = ("utf-8", "utf-8-sig")
_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
# What cannot be decoded becomes 0xff, which is never UTF-8. So it makes one bad row, and the rest is still read.
codecs.register_error("wdsprep-spoil", lambda error: ("\udcff", error.end))


@dataclass(frozen=True)
class SniffedFile:
    """An input file, with what its name and its first bytes have shown."""

    source: Source
    file: InputFile
    format: str  # A key of FORMATS.
    compression: str | None
    encoding: str = "utf-8"
    stored: bytes | None = None  # All the bytes of a small file, which is then not opened again.
    document: str = "line"  # In a text file.

    @property
    def name(self) -> str:
        """Safe to show."""
        return self.file.name

    @property
    def seekable(self) -> bool:
        """Whether its text can be read from any stored offset."""
        return self.compression is None and self.encoding in _UTF8

    def even_starts(self, part_bytes: int) -> list[int]:
        """The offsets that divide it into equal parts of at most `part_bytes`."""
        count = ceil_div(self.file.size, part_bytes)
        return [self.file.size * index // count for index in range(1, count)]

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Its bytes, decompressed."""
        opened = open_unless_held(self.source, self.file, self.stored)
        with opened as stored, decompressed(stored, self.compression, self.name) as stream:
            yield stream

    def utf8(self) -> Iterator[bytes]:
        """The whole text, some at a time, without its byte-order mark."""
        with self.open() as stream:
            yield from as_utf8(iter(lambda: stream.read(limits.READ_BYTES), b""), self.encoding, self.file.url)


def open_unless_held(source: Source, file: InputFile, stored: bytes | None) -> AbstractContextManager[BinaryIO]:
    return open_stored(source, file) if stored is None else io.BytesIO(stored)


def encoding_of(head: bytes, source: Source) -> str:
    """For a file that starts with `head`. A byte-order mark outranks the source's setting."""
    shown = json.detect_encoding(head)
    return shown if shown in _WITH_A_MARK else source.encoding or shown


def as_utf8(reads: Iterable[bytes], encoding: str, url: str) -> Iterator[bytes]:
    """Bytes that the encoding does not allow stay invalid, for `encoding_fault` to find in their row."""
    if encoding in _UTF8:  # Tokenizers take UTF-8, so decoding it would only cost time.
        reads = iter(reads)
        yield next(reads, b"").removeprefix(codecs.BOM_UTF8)
        yield from reads
        return
    try:
        for text in codecs.iterdecode(reads, encoding, "wdsprep-spoil"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise WdsprepError(
            f"{redact(url)} cannot be read as {encoding}: {error}. Correct the source's encoding, e.g. to utf-16-le"
        ) from error


def encoding_fault(utf8: bytes, encoding: str) -> str | None:
    """What is wrong with the bytes of a row from a file with that encoding, if anything."""
    try:
        utf8.decode()
    except UnicodeDecodeError as error:
        near = utf8[max(error.start - 20, 0) : error.end + 20].decode(errors="replace").strip()
        if encoding not in _UTF8:
            return f"{near!r} is not valid {encoding}. The file is damaged, or its source needs another encoding"
        if error.reason == "unexpected end of data" and not utf8[: error.start].isascii():
            return f"{near!r} ends within a character. The file is cut short, or its source needs an encoding"
        return (
            f"the byte 0x{utf8[error.start]:02x} in {near!r} is not UTF-8. If the file has a legacy encoding, "
            "add it to the source, as in encoding: cp1252 (Windows, Western Europe)"
        )
    return None
