"""A kept text."""

import json

import numpy as np
import xxhash

from train_io.format.manifest import Field
from train_io.ragged import Ragged
from wdsprep.arrays import to_binary, to_texts
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import LABEL_NAMES, KeptField
from wdsprep.fields.tokens import TokenField
from wdsprep.recipe.schema import KeptText
from wdsprep.records import Columns
from wdsprep.sources.rows import excerpt


class TextField(KeptField):
    Settings = KeptText

    def __init__(self, name: str, settings: KeptText, tokens: TokenField) -> None:
        super().__init__(name, settings, tokens)
        self.learns_from_rows, self._blank_json = name == "json", "{}"

    def learn_from(self, first_values: list[str]) -> None:
        """A template gives a blank for both an empty list and an empty object."""
        self._blank_json = "[]" if any(text.startswith("[") for text in first_values) else "{}"

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, "text")]

    def to_columns(self, candidates: Candidates) -> Columns:
        texts = candidates.texts(self.key)
        return {self.key: self._as_json(candidates, texts) if self.name == "json" else texts}

    def _as_json(self, candidates: Candidates, texts: Ragged) -> Ragged:
        """Other readers parse a member of that name, and fail on any that is no JSON."""
        documents = [text if text.strip() else self._blank_json for text in to_texts(texts)]
        for row, document in enumerate(documents):
            try:
                json.loads(document)
            except (ValueError, RecursionError):
                candidates.reject(row, f"{self.key} is {excerpt(document)}, which is no JSON. Give it another name")
        return Ragged.from_texts(documents)

    @property
    def label_form(self) -> str | None:
        return "text" if self.name in LABEL_NAMES else None

    def label_hashes(self, columns: Columns) -> np.ndarray | None:
        if self.label_form is None:
            return None
        labels = to_binary(columns[self.key]).to_pylist()
        return np.array([xxhash.xxh3_64_intdigest(self.name.encode() + label) for label in labels], np.uint64)
