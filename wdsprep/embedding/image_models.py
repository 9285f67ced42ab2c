"""Describes the image side of a CLIP or SigLIP model, and how it wants its pixels. No weights are loaded here."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wdsprep.embedding.files import EmbeddingModel, ModelFiles, locate, refusal
from wdsprep.errors import RecipeError
from wdsprep.images.opening import require_few_pixels
from wdsprep.images.pixels import decode
from wdsprep.recipe.schema import Embed

_KINDS: dict[str, Literal["clip", "siglip"]] = {
    **dict.fromkeys(("clip", "clip_vision_model"), "clip"),
    **dict.fromkeys(("siglip", "siglip_vision_model"), "siglip"),
}


@dataclass(frozen=True)
class Preprocessing:
    """The steps of transformers' image processor. Workers resize and crop, and the device does the arithmetic."""

    side: int  # Of the square that the model takes.
    resized: tuple[int, int] | int  # The width and height before the crop, or the shorter of the two.
    resample: int  # Pillow's number for the filter.
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @property
    def image_bytes(self) -> int:
        return self.side * self.side * 3

    def pixels_of(self, data: bytes) -> np.ndarray:
        """Rows, columns and colours, as uint8. Raises BadBlobError."""
        image = decode(data)
        width, height = self._size_for(*image.size)
        require_few_pixels(width, height, " once it is scaled for the model")
        left, top = (width - self.side) // 2, (height - self.side) // 2
        resized = image.resize((width, height), self.resample)
        return np.asarray(resized)[top : top + self.side, left : left + self.side]

    def _size_for(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.resized, int):
            return self.resized
        longer = int(self.resized * max(width, height) / min(width, height))
        return (self.resized, longer) if width <= height else (longer, self.resized)


@dataclass(frozen=True, kw_only=True)
class ImageModel(EmbeddingModel):
    preprocessing: Preprocessing

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"image_size": self.preprocessing.side}


def describe_image_model(embed: Embed) -> ImageModel:
    """Find the model, pin its revision, and refuse it unless we know how it prepares and pools an image."""
    files = locate(embed.model, embed.revision)
    with files.explaining_damage("image processor"):
        return _describe(embed, files)


def _describe(embed: Embed, files: ModelFiles) -> ImageModel:
    model_type = files.model_type()
    if model_type not in _KINDS:
        raise RecipeError(
            f"The embedding model {files.name} is of the kind {model_type!r}, which cannot embed images here. "
            "Use a CLIP or SigLIP model with its image tower, and of a fixed resolution."
        )
    if len(files.modules) > 1:
        raise refusal(files.name, f"images would not pass through its module {files.modules[1].name}")

    from transformers import AutoImageProcessor

    kind = _KINDS[model_type]
    config = files.tower_config("vision")
    processor = AutoImageProcessor.from_pretrained(files.transformer_folder, backend="pil", trust_remote_code=False)
    return ImageModel(
        files=files,
        kind=kind,
        preprocessing=_preprocessing(files.name, processor, config.image_size),
        pooling="image_class_token" if kind == "clip" else "image_attention",
        width=config.projection_dim if kind == "clip" else config.hidden_size,
        compute_dtype="float16" if embed.precision == "half" else "float32",
        fingerprint=files.fingerprint(),
    )


def _preprocessing(name: str, processor: Any, side: int) -> Preprocessing:
    size = {key: value for key, value in dict(processor.size).items() if value}
    resized = size.get("shortest_edge") or (size.get("width", 0), size.get("height", 0))
    sides = (resized,) if isinstance(resized, int) else resized
    if processor.do_center_crop:
        gives_square = min(sides) >= side == processor.crop_size["width"] == processor.crop_size["height"]
    else:
        gives_square = sides == (side, side)
    is_known = type(processor).__name__.startswith(("CLIPImage", "SiglipImage")) and "longest_edge" not in size
    if not (is_known and processor.do_resize and gives_square):
        raise RecipeError(
            f"The image processor of {name} does not resize and crop every image to the {side} x {side} pixels that "
            "its model takes. Save the model's own preprocessor_config.json into its folder."
        )

    def for_each_colour(value: Any) -> tuple[float, ...]:
        return tuple(np.broadcast_to(value, 3).tolist())

    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    return Preprocessing(side, resized, int(processor.resample), scale, *map(for_each_colour, (mean, deviation)))
