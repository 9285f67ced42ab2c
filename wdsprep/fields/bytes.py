"""Kept bytes: any file, such as sound or video, copied unread."""

from train_io.format.manifest import Field
from wdsprep.blobs.blob import BlobSection
from wdsprep.fields.blob import BlobField


class BytesField(BlobField):
    class Settings(BlobSection):
        copies_members = True

        bytes: str

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "bytes")]
