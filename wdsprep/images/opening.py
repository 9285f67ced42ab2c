"""Opening an image, and saying what is wrong with one. Pillow is imported late, as a write of text needs none of it."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from wdsprep.blobs.blob import BadBlobError

if TYPE_CHECKING:
    from PIL import ImageFile

MAX_PIXELS = 80 * 10**6  # 320 MB once decoded.
MAX_SIDE = 65_535  # The most that a JPEG holds. Resizing takes memory by the side, however few the pixels.
COMMON_EXTENSIONS = ("jpg", "jpeg", "png", "webp")
_EXTENSIONS = (*COMMON_EXTENSIONS, "avif", "bmp", "gif", "jp2", "pbm", "pgm", "ppm", "tga", "tif", "tiff")
_JPEG_START = b"\xff\xd8\xff"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_RIFF_HEADER = struct.Struct("<4sI4s")  # "RIFF", the size of what follows it, and the kind of content.
_PROGRAMS = ("EPS", "IPTC")  # Pillow has Ghostscript run an EPS file, and an IPTC file can hold one.


def has_image_extension(suffix: str) -> bool:
    """For a member's suffix, such as "jpg" or "depth.png"."""
    return suffix.rpartition(".")[2] in _EXTENSIONS


def is_common_format(data: bytes) -> bool:
    """Whether it starts as a JPEG, PNG or WebP does, which every reader decodes."""
    return data.startswith((_JPEG_START, _PNG_START)) or _is_webp(data)


def _is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data[8:12] == b"WEBP"


def open_image(data: bytes) -> "ImageFile.ImageFile":
    """Reads only the header."""
    if not data:
        raise BadBlobError("is empty")
    with explaining_damage():
        image = _open_common(data) if is_common_format(data) else _open_other(data)
    require_few_pixels(*image.size)
    return image


def require_few_pixels(width: int, height: int, when: str = "") -> None:
    if width * height > MAX_PIXELS:
        raise BadBlobError(f"has {width:,} x {height:,} pixels{when}, over the limit of {MAX_PIXELS // 10**6} million")
    if max(width, height) > MAX_SIDE:
        raise BadBlobError(f"has {width:,} x {height:,} pixels{when}, over the limit of {MAX_SIDE:,} a side")


def _open_common(data: bytes) -> "ImageFile.ImageFile":
    """With its own decoder, which says what is damaged, where `Image.open` would only know no such format."""
    from PIL import JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    if data.startswith(_JPEG_START):
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    if data.startswith(_PNG_START):
        return PngImagePlugin.PngImageFile(io.BytesIO(data))
    if len(data) < 8 + _RIFF_HEADER.unpack_from(data)[1]:
        raise BadBlobError(f"is a WebP that is cut short after {len(data):,} bytes")
    return WebPImagePlugin.WebPImageFile(io.BytesIO(data))


def _open_other(data: bytes) -> "ImageFile.ImageFile":
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in _PROGRAMS])
    except UnidentifiedImageError:
        raise BadBlobError(f"is no image that Pillow decodes, as it starts with {bytes(data[:16])!r}") from None
    except Image.DecompressionBombError:
        raise BadBlobError(f"has more pixels than the limit of {MAX_PIXELS // 10**6} million") from None


@contextmanager
def explaining_damage() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of odd metadata, which the web is full of.
            yield
    except (BadBlobError, MemoryError):
        raise
    except Exception as error:  # Pillow raises a dozen kinds.
        raise BadBlobError(f"is cut short or damaged ({error})") from None
