"""An entry of `embed` that has an image. The image passes through the shuffle as a kept one does."""

from typing import TYPE_CHECKING

import numpy as np

from train_io.ragged import Ragged, offsets_of
from wdsprep.embedding.image_models import ImageEncoder, describe_image_model
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.embedding import EmbeddingField, ModelInputs
from wdsprep.images.checks import BadImageError
from wdsprep.images.column import ImageColumn
from wdsprep.recipe.schema import Embed, Recipe
from wdsprep.records import Columns

if TYPE_CHECKING:
    from wdsprep.embedding.image_embedder import ImageEmbedder

_PIXEL_BYTES_A_SEGMENT = 32 << 20


class ImageEmbeddingField(EmbeddingField):
    encoder: ImageEncoder

    def __init__(self, name: str, settings: Embed, recipe: Recipe) -> None:
        super().__init__(name, settings, describe_image_model(settings))
        self._recipe = recipe
        self.rows_a_segment = max(1, _PIXEL_BYTES_A_SEGMENT // self.encoder.preprocessing.image_bytes)
        # The columns of a kept image serve here too, if it is the same one at its full size.
        unchanged = {"image": settings.image}
        same = (name for name, entry in recipe.keep.items() if entry.model_dump(exclude_none=True) == unchanged)
        self.image_key = next((f"keep.{name}" for name in same), self.key)

    def to_columns(self, candidates: Candidates) -> Columns:
        if self.image_key != self.key:
            return {}
        return ImageColumn.of(candidates.images(self.key), candidates.source_number).to_columns(self.key)

    def model_inputs(self, columns: Columns) -> ModelInputs:
        """Each row's pixels, and none where its image turns out to be damaged."""
        preprocessing, count = self.encoder.preprocessing, len(columns["source"])
        pixels = np.empty((count, preprocessing.side, preprocessing.side, 3), np.uint8)
        sizes, faults, decoded = np.zeros(count, np.int64), {}, 0
        for row, data in enumerate(ImageColumn.from_columns(columns, self.image_key).fetch(self._recipe)):
            try:
                pixels[decoded] = preprocessing.pixels_of(data)
            except BadImageError as fault:
                faults[row] = f"the image {self.settings.image} {fault}"
            else:
                sizes[row], decoded = preprocessing.image_bytes, decoded + 1
        return ModelInputs(Ragged(pixels[:decoded].reshape(-1), offsets_of(sizes)), faults=faults)

    def load(self, device: str) -> "ImageEmbedder":
        from wdsprep.embedding.image_embedder import ImageEmbedder

        return ImageEmbedder(self.encoder, device)
