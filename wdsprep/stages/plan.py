"""The plan stage: find all that a write needs, so that whatever is missing is an error before any long work."""

import os
import re
from collections.abc import Mapping
from typing import Any

from train_io.format.checksums import json_checksum
from wdsprep.execution import exchange
from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import Inputs, find_inputs
from wdsprep.sources.find.listing import real_url
from wdsprep.storage.folder import Folder
from wdsprep.storage.output import read_ledger

_WORTH_CACHING_BYTES = 2 * 10**9
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".parquet")
_TEXT_BYTES_A_TOKEN = 3.3


def plan(recipe: Recipe, output: Folder | None, stream: bool) -> tuple[RowSpec, dict[str, Inputs]]:
    """With `stream`, Hub files are read where they lie. So are large ones under a limit, which needs only a start."""
    from dotenv import find_dotenv, load_dotenv

    load_dotenv(find_dotenv(usecwd=True))
    spec = RowSpec(recipe)
    own_output = _own_files(recipe, output) if output else set()
    inputs = find_inputs(recipe, download=not (stream or recipe.limit), own_output=own_output)
    bytes_on_hub = sum(file.size for found in inputs.values() if found.revision for file in found.files)
    if recipe.limit and not stream and 0 < bytes_on_hub <= _WORTH_CACHING_BYTES:
        inputs = find_inputs(recipe, download=True, own_output=own_output)
    return spec, inputs


def _own_files(recipe: Recipe, output: Folder) -> set[str]:
    """What an earlier run wrote. A remote output is asked only if it may lie among the inputs."""
    patterns = [pattern for source in recipe.sources.values() for pattern in source.files or source.shards or []]
    starts = tuple(re.split(r"[*?\[{]", pattern)[0] for pattern in patterns)
    may_lie_among = os.access(output.url_of("."), os.R_OK) if output.local else output.url_of("").startswith(starts)
    if not may_lie_among:
        return set()
    return {real_url(output.url_of(name)) for name in read_ledger(output)}


def fingerprint(spec: RowSpec, inputs: Mapping[str, Inputs]) -> str:
    """Of all that decides the stored bytes. Files, tokenizers and models count by content, and not by name."""
    recipe = spec.recipe
    located: Any = {"files": True, "shards": True, "tokens": True, "hf": True, "revision": True, "map": {"fn"}}
    settings = recipe.model_dump(
        mode="json",
        exclude_defaults=True,  # So that a key added in a later release changes nothing.
        exclude={
            "tokenizer": {"name", "revision", "chat_template"},
            "sources": {"__all__": located},
            "embed": {"__all__": {"model", "revision"}},
            "output": True,
        },
    )
    layout = [recipe.output.shard_size, recipe.output.group, list(recipe.keep)]
    models = [[field.name, field.encoder.fingerprint, field.tokenizer.fingerprint] for field in spec.embeddings]
    sources = [
        [name, inputs[name].fingerprint, source.map and source.map.fn.rpartition(":")[2]]
        for name, source in recipe.sources.items()
    ]
    return json_checksum([settings, layout, spec.tokenizer and spec.tokenizer.fingerprint, models, sources])


def scratch_bytes(spec: RowSpec, inputs: Mapping[str, Inputs]) -> float:
    """About how much room the scratch files of a write without a limit take."""
    tokens = 0.0
    for name, found in inputs.items():
        unpacked = sum(file.size * (3 if file.url.lower().endswith(_COMPRESSED) else 1) for file in found.files)
        tokens += unpacked / (2 if spec.recipe.sources[name].tokens else _TEXT_BYTES_A_TOKEN)
    spilled = tokens * spec.tokens.column_dtype.itemsize
    copies, reach = 2, exchange.MAX_BUCKET_BYTES * 64  # Spills and segments, and one more for each merge level.
    while spilled > reach:
        copies, reach = copies + 1, reach * 64
    return copies * spilled
