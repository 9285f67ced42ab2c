"""Everything that a task needs to know of its write."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from train_io.format.checksums import json_checksum
from wdsprep.console import warn
from wdsprep.embedding.models import describe
from wdsprep.recipe.schema import Recipe
from wdsprep.shaping.shape import Shape, make_shape
from wdsprep.sources import find_inputs
from wdsprep.sources.types import Inputs
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease
from wdsprep.tokenizing.pipeline import resolve_pipeline

_WORTH_CACHING_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Job:
    shape: Shape
    fast: bool  # Whether gigatoken tokenizes.
    output: Folder
    scratch: Folder  # Of this fingerprint and tokenizer back end alone.
    lease: Lease

    @property
    def recipe(self) -> Recipe:
        return self.shape.recipe


def prepare(recipe: Recipe, stream: bool) -> tuple[Shape, dict[str, Inputs]]:
    """Find the tokenizer, the models and the inputs. Whatever is missing is an error here, before any long work.

    With `stream`, Hub files are read where they lie. So are large ones under a limit, as it needs only their start.
    """
    from dotenv import find_dotenv, load_dotenv

    load_dotenv(find_dotenv(usecwd=True))
    pipeline = resolve_pipeline(recipe.tokenizer.name, recipe.tokenizer.revision) if recipe.tokenizer else None
    encoders = {name: describe(embed) for name, embed in recipe.embed.items()}
    embed_pipelines = {name: resolve_pipeline(encoder.tokenizer) for name, encoder in encoders.items()}
    shape = make_shape(recipe, pipeline, encoders, embed_pipelines)
    padding = [] if shape.pad_id is None or recipe.sequence.mode == "pack" else [shape.pad_id]
    size = recipe.filter.vocab_size
    if size and (highest := max([0, *padding, *shape.prefix, *shape.suffix])) >= size:
        warn(f"filter.vocab_size is {size}, but padding or special tokens add the id {highest} to rows that pass it.")
    inputs = find_inputs(recipe, download=not (stream or recipe.limit))
    on_hub = [file.size for found in inputs.values() if found.revision for file in found.files]
    if recipe.limit and not stream and 0 < sum(on_hub) <= _WORTH_CACHING_BYTES:
        inputs = find_inputs(recipe, download=True)
    return shape, inputs


def fingerprint(shape: Shape, inputs: Mapping[str, Inputs]) -> str:
    """Of all that decides the stored bytes. Files, tokenizers and models count by content, and not by name."""
    located: Any = {"files": True, "shards": True, "tokens": True, "hf": True, "revision": True, "map": {"fn"}}
    settings = shape.recipe.model_dump(
        mode="json",
        exclude_defaults=True,  # So that a key added in a later release changes nothing.
        exclude={
            "tokenizer": {"name", "revision"},
            "sources": {"__all__": located},
            "embed": {"__all__": {"model", "revision"}},
            "output": True,
        },
    )
    sources = shape.recipe.sources
    return json_checksum(
        [
            settings,
            [shape.recipe.output.shard_size, shape.recipe.output.group, list(shape.recipe.keep)],
            shape.pipeline and shape.pipeline.fingerprint,
            [[name, e.fingerprint, shape.embed_pipelines[name].fingerprint] for name, e in shape.encoders.items()],
            [[name, inputs[name].fingerprint, s.map and s.map.fn.rpartition(":")[2]] for name, s in sources.items()],
        ]
    )
