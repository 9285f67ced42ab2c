"""A kept image: its bytes as they are, or under `max_side` a smaller JPEG."""

from typing import Any

from train_io.format.manifest import Field
from train_io.ragged import Ragged
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import KeptField
from wdsprep.images.column import ImageColumn, fetch_images
from wdsprep.images.found import NO_IMAGE, BadImageError, FoundImage, open_image
from wdsprep.images.pixels import shrunk
from wdsprep.recipe.schema import KeptSection
from wdsprep.recipe.values import Positive
from wdsprep.records import Columns


class ImageField(KeptField):
    class Settings(KeptSection):
        holds_image = True

        image: str
        max_side: Positive | None = None

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "image")]

    def to_columns(self, candidates: Candidates) -> Columns:
        images = candidates.images(self.key)
        if self.settings.max_side:
            images = self._shrunk(candidates, images)
        return ImageColumn.of(images, candidates.source_number).to_columns(self.key)

    def _shrunk(self, candidates: Candidates, images: list[FoundImage]) -> list[FoundImage]:
        images = list(images)
        too_large = [row for row, image in enumerate(images) if image.longer_side > self.settings.max_side]
        originals = fetch_images([images[row] for row in too_large], candidates.source)
        for row, original in zip(too_large, originals, strict=True):
            try:
                images[row] = FoundImage.checked(shrunk(original, self.settings.max_side), None)
            except BadImageError as fault:
                candidates.reject(row, f"the image {self.settings.image} {fault}")
                images[row] = NO_IMAGE
        return images

    def to_members(self, columns: Columns) -> Columns:
        images = ImageColumn.from_columns(columns, self.key).fetch(self.tokens.recipe)
        return {self.name: Ragged.from_bytes(list(images))}

    def member_outlines(self, columns: Columns) -> Columns:
        return {self.name: ImageColumn.from_columns(columns, self.key).outline()}

    @staticmethod
    def describe(value: Any) -> str:
        try:
            image = open_image(value)
        except BadImageError as fault:
            return f"an image that {fault}"
        return f"{image.format}, {image.width} x {image.height}, {len(value):,} bytes"
