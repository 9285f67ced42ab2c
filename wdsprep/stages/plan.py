"""The plan stage: find all that a write needs, so that whatever is missing is an error before any long work."""

import heapq
import os
import re
from collections.abc import Mapping
from typing import Any

from train_io.format.checksums import json_checksum
from train_io.store.filesystems import real_url
from wdsprep import __version__
from wdsprep.console import note
from wdsprep.execution import exchange
from wdsprep.fields.kind import KeptField
from wdsprep.fields.number import NumberField
from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.objects import function_name
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import InputFile, Inputs, Part, find_inputs, read_documents
from wdsprep.sources.formats import compression
from wdsprep.sources.inputs import class_names, listed_values
from wdsprep.sources.objects.copies import NO_COPIES, RowCopies
from wdsprep.sources.render.mapping import apart_if_mapped
from wdsprep.sources.render.named_files import folder_of
from wdsprep.stages.compare.earlier import find_earlier
from wdsprep.stages.units import MAX_FILES_A_UNIT, input_bytes, is_worth_cutting
from wdsprep.storage.folder import Folder
from wdsprep.storage.output import read_ledger
from wdsprep.storage.spill import GRID_BITS

_WORTH_CACHING_BYTES = 2 * 10**9
_COMPRESSED = (*compression.SUFFIXES, ".tgz", ".parquet")
_UNDIVIDED = (*compression.SUFFIXES, ".tgz", ".tar", ".csv", ".psv", ".tsv", ".tab", ".json")
_TABLES = (".parquet", ".arrow")
_TEXT_BYTES_A_TOKEN = 3.3


def load_env_file() -> None:
    """Another user's, in a shared folder above the working one, could send HF_TOKEN to their own server."""
    from dotenv import find_dotenv, load_dotenv

    if not (path := find_dotenv(usecwd=True)):
        return
    if os.lstat(path).st_uid == os.stat(path).st_uid == os.geteuid():
        load_dotenv(path)
    else:
        note(f"Leaving out {path}, which another user owns.")


def plan(
    recipe: Recipe, output: Folder | None, stream: bool, copies: RowCopies = NO_COPIES
) -> tuple[RowSpec, dict[str, Inputs]]:
    """With `stream`, Hub files are read where they lie. So are large ones under a limit, which needs only a start."""
    spec = RowSpec(recipe)
    own_output = _own_files(recipe, output) if output else set()
    inputs = find_inputs(recipe, copies, download=not (stream or recipe.limit), own_output=own_output)
    bytes_on_hub = sum(file.size for found in inputs.values() if found.revision for file in found.files)
    if recipe.limit and not stream and 0 < bytes_on_hub <= _WORTH_CACHING_BYTES:
        inputs = find_inputs(recipe, copies, download=True, own_output=own_output)
    _learn_classes(spec, inputs)
    _learn_from_first_rows(spec, inputs)
    spec.earlier = find_earlier(spec, output)
    return spec, inputs


def _learn_classes(spec: RowSpec, inputs: Mapping[str, Inputs]) -> None:
    """A map may or may not keep a column's numbers, so its source's names cannot be used."""
    recipe = spec.recipe
    for field in spec.numbers:
        names = {name: class_names(recipe, name, field.key, found.files) for name, found in inputs.items()}
        field.learn_classes([None if recipe.sources[name].map else names[name] for name in inputs])
        if field.finds_classes:  # So that neither a limit nor a damaged file changes the numbers of class folders.
            for name, found in inputs.items():
                _add_class_folders(recipe, field, name, found.files)
        mapped = [name for name in inputs if names[name] and recipe.sources[name].map]
        lists_names = not field.finds_classes and not all(map(str.isdecimal, field.settings.classes or []))
        if mapped and not lists_names and len({tuple(each) for each in names.values() if each}) > 1:
            problem = (
                f"{field.key}: the sources number their classes differently, and after the map of sources.{mapped[0]} "
                "they cannot be matched by name. Have it return the class's name, and list the names in classes."
            )
            stop_unless_allowed(recipe.allow, ("classes", problem))


def _add_class_folders(recipe: Recipe, field: NumberField, name: str, files: list[InputFile]) -> None:
    values = listed_values(recipe, name, field.key, files)
    field.add_listed_values(values)
    if len(values) == 1 and len(set(map(folder_of, files))) > 1:  # As in cat/images/1.jpg.
        problem = (
            f"{field.key}: all folders of sources.{name} give the one class {values.pop()}. "
            "To take the class from another part of the path, use a map function."
        )
        stop_unless_allowed(recipe.allow, ("classes", problem))


def _learn_from_first_rows(spec: RowSpec, inputs: Mapping[str, Inputs]) -> None:
    """Each field that asks gets its template's values in the first batch that has any."""
    learners = [field for field in spec.kept if field.learns_from_rows]
    if not learners:
        return
    by_source = (
        apart_if_mapped(source, _first_values, spec.recipe, name, inputs[name], learners)
        for name, source in spec.recipe.sources.items()
    )
    first = next(filter(None, by_source), {})
    for field in learners:
        field.learn_from(first.get(field.key, []))


def _first_values(recipe: Recipe, name: str, found: Inputs, learners: list[KeptField]) -> dict[str, list[Any]]:
    """Where each file is one row, a batch takes many."""
    step = MAX_FILES_A_UNIT if recipe.sources[name].format == "file" else 1
    groups = (map(Part.whole, found.files[start : start + step]) for start in range(0, len(found.files), step))
    batches = (batch for parts in groups for batch in read_documents(recipe, name, *parts, trial=True))
    first = next((documents for documents in batches if documents.count), None)
    return {field.key: field.first_values(first) for field in learners} if first else {}


def _own_files(recipe: Recipe, output: Folder) -> set[str]:
    """What an earlier run wrote. A remote output is asked only if it may lie among the inputs."""
    patterns = [pattern for source in recipe.sources.values() for pattern in source.files or source.shards or []]
    starts = tuple(re.split(r"[*?\[{]", pattern)[0] for pattern in patterns)
    may_lie_among = os.access(output.url_of("."), os.R_OK) if output.local else output.url_of("").startswith(starts)
    if not may_lie_among:
        return set()
    return {real_url(output.url_of(name)) for name in read_ledger(output)}


def fingerprint(spec: RowSpec, inputs: Mapping[str, Inputs]) -> str:
    """Of all that decides the stored bytes, as far as that is known before the rows are read.

    Files, tokenizers and models count by content, and not by name. rerun.py sees to map functions and side files.
    """
    recipe = spec.recipe
    located: Any = dict.fromkeys(("files", "shards", "tokens", "hf", "revision", "rows"), True) | {"map": {"fn"}}
    settings = recipe.model_dump(
        mode="json",
        exclude={
            "tokenizer": {"name", "revision", "chat_template"},
            "sources": {"__all__": located},
            "embed": {"__all__": {"model", "revision"}},
            "dedup": {"against"},
            "allow": True,
            "output": True,
        },
    )
    layout = [recipe.output.shard_size, recipe.output.group, list(recipe.keep)]
    models = [[field.name, *field.fingerprints] for field in spec.embeddings]
    sources = [
        [name, inputs[name].fingerprint, source.map and function_name(source.map.fn)]
        for name, source in recipe.sources.items()
    ]
    earlier = [[dataset.digests, dataset.signatures] for dataset in spec.earlier]
    tokenizer = spec.tokenizer and spec.tokenizer.fingerprint
    return json_checksum([__version__, settings, layout, tokenizer, models, sources, earlier])


def scratch_bytes(spec: RowSpec, inputs: Mapping[str, Inputs], cores: int) -> float:
    """About how much room the scratch files of a write without a limit take."""
    records, parts = _record_bytes(spec, inputs), _cut_bytes(spec.recipe, inputs, cores)
    unpacked = sum(_unpacked_bytes(file) for found in inputs.values() for file in found.files)
    records_of_other_files = records * (1 - parts / max(unpacked, 1))  # A part is deleted once it has given its own.
    return max(records, records_of_other_files + parts)


def _cut_bytes(recipe: Recipe, inputs: Mapping[str, Inputs], cores: int) -> int:
    """At worst each core cuts a whole file before any part is read."""
    all_bytes, sizes = input_bytes(inputs), []
    for name, found in inputs.items():
        for file in found.files:
            if file.url.lower().endswith(_UNDIVIDED) and is_worth_cutting(recipe.sources[name], file.size, all_bytes):
                sizes.append(_unpacked_bytes(file))
    return sum(heapq.nlargest(cores, sizes))


def _unpacked_bytes(file: InputFile) -> int:
    return file.size * (3 if file.url.lower().endswith(_COMPRESSED) else 1)


def _record_bytes(spec: RowSpec, inputs: Mapping[str, Inputs]) -> float:
    if spec.recipe.blob_templates:  # Most of the input is blobs, and only those in a table are sure to be stored.
        return sum(file.size for found in inputs.values() for file in found.files if file.url.endswith(_TABLES))
    tokens = 0.0
    for name, found in inputs.items():
        unpacked = sum(map(_unpacked_bytes, found.files))
        tokens += unpacked / (2 if spec.recipe.sources[name].tokens else _TEXT_BYTES_A_TOKEN)
    spilled = tokens * spec.tokens.column_dtype.itemsize
    needs_merging = spilled > exchange.MAX_BUCKET_BYTES << GRID_BITS
    texts = tokens * _TEXT_BYTES_A_TOKEN if spec.recipe.decontaminate else 0
    if not spec.embeddings:
        return texts + (2 * spilled if needs_merging else spilled)
    if not spec.drops_after_embedding:  # Vectors then stay only until their shard is stored.
        return texts + 3 * spilled
    vector_bytes = sum(stored.row_bytes for field in spec.embeddings for stored in field.stored_fields())
    least_rows = tokens / spec.mode.length  # Unless most documents are truncated.
    return texts + 3 * spilled + least_rows * vector_bytes
