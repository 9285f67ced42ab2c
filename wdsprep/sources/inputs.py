"""Finding every source's files, and what they show before any long work: faults, and the names of classes."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import xxhash

from train_io.errors import redact
from train_io.store.filesystems import is_local, is_served_by_http
from wdsprep.errors import RecipeError
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.column_paths import folded, look_up
from wdsprep.sources.find.access import open_stored, read_small
from wdsprep.sources.find.listing import list_files
from wdsprep.sources.formats.columnar import schema_of
from wdsprep.sources.formats.files import row_of
from wdsprep.sources.formats.sniffing import sniff, suffix_of
from wdsprep.sources.formats.tokens import token_layout
from wdsprep.sources.objects.copies import NO_COPIES, RowCopies
from wdsprep.sources.render.columns import check_columns_of, check_header
from wdsprep.sources.render.templates import parse_templates
from wdsprep.sources.render.values import filled_in, texts_of
from wdsprep.sources.rows import BadRow, RowBatch
from wdsprep.sources.types import InputFile, Inputs

_HEADERS_CHECKED = 100


def find_inputs(
    recipe: Recipe, copies: RowCopies = NO_COPIES, *, download: bool = True, own_output: Collection[str] = ()
) -> dict[str, Inputs]:
    """The files of each source, and of `rows` those that are copied so far.

    Without `download`, Hub files that are not in the cache are left to be streamed.
    """
    for name in recipe.sources:
        parse_templates(recipe, name)
        _check_storage_options(name, recipe.sources[name])
    inputs, on_hub = {}, {}
    for name, source in recipe.sources.items():
        if source.rows:
            continue
        if source.hf is None:
            files = list_files(name, source, source.files or source.shards or source.tokens or [], own_output)
        else:
            from wdsprep.sources.find.hub.sources import folder_files, is_folder

            if not is_folder(source.hf):
                on_hub[name] = source.hf
                continue
            files = folder_files(name, source, source.hf)
        _check_first_file(recipe, name, files)
        inputs[name] = Inputs(files, _fingerprint(source, files, _used_names(recipe, name, files)))
    for name, copy in copies.items():  # After the files, as an iterator cannot be read again.
        inputs[name] = copy.inputs()
        check_columns_of(recipe, name, inputs[name].files[0])
    if on_hub:  # Last, so that no download precedes the news of a missing file.
        from wdsprep.sources.find.hub.sources import find_hub_sources

        for name, found in find_hub_sources(recipe, on_hub, download=download).items():
            files = found.files()
            _check_first_file(recipe, name, files)
            fingerprint = _fingerprint(recipe.sources[name], found.pinned())
            inputs[name] = Inputs(files, fingerprint, found.repository.commit)
    return {name: inputs[name] for name in recipe.sources}


def _check_storage_options(name: str, source: Source) -> None:
    """fsspec's stores refuse what they do not know. Web servers and the Hub are read without it."""
    remote = [url for url in source.files or source.shards or source.tokens or [source.hf or ""] if not is_local(url)]
    if source.hf and not remote and not os.path.isabs(source.hf):
        unused, known = [key for key in source.storage_options if key != "headers"], "headers. A token goes in HF_TOKEN"
    elif remote and all(is_served_by_http(url) for url in remote):
        from train_io.store.web import unused_options

        unused = unused_options(remote[0], source.storage_options)
        known = "headers, auth, params, cookies and ssl: false, and for hf:// also token and endpoint"
    else:
        return
    if unused:
        raise RecipeError(f"sources.{name}.storage_options.{unused[0]} would be ignored. This source takes {known}.")


def _check_first_file(recipe: Recipe, name: str, files: list[InputFile]) -> None:
    source = recipe.sources[name]
    if first := next((file for file in files if file.size), None):
        if source.tokens:
            token_layout(source, first)
        else:
            check_columns_of(recipe, name, first)
            for file in filter(lambda file: file.size, files[:_HEADERS_CHECKED] if is_local(first.url) else [first]):
                check_header(name, source, file)


def _used_names(recipe: Recipe, name: str, files: list[InputFile]) -> Iterator[str]:
    """Under `format: file`, the names are data: the last two steps of a path, or all of it if that is kept."""
    if recipe.sources[name].format != "file":
        return
    as_text = [path for each in parse_templates(recipe, name).values() if each.role != "blob" for path in each.paths]
    steps = slice(None if "path" in map(folded, as_text) else -2, None)
    yield from ("/".join(redact(file.url).partition("::")[0].split("/")[steps]) for file in files)


def _fingerprint(source: Source, files: list[InputFile], names: Iterable[str] = ()) -> str:
    by_content = sum(file.size for file in files if is_local(file.url)) <= limits.HASHED_SOURCE_BYTES
    digest = xxhash.xxh3_128()
    for name in names:
        digest.update(ascii(name).encode())
    for file in files:
        version = _content_hash(source, file) if by_content and is_local(file.url) else file.stamp
        digest.update(ascii((version, suffix_of(file.url), file.delimiter)).encode())  # All that decides its rows.
    return digest.hexdigest()


def _content_hash(source: Source, file: InputFile) -> str:
    if file.size <= limits.SMALL_FILE_BYTES:
        return xxhash.xxh3_128_hexdigest(read_small(source, file))
    digest = xxhash.xxh3_128()
    with open_stored(source, file) as stream:
        while data := stream.read(min(file.size, 1 << 18)):
            digest.update(data)
    return digest.hexdigest()


def listed_values(recipe: Recipe, name: str, key: str, files: list[InputFile]) -> set[str]:
    """What the template `key` gives for all of a source's rows, where the list of its files shows that."""
    source, template, values = recipe.sources[name], parse_templates(recipe, name)[key], set()
    if source.format != "file" or source.map:
        return set()
    for start in range(0, len(files), limits.BATCH_ROWS):
        rows = RowBatch.from_rows(list(map(row_of, files[start : start + limits.BATCH_ROWS])), str, 0)
        texts = {path: texts_of(rows, path, objects=False) for path in template.paths}
        values.update(filled_in(template, texts, rows.count).to_pylist())
    return values


def class_names(recipe: Recipe, name: str, key: str, files: list[InputFile]) -> list[str] | None:
    """Those of the one column that the template `key` consists of, as the files have them before any map.

    `datasets` saves them as a ClassLabel in a Parquet or Arrow file's schema.
    """
    source, template = recipe.sources[name], parse_templates(recipe, name)[key]
    if template.literals != ("", "") or not files:
        return None
    first, *others = files if is_local(files[0].url) else [files[0], files[-1]]
    names = _names_in(source, first, template.paths[0])
    for file in others if names else []:
        if _names_in(source, file, template.paths[0]) not in (names, None):
            raise RecipeError(
                f"{template.setting}: {redact(first.url)} and {redact(file.url)} number their classes differently. "
                "Make them two sources, which are then matched by their classes' names."
            )
    return names


def _names_in(source: Source, file: InputFile, path: str) -> list[str] | None:
    sniffed = sniff(source, file)
    if sniffed is None or sniffed.format not in ("parquet", "arrow"):
        return None
    try:
        features = json.loads((schema_of(sniffed).metadata or {})[b"huggingface"])["info"]["features"]
        feature: Any = look_up(features, path)
        feature = feature.get("feature", feature)  # Each row may have a list of them.
        names = list(map(str, feature["names"])) if feature["_type"] == "ClassLabel" else []
        return names if len(set(names)) == len(names) > 0 else None  # ImageNet has two that are called crane.
    except (BadRow, AttributeError, KeyError, TypeError, ValueError):
        return None
