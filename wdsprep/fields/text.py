"""A kept text."""

from train_io.format.manifest import Field
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import KeptField
from wdsprep.recipe.schema import KeptText
from wdsprep.records import Columns


class TextField(KeptField):
    Settings = KeptText

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "text")]

    def to_columns(self, candidates: Candidates) -> Columns:
        return {self.key: candidates.texts(self.key)}
