"""Decoding images. Each function raises BadBlobError for one that cannot be decoded."""

import io
from typing import TYPE_CHECKING

import numpy as np

from wdsprep.blobs.blob import BadBlobError
from wdsprep.images.opening import explaining_damage, open_image

if TYPE_CHECKING:
    from PIL import Image

JPEG_QUALITY = 95
_THUMBNAIL_SIDE, _THUMBNAIL_QUALITY = 128, 80
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_PNG_COMPRESSION = 3  # The default takes three times as long, and saves a tenth.
_ORIENTATION_TAG = 274
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode(data: bytes) -> "Image.Image":
    """Upright and in RGB. What was transparent is white, as in transformers' image processors."""
    with explaining_damage():
        return _on_white(_upright(open_image(data)))


def thumbnail(data: bytes) -> bytes:
    return shrunk(data, _THUMBNAIL_SIDE, _THUMBNAIL_QUALITY)


def shrunk(data: bytes, max_side: int, quality: int = JPEG_QUALITY) -> bytes:
    """An upright JPEG whose longer side is at most `max_side`. What was transparent is white."""
    from PIL import Image

    original, encoded = open_image(data), io.BytesIO()
    scale = min(1, max_side / max(original.size))
    width, height = (max(1, round(scale * side)) for side in original.size)
    colour_profile = original.info.get("icc_profile") if original.mode.startswith("RGB") else None
    with explaining_damage():
        original.draft(None, (2 * width, 2 * height))  # A JPEG decodes far faster at a half, a quarter or an eighth.
        stored_size, image = original.size, _upright(original)
        size = (width, height) if image.size == stored_size else (height, width)
        resized = _on_white(image).resize(size, Image.Resampling.LANCZOS)
        resized.info = {}  # Its comments would be copied.
        resized.save(encoded, "JPEG", quality=quality, icc_profile=colour_profile)
    return encoded.getvalue()


def as_png(original: "Image.Image") -> bytes:
    """Upright, and with the pixels that Pillow decodes. Colours that a PNG cannot hold, such as CMYK, become RGB."""
    encoded = io.BytesIO()
    with explaining_damage():
        if getattr(original, "is_animated", False) and original.format != "PSD":  # Its frames are layers.
            raise BadBlobError(f"is a {original.format} of several frames, and no still image. Keep it as bytes")
        image = _in_png_mode(_turned(original))
        colour_profile = original.info.get("icc_profile") if image.mode == original.mode else None
        image.save(encoded, "PNG", compress_level=_PNG_COMPRESSION, icc_profile=colour_profile)
    return encoded.getvalue()


def _in_png_mode(image: "Image.Image") -> "Image.Image":
    from PIL import Image

    if image.mode in _PNG_MODES:
        return image
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > np.iinfo(np.uint16).max:
        raise BadBlobError("has pixels that are floats, negative or over 16 bits, which no PNG holds. Keep it as bytes")
    return Image.fromarray(levels.astype(np.uint16))


def _turned(image: "Image.Image") -> "Image.Image":
    """As its EXIF says."""
    from PIL import Image

    image.load()
    turn = _TURNS.get(_orientation(image))
    return image.transpose(Image.Transpose[turn]) if turn else image


def _upright(image: "Image.Image") -> "Image.Image":
    """Turned, and with 8 bits a channel."""
    image = _turned(image)
    if image.mode.startswith("I"):  # Converting 16-bit grey would clip nearly all of it to white.
        return image.point(lambda level: level / 256).convert("L")
    return image


def _orientation(image: "Image.Image") -> int:
    """Pillow's own `exif_transpose` also writes the EXIF anew, and fails on any odd entry."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Viewers show such an image as it is stored.
        return 1


def _on_white(image: "Image.Image") -> "Image.Image":
    from PIL import Image

    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
