"""The plan of a write on a base: all that is missing or wrong is an error before any long work."""

import uuid
from dataclasses import dataclass
from typing import Any, Self

from train_io.format.checksums import json_checksum
from train_io.store.files import Store
from train_io.store.pointers import follow, options_for, pointer_to
from wdsprep import __version__
from wdsprep.errors import RecipeError
from wdsprep.layers import filters
from wdsprep.layers.base import Base
from wdsprep.layers.computation import Computation
from wdsprep.layers.filters import Condition
from wdsprep.layers.models import ImageVectors, TextVectors
from wdsprep.layers.paths import find_path, path_in
from wdsprep.recipe.layer import EmbedFunction, LayerRecipe
from wdsprep.recipe.schema import Embed
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease


class LayerSpec:
    """`limit` caps every split, in place of the recipe's."""

    def __init__(self, recipe: LayerRecipe, output: Folder | None, patience: float | None, limit: int | None) -> None:
        self.run_id = uuid.uuid4().hex
        if recipe.base.url.endswith(".tar"):
            raise RecipeError(
                "base names tars, and must be a dataset. Run `wdsprep index` on them, and name its output."
            )
        options = recipe.base.storage_options or (options_for(recipe.base.url, output) if output else None)
        self.base = base = Base(Store(recipe.base.url, options, patience))
        self.recipe = recipe.model_copy(update={"limit": dict.fromkeys(base.datasets, limit)}) if limit else recipe
        if unknown := [split for split in recipe.limit if split not in base.datasets]:
            raise RecipeError(f"limit names the split {unknown[0]}, but the splits are {', '.join(base.datasets)}.")
        self.computations = [self._computation(name, entry) for name, entry in recipe.embed.items()]
        self.text_embeddings = [each.embedding for each in self.computations if isinstance(each, TextVectors)]
        # Those on the base's fields alone come first, so that the rows which they rule out are not computed.
        self.early_conditions: list[Condition] = []
        self.late_conditions: list[Condition] = []
        for condition in self._conditions():
            self.add_condition(condition)

    def add_condition(self, condition: Condition) -> None:
        is_late = any(map(self.is_new, condition.fields))
        (self.late_conditions if is_late else self.early_conditions).append(condition)

    def is_new(self, field: str) -> bool:
        """Whether an entry of `embed` may give it. Only running a function shows which keys it returns."""
        may_be_given = any(field == name or field.startswith(f"{name}_") for name in self.recipe.embed)
        return may_be_given and not path_in(self.base.filled[0], field)

    @property
    def model_records(self) -> dict[str, dict[str, Any]]:
        """The base's, and those of the entries of `embed`."""
        return self.base.manifest.models | {each.name: each.record([]) for each in self.computations}

    def _computation(self, name: str, entry: Embed | EmbedFunction) -> Computation:
        if isinstance(entry, Embed):
            return (TextVectors if entry.image is None else ImageVectors)(name, entry, self.base)
        from wdsprep.layers.function import Function  # It imports torch, which choosing rows does not need.

        return Function(name, entry, self.base, self.recipe.seed, self.run_id)

    def _conditions(self) -> list[Condition]:
        conditions: list[Condition] = [
            filters.where_on_new_field(name, given)
            if self.is_new(name)
            else filters.where_on_base(self.base, name, given)
            for name, given in self.recipe.filter.where.items()
        ]
        if similarity := self.recipe.filter.similarity:
            setting = "filter.similarity.of"
            names = [name if self.is_new(name) else find_path(self.base, name, setting).field for name in similarity.of]
            filters.require_one_model(names, self.model_records, self.recipe.allow)
            conditions.append(filters.similarity_of(names, similarity.min))
        return conditions

    def fingerprint(self) -> str:
        """Of all that decides the stored bytes, by content. trial.py sees to the code of functions."""
        located = {"__all__": {"model", "revision", "fn", "sample_transform"}}
        unimportant: Any = {"base": {"url"}, "embed": located, "allow": True, "output": {"url"}}
        settings = self.recipe.model_dump(mode="json", exclude=unimportant)
        base = [self.base.manifest.fingerprint, {name: each.fingerprint for name, each in self.base.datasets.items()}]
        computations = [[each.name, *each.fingerprints] for each in self.computations]
        return json_checksum([__version__, settings, list(self.recipe.filter.where), base, computations])


def pointer_to_base(base: Base, output: Folder) -> str:
    base.require_outside(output)
    pointer = pointer_to(base.store.url, output)
    follow(pointer, output)  # As a reader will, so that whatever is written can be read.
    return pointer


@dataclass(frozen=True)
class LayerJob:
    spec: LayerSpec
    fingerprint: str
    pointer: str  # From the output to the base.
    output: Folder
    scratch: Folder
    lease: Lease

    @property
    def run_id(self) -> str:
        return self.spec.run_id

    @property
    def uses_devices(self) -> bool:
        return bool(self.spec.computations)

    @property
    def user_functions(self) -> list[str]:
        return [f"the function {name}" for name in self.spec.recipe.functions]

    def for_device(self) -> Self:
        return self
