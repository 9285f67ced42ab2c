"""A kept text."""

import numpy as np
import xxhash

from train_io.format.manifest import Field
from wdsprep.arrays import to_binary
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import LABEL_NAMES, KeptField
from wdsprep.recipe.schema import KeptText
from wdsprep.records import Columns


class TextField(KeptField):
    Settings = KeptText

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "text")]

    def to_columns(self, candidates: Candidates) -> Columns:
        return {self.key: candidates.texts(self.key)}

    @property
    def label_form(self) -> str | None:
        return "text" if self.name in LABEL_NAMES else None

    def label_hashes(self, columns: Columns) -> np.ndarray | None:
        if self.label_form is None:
            return None
        labels = to_binary(columns[self.key]).to_pylist()
        return np.array([xxhash.xxh3_64_intdigest(self.name.encode() + label) for label in labels], np.uint64)
