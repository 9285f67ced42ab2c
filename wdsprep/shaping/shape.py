"""What a recipe and its tokenizer together say about rows: special tokens, padding and the stored fields."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from train_io.format import manifest
from train_io.format.manifest import Field
from wdsprep.embedding.models import Encoder
from wdsprep.errors import RecipeError
from wdsprep.recipe.schema import Recipe
from wdsprep.tokenizing.backends import reference_for
from wdsprep.tokenizing.pipeline import Pipeline


@dataclass(frozen=True)
class Shape:
    recipe: Recipe
    pipeline: Pipeline | None
    encoders: Mapping[str, Encoder]
    embed_pipelines: Mapping[str, Pipeline]
    pad_id: int | None
    eos: list[int]  # What the recipe appends to a document: one id, or none.

    @property
    def parse_specials(self) -> bool:
        return self.recipe.tokenizer is not None and self.recipe.tokenizer.special_tokens == "parse"

    @property
    def tokenizer_json(self) -> str | None:
        return self.pipeline.json if self.pipeline else None

    @property
    def prefix(self) -> list[int]:
        return self.pipeline.prefix if self.pipeline else []

    @property
    def suffix(self) -> list[int]:
        """What follows a text: the tokenizer's own ending, and then eos unless that ending is eos already."""
        own = self.pipeline.suffix if self.pipeline else []
        return own if own[-1:] == self.eos else own + self.eos

    @property
    def truncation_side(self) -> str:
        return self.pipeline.truncation_side if self.pipeline else "right"

    @property
    def has_loss_mask(self) -> bool:
        masked = any(source.messages or source.prompt is not None for source in self.recipe.sources.values())
        return masked and not self.recipe.sequence.prompt_length

    @property
    def spill_dtype(self) -> type:
        if self.pipeline is None or any(source.tokens for source in self.recipe.sources.values()):
            return np.uint32
        return np.uint16 if self.pipeline.highest_id < 1 << 16 else np.uint32

    @property
    def sequence(self) -> manifest.Sequence:
        sequence = self.recipe.sequence
        return manifest.Sequence(
            mode=sequence.mode,
            length=sequence.length,
            targets=sequence.targets,
            prompt_length=sequence.prompt_length,
            pad_id=self.pad_id,
            eos_id=self.pipeline.eos_id if self.pipeline else None,
            padding_side=self.pipeline.padding_side if self.pipeline and not sequence.packs else "right",
        )

    def fields(self, highest_id: int = 0) -> list[Field]:
        """`highest_id` is the highest in the data, which token files can have above the tokenizer's."""
        recipe, sequence = self.recipe, self.recipe.sequence
        highest_id = max(highest_id, self.pipeline.highest_id if self.pipeline else 0)
        width = sequence.length + sequence.targets
        row = (None if sequence.mode == "ragged" else width,)
        fields = [Field("input_ids", _narrowest(highest_id), row)]
        if sequence.mode in ("pad", "fit"):
            fields.append(Field("attention_mask", "uint8", row))
        if self.has_loss_mask:
            fields.append(Field("loss_mask", "uint8", row))
        if sequence.prompt_length:
            fields += [Field("prompt_token_len", "int32"), Field("target_token_len", "int32")]
        if sequence.packs:
            fields.append(Field("document_starts", "uint8", ((width + 7) // 8,)))
        if len(recipe.sources) > 1:
            fields.append(Field("source", _narrowest(len(recipe.sources) - 1)))
        fields += [Field(name, embed.dtype, (self.encoders[name].width,)) for name, embed in recipe.embed.items()]
        return fields + [Field(name, "text") for name in recipe.keep]


def _narrowest(highest: int) -> manifest.Dtype:
    return "uint8" if highest < 1 << 8 else "uint16" if highest < 1 << 16 else "uint32"


def make_shape(
    recipe: Recipe, pipeline: Pipeline | None, encoders: Mapping[str, Encoder], embed_pipelines: Mapping[str, Pipeline]
) -> Shape:
    if pipeline is None:
        return Shape(recipe, None, encoders, embed_pipelines, None, [])
    shape = Shape(recipe, pipeline, encoders, embed_pipelines, _pad_id(recipe, pipeline), _eos(recipe, pipeline))
    sequence = recipe.sequence
    if sequence.prompt_length:
        specials = len(pipeline.prefix) + len(pipeline.suffix)
        room = min(sequence.prompt_length - specials, sequence.length - sequence.prompt_length - len(shape.eos))
    else:
        room = sequence.length - (0 if sequence.packs else len(shape.prefix) + len(shape.suffix))
    if room < 1:
        raise RecipeError(f"sequence.length is {sequence.length}, and special tokens leave no room for text. Raise it.")
    return shape


def _pad_id(recipe: Recipe, pipeline: Pipeline) -> int | None:
    token = recipe.tokenizer.pad_token if recipe.tokenizer else None
    if token is not None:
        pad_id = reference_for(pipeline, False).token_id(token)
        if pad_id is None:
            raise RecipeError(
                f"tokenizer.pad_token is {token!r}, which is not a token of {pipeline.name}. "
                "Name one that is, or remove the key."
            )
        return pad_id
    pad_id = pipeline.eos_id if pipeline.pad_id is None else pipeline.pad_id
    if pad_id is None and recipe.sequence.mode != "pack":
        raise RecipeError(f"{pipeline.name} has no pad token and no eos token. Set tokenizer.pad_token.")
    return pad_id


def _eos(recipe: Recipe, pipeline: Pipeline) -> list[int]:
    if not (recipe.sequence.packs if recipe.sequence.eos is None else recipe.sequence.eos):
        return []
    if pipeline.eos_id is None and not pipeline.suffix:
        raise RecipeError(f"{pipeline.name} has no eos token to end documents with. Set sequence.eos: false.")
    return pipeline.suffix[-1:] if pipeline.eos_id is None else [pipeline.eos_id]
