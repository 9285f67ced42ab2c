"""An entry of `embed`. A text or image passes through the shuffle, and becomes the model's input and then a vector."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from train_io.format.manifest import Field
from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import emptied, join_rows, to_texts, truncate
from wdsprep.blobs.blob import BadBlobError
from wdsprep.blobs.column import blob_column, fetch_column
from wdsprep.embedding.image_models import ImageModel, describe_image_model
from wdsprep.embedding.text_models import TextModel, describe_text_model
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import FieldKind
from wdsprep.recipe.schema import Embed, Recipe
from wdsprep.records import Columns
from wdsprep.tokenizing.backend import Backend, Reference
from wdsprep.tokenizing.choice import BackendChoice
from wdsprep.tokenizing.resolve import resolve_tokenizer
from wdsprep.tokenizing.seams import MAX_UNBROKEN_CHARS

if TYPE_CHECKING:
    from wdsprep.embedding.embedders import Embedder

_PIXEL_BYTES_A_SEGMENT = 32 << 20


class ModelInputs(NamedTuple):
    values: Ragged
    truncated_rows: int = 0
    faults: Mapping[int, str] = {}  # What is wrong with each row that has no input.


class Embedding(ABC):
    """A model with its settings, wherever its inputs come from."""

    def __init__(self, name: str, settings: Embed, model: TextModel | ImageModel) -> None:
        self.name, self.key, self.settings, self.model = name, f"embed.{name}", settings, model

    @property
    def record(self) -> dict[str, Any]:
        """What the manifest says of how the vectors are made."""
        settings = self.settings
        normalize = settings.normalize or self.model.normalizes
        return self.model.record | {"normalize": normalize, "dtype": settings.dtype, "precision": settings.precision}

    @property
    def fingerprints(self) -> list[str]:
        """Of all that decides its vectors beside the recipe."""
        return [self.model.fingerprint]

    @abstractmethod
    def load(self, device: str) -> "Embedder":
        """In a device's process, which alone imports the model's code."""


class EmbeddingField(Embedding, FieldKind):
    """One in a write from sources."""

    rows_a_segment = sys.maxsize  # At most, where the model's inputs are large.

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, self.settings.dtype, (self.model.width,))]

    @abstractmethod
    def model_inputs(self, columns: Columns) -> ModelInputs:
        """In a worker: from what `to_columns` made to what the model takes."""


class TextEmbeddingField(EmbeddingField):
    model: TextModel

    def __init__(self, name: str, settings: Embed) -> None:
        super().__init__(name, settings, describe_text_model(settings))
        self.tokenizer = resolve_tokenizer(self.model.files.transformer_folder)
        self.room = self.model.max_tokens - len(self.tokenizer.prefix) - len(self.tokenizer.suffix)
        # Drops must be known before rows are counted. The ids then stand in for the texts, to be made only once.
        self._tokenizes_while_reading = settings.overflow == "drop"
        self._backend_type: type[Backend] = Reference  # Not the back end itself, which a device's process would build.

    def choose_backend(self, choice: BackendChoice) -> None:
        self._backend_type = type(choice.choose(self.tokenizer, False, self.key))

    @property
    def fingerprints(self) -> list[str]:
        return [self.model.fingerprint, self.tokenizer.fingerprint]

    def to_columns(self, candidates: Candidates) -> Columns:
        texts = candidates.texts("text" if self.settings.text is None else self.key)
        if not self._tokenizes_while_reading:
            if (is_long := texts.lengths > MAX_UNBROKEN_CHARS).any():  # Later, it would be too late for a bad row.
                candidates.encode(emptied(texts, ~is_long), self.tokenize)
            return {self.key: texts}
        ids = candidates.encode(texts, self.tokenize)
        candidates.drop(ids.lengths > self.room, "embed_overflow")
        return {self.key: ids}

    def model_inputs(self, columns: Columns) -> ModelInputs:
        ids = columns[self.key] if self._tokenizes_while_reading else self.tokenize(columns[self.key])
        return self.inputs_of(ids)

    def inputs_of(self, ids: Ragged) -> ModelInputs:
        """From what `tokenize` gave."""
        kept = truncate(ids, self.room, self.tokenizer.truncation_side)
        inputs = join_rows(self.tokenizer.prefix, kept, self.tokenizer.suffix)
        return ModelInputs(inputs, truncated_rows=int(np.count_nonzero(ids.lengths > self.room)))

    def load(self, device: str) -> "Embedder":
        from wdsprep.embedding.embedders import TextEmbedder

        return TextEmbedder(self.model, device)

    def tokenize(self, texts: Ragged) -> Ragged:
        if self.model.prompt or self.model.lower_case:
            texts = Ragged.from_texts([self.model.text_to_tokenize(text) for text in to_texts(texts)])
        return self._backend_type.load(self.tokenizer, False).encode(texts)


class ImageEmbedding(Embedding):
    model: ImageModel

    def __init__(self, name: str, settings: Embed) -> None:
        super().__init__(name, settings, describe_image_model(settings))

    def load(self, device: str) -> "Embedder":
        from wdsprep.embedding.embedders import ImageEmbedder

        return ImageEmbedder(self.model, device)


class ImageEmbeddingField(ImageEmbedding, EmbeddingField):
    """The image passes through the shuffle as a kept one does."""

    def __init__(self, name: str, settings: Embed, recipe: Recipe) -> None:
        super().__init__(name, settings)
        self._recipe = recipe
        self.rows_a_segment = max(1, _PIXEL_BYTES_A_SEGMENT // self.model.preprocessing.image_bytes)
        # The column of a kept image serves here too, if it is the same one at its full size.
        unchanged = {"image": settings.image}
        same = (name for name, entry in recipe.keep.items() if entry.model_dump(exclude_none=True) == unchanged)
        self._own_column = f"{self.key}.image"  # The vector takes the column `self.key`.
        self.image_column = next((f"keep.{name}" for name in same), self._own_column)

    def to_columns(self, candidates: Candidates) -> Columns:
        if self.image_column != self._own_column:
            return {}
        return {self._own_column: blob_column(candidates.blobs(self.key), candidates.source_number)}

    def model_inputs(self, columns: Columns) -> ModelInputs:
        """Each row's pixels, and none where its image turns out to be damaged."""
        preprocessing, count = self.model.preprocessing, len(columns["source"])
        pixels = np.empty((count, preprocessing.side, preprocessing.side, 3), np.uint8)
        sizes, faults, decoded = np.zeros(count, np.int64), {}, 0
        for row, (data,) in enumerate(fetch_column(columns[self.image_column], self._recipe)):
            try:
                pixels[decoded] = preprocessing.pixels_of(data)
            except BadBlobError as fault:
                faults[row] = f"the image {self.settings.image} {fault}"
            else:
                sizes[row], decoded = preprocessing.image_bytes, decoded + 1
        return ModelInputs(Ragged(pixels[:decoded].reshape(-1), offsets_of(sizes)), faults=faults)
