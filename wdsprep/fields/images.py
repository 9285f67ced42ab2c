"""Kept images, none to many for a row. Each is treated as a single kept image is."""

from typing import Any

from train_io.format.manifest import Field
from train_io.format.members import images_tar, images_tar_size
from train_io.ragged import Ragged
from wdsprep.blobs.blob import RowBlobs
from wdsprep.console import counted
from wdsprep.fields.image import ImageField
from wdsprep.images.checks import AnyImageSection
from wdsprep.recipe.values import Positive
from wdsprep.records import Columns


class ImagesField(ImageField):
    class Settings(AnyImageSection):
        takes_lists, holds_several = True, True

        images: str
        max_side: Positive | None = None

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "images")]

    def member_length(self, blobs: RowBlobs) -> int:
        return images_tar_size([image.size for image in blobs])

    def to_members(self, columns: Columns) -> Columns:
        return {self.name: Ragged.from_bytes(list(map(images_tar, self.fetch(columns))))}

    @staticmethod
    def describe(value: Any) -> str:
        return "; ".join([counted(len(value), "image"), *map(ImageField.describe, value)])
