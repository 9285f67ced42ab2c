"""The keys of a recipe that has a `base` in place of `sources`. docs/layers.md explains them."""

import numbers
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, JsonValue, model_validator

from wdsprep.recipe.allow import AllowWord
from wdsprep.recipe.objects import Function, with_bound_args
from wdsprep.recipe.schema import Embed, OutputSection, Similarity
from wdsprep.recipe.values import (
    Count,
    FieldName,
    OnError,
    Positive,
    Section,
    SplitName,
    StorageOptions,
    Strings,
    as_list,
    is_shorthand,
    shorthand_for,
)


class BaseSection(Section):
    url: str
    on_error: OnError = "fail"
    storage_options: StorageOptions = {}


class EmbedFunction(Section):
    fn: Function
    args: dict[str, JsonValue] = {}
    inputs: Strings | None = None  # Default: a Loader's default fields.
    sample_transform: Function | None = None
    attend_across: bool = False
    batch_size: Positive = 32


class Bounds(Section):
    min: str | None = None
    max: str | None = None


def embed_shorthand_key(value: Any) -> str:
    return "model" if isinstance(value, str) and ":" not in value else "fn"


def _embed_entry(entry: Any) -> Embed | EmbedFunction:
    if is_shorthand(entry):
        entry = {embed_shorthand_key(entry): entry}
    if not isinstance(entry, dict) or ("fn" in entry) == ("model" in entry):
        raise ValueError("it must have one of the keys model and fn")
    section = EmbedFunction if "fn" in entry else Embed
    if strays := [key for key in entry if key not in section.model_fields]:
        kind = next(iter(section.model_fields))
        raise ValueError(f"{strays[0]} is not a key beside {kind}. The keys are {', '.join(section.model_fields)}")
    return section.model_validate(with_bound_args(entry))


def _condition(value: Any) -> Bounds | list[str]:
    """Values are text, as YAML gives them, until the field's type is known."""
    is_range = isinstance(value, dict) and value.keys() <= Bounds.model_fields.keys()
    values = list(value.values()) if is_range else value if isinstance(value, list) else [value]
    if not values or not all(isinstance(each, str | numbers.Real) for each in values):
        raise ValueError("it must be a range, as in {min: 0.3, max: 1}, or a list of values, as in [2, 3]")
    texts = [str(each).lower() if isinstance(each, bool) else str(each) for each in values]
    return Bounds(**dict(zip(value, texts, strict=True))) if is_range else texts


class LayerFilter(Section):
    where: dict[str, Annotated[Bounds | list[str], BeforeValidator(_condition)]] = {}
    similarity: Similarity | None = None


class LayerRecipe(Section):
    base: Annotated[BaseSection, shorthand_for("url")]
    embed: dict[FieldName, Annotated[Embed | EmbedFunction, BeforeValidator(_embed_entry)]] = {}
    filter: LayerFilter = LayerFilter()
    limit: dict[SplitName, Positive] = {}
    seed: Count = 0  # Of the random numbers in a `sample_transform`.
    allow: Annotated[list[AllowWord], BeforeValidator(as_list)] = []
    output: Annotated[OutputSection, shorthand_for("url")] = OutputSection()

    @property
    def functions(self) -> list[str]:
        """The user's own."""
        entries = [entry for entry in self.embed.values() if isinstance(entry, EmbedFunction)]
        return [str(each) for entry in entries for each in (entry.fn, entry.sample_transform) if each]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output.group > 1:
            raise ValueError("columns on a base have a key for each row, so remove output.group")
        if self.filter.similarity and len(set(self.filter.similarity.of)) < 2:
            raise ValueError("filter.similarity.of must name two different vectors")
        return self
