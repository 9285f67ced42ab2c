"""A kept image: its bytes as they are, or under `max_side` a smaller JPEG."""

from typing import Any

from train_io.format.manifest import Field
from wdsprep.blobs.blob import BadBlobError, RowBlobs
from wdsprep.blobs.column import fetch_blobs
from wdsprep.fields.blob import BlobField
from wdsprep.fields.candidates import Candidates
from wdsprep.images.checks import ImageSection, checked_image
from wdsprep.images.opening import open_image
from wdsprep.images.pixels import shrunk


class ImageField(BlobField):
    Settings = ImageSection

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "image")]

    def stored_blobs(self, candidates: Candidates) -> list[RowBlobs]:
        rows, max_side = [list(images) for images in candidates.blobs(self.key)], self.settings.max_side
        too_large = [
            (row, number)
            for row, images in enumerate(rows)
            for number, image in enumerate(images)
            if max_side and image.detail > max_side
        ]
        originals = fetch_blobs([rows[row][number] for row, number in too_large], candidates.source)
        for (row, number), original in zip(too_large, originals, strict=True):
            try:
                rows[row][number] = checked_image(shrunk(original, max_side))
            except BadBlobError as fault:
                candidates.reject(row, f"the image {self.settings.template} {fault}")
        return rows

    @staticmethod
    def describe(value: Any) -> str:
        try:
            image = open_image(value)
        except BadBlobError as fault:
            return f"an image that {fault}"
        return f"{image.format}, {image.width} x {image.height}, {len(value):,} bytes"
