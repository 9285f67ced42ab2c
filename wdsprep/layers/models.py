"""Our models on a base. A text comes from a template over its fields, and an image from one field."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from train_io.ragged import Ragged, offsets_of
from train_io.reading.layers import Wanted
from wdsprep.arrays import emptied
from wdsprep.blobs.blob import BadBlobError
from wdsprep.counts import add_to
from wdsprep.errors import RecipeError
from wdsprep.execution.models import vectors_of
from wdsprep.fields.embedding import Embedding, ImageEmbedding, TextEmbeddingField
from wdsprep.layers.base import Base, BaseRows
from wdsprep.layers.computation import Batch, Computation
from wdsprep.layers.drops import Drops
from wdsprep.layers.paths import FieldPath, Value, class_names, find_path, kind_of, require_one_value
from wdsprep.recipe.public import public_path
from wdsprep.recipe.schema import Embed
from wdsprep.sources.render.templates import parse_template
from wdsprep.tokenizing.seams import UnbrokenTextError


class _Vectors(Computation):
    """All rows make one batch here, as the embedder cuts its own to fit the device."""

    embedding: Embedding

    def __init__(self, name: str, settings: Embed, base: Base) -> None:
        self.name, self._base = name, base
        setting = f"{self.setting}.{'text' if settings.image is None else 'image'}"
        self._template = parse_template(settings.template or "", setting)
        if not self._template.paths:
            raise RecipeError(
                f'{self.setting} needs a text or an image that names a field of the base, as in text: "{{txt}}". '
                f"Its fields: {', '.join(base.filled[0].codec.stored)}. To run a model on its tokens, use fn."
            )
        self._paths = [find_path(base, path, setting) for path in self._template.paths]

    @property
    def fingerprints(self) -> list[Any]:
        return self.embedding.fingerprints

    def record(self, side_files: list[str]) -> dict[str, Any]:
        return self.embedding.record | {"model": public_path(self.embedding.record["model"])}

    def columns(self, split: str) -> Wanted:
        return self._base.columns_for(split, [path.field for path in self._paths])

    def batches(self, split: str, inputs: Mapping[int, Any], drops: Drops) -> list[Batch]:
        arrays = list(inputs.values())
        return [Batch(list(inputs), Ragged(np.concatenate(arrays), offsets_of(list(map(len, arrays)))))]

    def run(self, values: Ragged, device: str) -> np.ndarray:
        return vectors_of(self.embedding, values, device)

    def one_row(self, values: Ragged, row: int) -> Ragged:
        return values[row : row + 1]


class TextVectors(_Vectors):
    embedding: TextEmbeddingField

    def __init__(self, name: str, settings: Embed, base: Base) -> None:
        super().__init__(name, settings, base)
        for path in self._paths:
            require_one_value(base, path, self._template.setting)
        self.embedding = TextEmbeddingField(name, settings)

    def inputs(self, rows: BaseRows, drops: Drops) -> Mapping[int, Any]:
        ids = self._tokenized(Ragged.from_bytes(self._texts(rows, drops)), drops)
        if self.embedding.settings.overflow == "drop":
            drops.drop(ids.lengths > self.embedding.room, "embed_overflow")
        return {row: ids.row(row) for row in drops.kept_rows}

    def batches(self, split: str, inputs: Mapping[int, Any], drops: Drops) -> list[Batch]:
        [(rows, ids)] = super().batches(split, inputs, drops)
        model_inputs = self.embedding.inputs_of(ids)
        add_to(drops.counts.truncated_texts, {self.name: model_inputs.truncated_rows})
        return [Batch(rows, model_inputs.values)]

    def _texts(self, rows: BaseRows, drops: Drops) -> list[bytes]:
        template = self._template
        texts = [template.literals[0]] * len(rows)
        for written, path, following in zip(template.paths, self._paths, template.literals[1:], strict=True):
            words = self._words(path, path.values(rows[path.field], drops))
            if written not in template.optional:
                drops.drop(np.array([not word.strip() for word in words]), "blank")
            texts = [text + word + following for text, word in zip(texts, words, strict=True)]
        drops.drop(np.array([not text.strip() for text in texts]), "blank")
        return [text.encode(errors="replace") for text in texts]  # JSON can spell half of a surrogate pair.

    def _words(self, path: FieldPath, values: list[Value]) -> list[str]:
        classes = class_names(self._base, path)
        return ["" if value is None else classes[int(value)] if classes else str(value) for value in values]

    def _tokenized(self, texts: Ragged, drops: Drops) -> Ragged:
        while True:
            try:
                return self.embedding.tokenize(emptied(texts, ~drops.kept))
            except UnbrokenTextError as error:
                drops.reject(error.row, str(error).rstrip("."))


class ImageVectors(_Vectors):
    embedding: ImageEmbedding

    def __init__(self, name: str, settings: Embed, base: Base) -> None:
        super().__init__(name, settings, base)
        path, *others = self._paths
        if others or path.keys or any(self._template.literals) or kind_of(base, path.field) not in ("image", "bytes"):
            raise RecipeError(
                f'{self._template.setting} is {settings.image!r}. Name one field that holds an image, as in "{{jpg}}".'
            )
        self.embedding = ImageEmbedding(name, settings)

    def inputs(self, rows: BaseRows, drops: Drops) -> Mapping[int, Any]:
        field, pixels = self._paths[0].field, {}
        images = rows[field]
        for row in drops.kept_rows:
            try:
                if images[row] is None:
                    raise BadBlobError("is missing")
                pixels[row] = self.embedding.model.preprocessing.pixels_of(images[row]).reshape(-1)
            except BadBlobError as fault:
                drops.reject(row, f"the image {field} {fault}")
        return pixels
