"""An entry of `embed` that has a text."""

from typing import TYPE_CHECKING

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import emptied, join_rows, to_texts, truncate
from wdsprep.embedding.models import Encoder, describe
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.embedding import EmbeddingField, ModelInputs
from wdsprep.recipe.schema import Embed
from wdsprep.records import Columns
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.resolve import resolve_tokenizer
from wdsprep.tokenizing.seams import MAX_UNBROKEN_CHARS

if TYPE_CHECKING:
    from wdsprep.embedding.embedder import Embedder


class TextEmbeddingField(EmbeddingField):
    encoder: Encoder

    def __init__(self, name: str, settings: Embed) -> None:
        super().__init__(name, settings, describe(settings))
        self.tokenizer = resolve_tokenizer(self.encoder.tokenizer)
        self._room = self.encoder.max_tokens - len(self.tokenizer.prefix) - len(self.tokenizer.suffix)
        # Drops must be known before rows are counted. The ids then stand in for the texts, to be made only once.
        self._tokenizes_while_reading = settings.overflow == "drop"

    @property
    def fingerprints(self) -> list[str]:
        return [self.encoder.fingerprint, self.tokenizer.fingerprint]

    def to_columns(self, candidates: Candidates) -> Columns:
        texts = candidates.texts("text" if self.settings.text is None else self.key)
        if not self._tokenizes_while_reading:
            if (is_long := texts.lengths > MAX_UNBROKEN_CHARS).any():  # Later, it would be too late for a bad row.
                candidates.encode(emptied(texts, ~is_long), self._tokenize)
            return {self.key: texts}
        ids = candidates.encode(texts, self._tokenize)
        candidates.drop(ids.lengths > self._room, "embed_overflow")
        return {self.key: ids}

    def model_inputs(self, columns: Columns) -> ModelInputs:
        ids = columns[self.key] if self._tokenizes_while_reading else self._tokenize(columns[self.key])
        kept = truncate(ids, self._room, self.tokenizer.truncation_side)
        inputs = join_rows(self.tokenizer.prefix, kept, self.tokenizer.suffix)
        return ModelInputs(inputs, truncated_rows=int(np.count_nonzero(ids.lengths > self._room)))

    def load(self, device: str) -> "Embedder":
        from wdsprep.embedding.embedder import Embedder

        return Embedder(self.encoder, device)

    def _tokenize(self, texts: Ragged) -> Ragged:
        if self.encoder.lower_case:  # As Python does it. Arrow's rules differ, as for a final sigma.
            texts = Ragged.from_texts(list(map(str.lower, to_texts(texts))))
        return Reference.load(self.tokenizer, False).encode(texts)
