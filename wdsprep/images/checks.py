"""From a file's bytes to an image that is fit to be stored: a JPEG, PNG or WebP that decodes."""

from typing import IO, Any, cast

from wdsprep.blobs.blob import BadBlobError, Blob, BlobSection, Location
from wdsprep.images.opening import explaining_damage, is_common_format, open_image
from wdsprep.images.pixels import as_png
from wdsprep.recipe.values import Positive

_JPEG_END = b"\xff\xd9"


class AnyImageSection(BlobSection):
    noun, holds_images = "image", True

    def checked(self, data: bytes, location: Location | None) -> Blob:
        return checked_image(data, location)

    def from_value(self, value: Any) -> Blob:
        from PIL import Image

        return checked_image(as_png(value)) if isinstance(value, Image.Image) else super().from_value(value)


class ImageSection(AnyImageSection):
    """For one kept image, and for one that is embedded."""

    image: str
    max_side: Positive | None = None


def checked_image(data: bytes, location: Location | None = None) -> Blob:
    """Its detail is its longer side."""
    if not is_common_format(data):
        data, location = as_png(open_image(data)), None
    image = open_image(data)
    longer_side = max(image.size)
    # An end mark within the header is its thumbnail's.
    if image.format == "JPEG" and data.rfind(_JPEG_END) < cast(IO[bytes], image.fp).tell():
        raise BadBlobError(f"is a JPEG that is cut short after {len(data):,} bytes")
    with explaining_damage():
        if image.format == "PNG":
            open_image(data).verify()  # Every chunk's checksum, up to the last chunk.
        # A JPEG decodes faster in grey at an eighth of its size, and meets the same faults.
        image.draft("L", (1, 1))
        image.load()
    return Blob.of(data, location, longer_side)
