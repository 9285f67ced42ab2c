"""An image that a source has given, and what may be wrong with it."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, NamedTuple, Self, cast

import xxhash

if TYPE_CHECKING:
    from PIL import ImageFile

MAX_PIXELS = 80 * 10**6  # 320 MB once decoded.
MAX_SIDE = 65_535  # The most that a JPEG holds. Resizing takes memory by the side, however few the pixels.
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_RIFF_HEADER = struct.Struct("<4sI4s")  # "RIFF", the size of what follows it, and the kind of content.


class Location(NamedTuple):
    """Where bytes can be read again by range."""

    url: str
    offset: int


class LocatedBytes(bytes):
    """Bytes that know where they were read. A map function can pass them on, and what it makes of them is plain."""

    location: Location | None


class FoundImage(NamedTuple):
    """It has passed `check_image`, and holds its bytes only if it has no location."""

    data: bytes
    location: Location | None
    size: int
    digest: bytes  # 128 bits of its bytes.
    longer_side: int = 0

    @classmethod
    def checked(cls, data: bytes, location: Location | None) -> Self:
        longer_side = max(check_image(data))
        return cls(b"" if location else data, location, len(data), xxhash.xxh3_128_digest(data), longer_side)


NO_IMAGE = FoundImage(b"", None, 0, bytes(16))  # In the place of a dropped row's.


class BadImageError(Exception):
    """The message completes a sentence about the image, as in "is empty"."""


def check_image(data: bytes) -> tuple[int, int]:
    """The width and height of a JPEG, PNG or WebP that decodes, and has few enough pixels. Others are an error."""
    image = open_image(data)
    size = image.size
    # An end mark within the header is its thumbnail's.
    if data.startswith(_JPEG_START) and data.rfind(_JPEG_END) < cast(IO[bytes], image.fp).tell():
        raise BadImageError(f"is a JPEG that is cut short after {len(data):,} bytes")
    with explaining_damage():
        if image.format == "PNG":
            open_image(data).verify()  # Every chunk's checksum, up to the last chunk.
        # A JPEG decodes faster in grey at an eighth of its size, and meets the same faults.
        image.draft("L", (1, 1))
        image.load()
    return size


def open_image(data: bytes) -> "ImageFile.ImageFile":
    """Reads only the header."""
    decoder = _decoder_for(data)
    with explaining_damage():
        image = decoder(io.BytesIO(data))
    require_few_pixels(*image.size)
    return image


def require_few_pixels(width: int, height: int, when: str = "") -> None:
    if width * height > MAX_PIXELS:
        raise BadImageError(f"has {width:,} x {height:,} pixels{when}, over the limit of {MAX_PIXELS // 10**6} million")
    if max(width, height) > MAX_SIDE:
        raise BadImageError(f"has {width:,} x {height:,} pixels{when}, over the limit of {MAX_SIDE:,} a side")


def _decoder_for(data: bytes) -> "type[ImageFile.ImageFile]":
    from PIL import JpegImagePlugin, PngImagePlugin, WebPImagePlugin  # Here, as a write of text needs none of it.

    if not data:
        raise BadImageError("is empty")
    if data.startswith(_JPEG_START):
        return JpegImagePlugin.JpegImageFile
    if data.startswith(_PNG_START):
        return PngImagePlugin.PngImageFile
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        if len(data) < 8 + _RIFF_HEADER.unpack_from(data)[1]:
            raise BadImageError(f"is a WebP that is cut short after {len(data):,} bytes")
        return WebPImagePlugin.WebPImageFile
    raise BadImageError(f"is no JPEG, PNG or WebP, as it starts with {bytes(data[:16])!r}")


@contextmanager
def explaining_damage() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of odd metadata, which the web is full of.
            yield
    except (BadImageError, MemoryError):
        raise
    except Exception as error:  # Pillow raises a dozen kinds.
        raise BadImageError(f"is cut short or damaged ({error})") from None
