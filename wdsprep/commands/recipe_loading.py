"""A recipe from a file or a dict, with the command line's edits applied and its paths made absolute."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from train_io.store.filesystems import is_local
from wdsprep.errors import RecipeError
from wdsprep.fields import KEPT_KINDS
from wdsprep.recipe.layer import EmbedFunction, LayerRecipe, embed_shorthand_key
from wdsprep.recipe.messages import explain
from wdsprep.recipe.objects import PickledFunction
from wdsprep.recipe.schema import Embed, Recipe, Tokenizer
from wdsprep.recipe.source import Source
from wdsprep.recipe.values import is_shorthand
from wdsprep.recipe.yaml_text import KeyPath, YamlText, is_free_form, is_template

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]
MAX_RECIPE_BYTES = 4 << 20
_SHORTHANDS = {"tokenizer": "name", "base": "url", "output": "url", "map": "fn"}
_ENTRY_SHORTHANDS: dict[KeyPath, str] = {("embed",): "model", ("keep",): "text"}
_KEYS_OF_KIND = {"files": (), "shards": (), "rows": (), "tokens": ("dtype",), "hf": ("config", "revision", "split")}
_DATA_FILE = re.compile(r"\.(jsonl|csv|tsv|parquet|npy|bin|gz|zst|bz2|xz)$", re.IGNORECASE)
_FOR_DATA_FILES = (
    "Name a data file in a recipe, as in sources: {web: {files: FILE}}; "
    "or write it without one: wdsprep write FILE -o OUT --tokenizer NAME --pack 2048."
)
_KEPT_ENTRY = re.compile(r"\{\s*\w+\s*:\s")  # Keys, as in {number: "{price}"}, and no template.


def load_recipe(
    recipe: RecipeLike, overrides: Mapping[str, Any] | None = None, limit: int | None = None
) -> Recipe | LayerRecipe:
    """`overrides` maps dotted keys to values, where None removes the key. `limit` caps the sources' splits."""
    lines: dict[KeyPath, int] = {}
    if isinstance(recipe, Mapping):
        place, folder, content = "the recipe", Path.cwd(), _plain(recipe)
    else:
        place, path = os.fspath(recipe), Path(recipe).expanduser().absolute()
        if _DATA_FILE.search(path.name):
            raise RecipeError(f"{place} is not a recipe. {_FOR_DATA_FILES}")
        text = YamlText(_read(path, place), place)
        folder, content, lines = path.parent.resolve(), _plain(text.parse()), text.lines
        if not isinstance(content, dict):
            raise RecipeError(
                f"{place} is not a recipe, which has keys such as sources and sequence. {_FOR_DATA_FILES}"
            )
    for key, value in (overrides or {}).items():
        edited = _set(content, key, value)
        lines = {path: line for path, line in lines.items() if path[: len(edited)] != edited}
        content = _plain(content)
    try:
        schema = LayerRecipe if "base" in content else Recipe
        checked = schema.model_validate(content, context=[kind.Settings for kind in KEPT_KINDS])
    except ValidationError as error:
        raise RecipeError(explain(error, place, lines)) from None
    if limit is not None and limit < 1:
        raise RecipeError(f"the limit is {limit}, and must be at least 1.")
    if isinstance(checked, LayerRecipe):
        return _layer_with_absolute_paths(checked, _Paths(folder))
    loaded = _with_absolute_paths(checked, _Paths(folder))
    return loaded if limit is None else loaded.model_copy(update={"limit": dict.fromkeys(loaded.splits, limit)})


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and the value of `--set key=value`."""
    key, equals, text = setting.partition("=")
    if not equals or not key:
        raise RecipeError(f"--set {setting} has no value. Write it as in --set sequence.length=512.")
    path = tuple(key.split("."))
    is_kept_entry = len(path) == 2 and path[0] == "keep" and _KEPT_ENTRY.match(text)
    if (
        text not in ("", "null")
        and is_template(path)
        and not is_kept_entry
        and not re.fullmatch(r"""(["']).*\1""", text)
    ):
        return key, text  # As YAML, "{a}: {b}" would be an error and " {a}" would lose its space.
    if re.match(r"\{[^:}]*\}.", text) or text.startswith("*"):
        return key, text  # A pattern of files.
    return key, YamlText(text, f"--set {key}").parse(path)


def _read(path: Path, place: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot read the recipe {place}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_RECIPE_BYTES:
        raise RecipeError(f"{place} is over the {MAX_RECIPE_BYTES:,} bytes that a recipe may have. Is it a data file?")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"{place}:{line}: this is not UTF-8 text. Save the recipe as UTF-8.") from error


def _plain(value: Any, path: KeyPath = ()) -> Any:
    """A copy with paths as strings, and without keys whose value is null."""
    if path[:1] == ("sources",) and path[2:] == ("rows",):  # Data, of any size.
        return value
    if isinstance(value, Mapping) and callable(value.get("fn")) and isinstance(args := value.get("args"), Mapping):
        return _plain({**value, "args": None}, path) | {"args": dict(args)}  # A callable's may be any objects.
    if isinstance(value, Mapping):
        keeps_null = is_free_form(path) or path == ("sources",)
        return {key: _plain(item, (*path, key)) for key, item in value.items() if item is not None or keeps_null}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, at)) for at, item in enumerate(value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _key_path(key: str) -> tuple[str, ...]:
    """A field under `where` may have dots of its own, as json.width has."""
    if found := re.fullmatch(r"(filter)\.(where)\.(.+?)(?:\.(min|max))?", key):
        return tuple(filter(None, found.groups()))
    return tuple(key.split("."))


def _set(content: dict[str, Any], key: str, value: Any) -> KeyPath:
    *parents, last = path = _key_path(key)
    section = content
    for depth, name in enumerate(parents):
        short = _ENTRY_SHORTHANDS.get(tuple(parents[:depth])) or _SHORTHANDS.get(name)
        if short and is_shorthand(section.get(name)):
            section[name] = {embed_shorthand_key(section[name]) if short == "model" else short: section[name]}
        if parents == ["dedup"] and not isinstance(section.get(name), dict):
            if value is None:  # An empty section would turn dedup on.
                return path
            section[name] = {}  # Its keys take the place of true or false.
        section = section.setdefault(name, {})
        if not isinstance(section, dict):
            raise RecipeError(f"cannot set {key}: {'.'.join(parents[: depth + 1])} has no keys. Set it as a whole.")
    if value is None:
        section.pop(last, None)
        return path
    if len(parents) == 2 and parents[0] == "sources" and last in _KEYS_OF_KIND:
        for kind in (_KEYS_OF_KIND.keys() - {last}) & section.keys():  # The new input replaces the old one.
            for stale in (kind, *_KEYS_OF_KIND[kind]):
                section.pop(stale, None)
    section[last] = value
    return path


@dataclass(frozen=True)
class _Paths:
    """Makes those of a recipe absolute."""

    folder: Path

    def of_url(self, url: str) -> str:
        if not is_local(url):
            return url
        return os.path.abspath(self.folder / os.path.expanduser(url.removeprefix("file://")))

    def of_folder_or_hub_name(self, name: str) -> str:
        return self.of_url(name) if name.startswith((".", "~", "/")) or os.path.exists(self.of_url(name)) else name

    def of_function(self, spec: str | PickledFunction) -> str | PickledFunction:
        if not isinstance(spec, str):
            return spec
        file = spec.rpartition(":")[0]
        return self.of_url(file) + spec.removeprefix(file) if file.endswith(".py") else spec

    def of_embed(self, entry: Embed | EmbedFunction) -> Any:
        if isinstance(entry, Embed):
            return _edited(entry, model=self.of_folder_or_hub_name(entry.model))
        transform = entry.sample_transform and self.of_function(entry.sample_transform)
        return _edited(entry, fn=self.of_function(entry.fn), sample_transform=transform)


def _edited(section: Any, **changes: Any) -> Any:
    return section.model_copy(update=changes)


def _with_absolute_paths(recipe: Recipe, paths: _Paths) -> Recipe:
    def resolved(source: Source) -> Source:
        changes: dict[str, Any] = {"hf": source.hf and paths.of_folder_or_hub_name(source.hf)}
        for kind in ("files", "shards", "tokens"):
            changes[kind] = getattr(source, kind) and [paths.of_url(url) for url in getattr(source, kind)]
        return _edited(source, map=source.map and _edited(source.map, fn=paths.of_function(source.map.fn)), **changes)

    def resolved_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
        template = tokenizer.chat_template and paths.of_url(tokenizer.chat_template)
        name = paths.of_folder_or_hub_name(tokenizer.name) if isinstance(tokenizer.name, str) else tokenizer.name
        return _edited(tokenizer, name=name, chat_template=template)

    against = list(map(paths.of_url, recipe.against))
    return _edited(
        recipe,
        sources={name: resolved(source) for name, source in recipe.sources.items()},
        dedup=_edited(recipe.dedup, against=against) if against else recipe.dedup,
        tokenizer=recipe.tokenizer and resolved_tokenizer(recipe.tokenizer),
        embed={name: paths.of_embed(entry) for name, entry in recipe.embed.items()},
        output=_edited(recipe.output, url=recipe.output.url and paths.of_url(recipe.output.url)),
    )


def _layer_with_absolute_paths(recipe: LayerRecipe, paths: _Paths) -> LayerRecipe:
    return _edited(
        recipe,
        base=_edited(recipe.base, url=paths.of_url(recipe.base.url)),
        embed={name: paths.of_embed(entry) for name, entry in recipe.embed.items()},
        output=_edited(recipe.output, url=recipe.output.url and paths.of_url(recipe.output.url)),
    )
