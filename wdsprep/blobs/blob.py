"""A blob, where it lies, and what a kind of field says of its blobs."""

from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import pyarrow as pa
import xxhash

from wdsprep.recipe.schema import KeptSection

HELD_BYTES = 1 << 10  # To fetch so few again would cost more than to carry them along.


class Location(NamedTuple):
    """Where bytes can be read again by range."""

    url: str
    offset: int


class LocatedBytes(bytes):
    """Bytes that know where they were read. A map function can pass them on, and what it makes of them is plain."""

    location: Location | None


class OversizedMember:
    """In place of the bytes of a tar's member that were too many to read. Whatever uses it makes a bad row."""


class Blob(msgspec.Struct, frozen=True):
    """Bytes that are fit to be stored. It holds them only if it has no location."""

    data: bytes
    location: Location | None
    size: int
    digest: bytes  # 128 bits of its bytes.
    detail: Any = None  # What its check has found out, such as an image's size.

    @classmethod
    def of(cls, data: bytes, location: Location | None = None, detail: Any = None) -> Self:
        location = location if len(data) > HELD_BYTES else None
        return cls(b"" if location else data, location, len(data), xxhash.xxh3_128_digest(data), detail)


RowBlobs = list[Blob]  # What one template gives for one row. A dropped row has none.


class BadBlobError(Exception):
    """The message completes a sentence about the blob, as in "is empty"."""


class BlobSection(KeptSection):
    """An entry of `keep` whose template gives a path, a tar's member or a column's value, which becomes a blob."""

    holds_blobs, is_cleaned, may_be_grouped = True, False, False
    noun: ClassVar[str] = "file"  # As messages call a blob.
    takes_lists: ClassVar[bool] = False  # Then a text in square brackets is JSON, and no path.
    holds_several: ClassVar[bool] = False  # Each item of a list is a blob.

    def checked(self, data: bytes, location: Location | None) -> Blob:
        """The blob to store for a file's bytes. If it has other bytes, it must have no location."""
        return Blob.of(data, location)

    def from_value(self, value: Any) -> Blob:
        """The blob for a value that is neither bytes nor a path."""
        raise BadBlobError(f"is of the type {type(value).__name__}. Give the bytes of a file, or its path")

    def from_column(self, column: pa.Array) -> list[Any] | None:
        """Each row's value, where there is a better way to it than through Python's lists."""
        return None
