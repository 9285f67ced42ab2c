"""The names of a column's classes, which `datasets` saves as a ClassLabel in a Parquet or Arrow file's schema."""

import json
from typing import Any

from train_io.errors import redact
from train_io.store.filesystems import is_local
from wdsprep.errors import RecipeError
from wdsprep.recipe.schema import Recipe, Source
from wdsprep.sources.column_paths import look_up
from wdsprep.sources.formats.columnar import schema_of
from wdsprep.sources.formats.sniffing import sniff
from wdsprep.sources.render.templates import parse_templates
from wdsprep.sources.rows import BadRow
from wdsprep.sources.types import InputFile


def class_names(recipe: Recipe, name: str, key: str, files: list[InputFile]) -> list[str] | None:
    """Those of the one column that the template `key` consists of, as the files have them before any map."""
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
