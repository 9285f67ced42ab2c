"""What a format's reader is given."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from train_io.arithmetic import ceil_div
from train_io.errors import redact
from wdsprep.recipe.schema import Source
from wdsprep.sources import limits
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.compression import decompressed
from wdsprep.sources.formats.encodings import UTF8, to_utf8
from wdsprep.sources.types import InputFile


@dataclass(frozen=True)
class SniffedFile:
    """An input file, with what its name and its first bytes have shown."""

    source: Source
    file: InputFile
    format: str  # A key of FORMATS.
    compression: str | None
    encoding: str = UTF8
    mark_bytes: int = 0  # The length of its byte-order mark.
    stored: bytes | None = None  # All the bytes of a small file, which is then not opened again.
    document: str = "line"  # In a text file.

    @property
    def name(self) -> str:
        """Safe to show."""
        return redact(self.file.url)

    @property
    def seekable(self) -> bool:
        """Whether its text can be read from any stored offset."""
        return self.compression is None and self.encoding == UTF8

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

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """The whole text as UTF-8, without its byte-order mark."""
        size = size or limits.BLOCK_BYTES
        if self.stored is not None and not self.compression and len(self.stored) <= size:
            yield from to_utf8([self.stored[self.mark_bytes :]], self.encoding, self.file.url)
            return
        with self.open() as stream:
            stream.read(self.mark_bytes)
            yield from to_utf8(iter(lambda: stream.read(size), b""), self.encoding, self.name)


def open_unless_held(source: Source, file: InputFile, stored: bytes | None) -> AbstractContextManager[BinaryIO]:
    return open_stored(source, file) if stored is None else io.BytesIO(stored)
