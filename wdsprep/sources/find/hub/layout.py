"""Which files of a dataset repository make up a config's splits. `datasets` supplies the rules."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError, closest
from wdsprep.sources.formats.sniffing import FORMATS, suffix_of

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d{4}\.parquet")  # As in refs/convert/parquet.
# Other keys of a card's config change how its files are parsed.
_UNDERSTOOD = {
    "config_name",
    "data_files",
    "data_dir",
    "default",
    "description",
    "version",
    "features",
    "sep",
    "delimiter",
}
_OTHER_WAYS = "Add revision: refs/convert/parquet for the Hub's converted copy, or name its raw data with files:"
_KINDS = FORMATS | {".tar": "tar"}
_PREFERRED = ["text", "csv", "tsv", "json", "tar", "arrow", "parquet"]  # On a tie, the last.


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[str]]  # Paths within the repository.
    columns: list[str] = field(default_factory=list)  # Where the card lists them.
    delimiter: str | None = None


def find_layout(dataset: str, setting: str, paths: Collection[str], readme: str, config: str | None) -> Layout:
    card = _card(dataset, readme)
    configs = {str(entry.get("config_name", "default")): entry for entry in _entries(card.get("configs"))}
    if not configs and f"{dataset.rpartition('/')[2]}.py" in paths:
        raise RecipeError(f"{setting}.hf: {dataset} is built by a script, and scripts are never run. " + _OTHER_WAYS)
    converted = [_CONVERTED.fullmatch(path) for path in sorted(paths) if suffix_of(path) in _KINDS.keys() - {".md"}]
    if not configs and converted and all(converted):
        exports: dict[str, dict[str, list[str]]] = {}
        for found in filter(None, converted):
            exports.setdefault(found["config"], {}).setdefault(found["split"], []).append(found[0])
        return Layout(exports[_choose_config(dataset, setting, {name: {} for name in exports}, config)])
    name = _choose_config(dataset, setting, configs or {"default": {}}, config)
    entry = configs.get(name, {})
    if unknown := [
        key for key, value in entry.items() if key not in _UNDERSTOOD and (key, value) != ("encoding", "utf-8")
    ]:
        raise RecipeError(
            f"{setting}.hf: the card of {dataset} reads its files with the unsupported option {unknown[0]}. "
            + _OTHER_WAYS
        )
    infos = [info for info in _entries(card.get("dataset_info")) if str(info.get("config_name", "default")) == name]
    columns = [str(feature.get("name")) for info in infos for feature in _entries(info.get("features"))]
    delimiter = entry.get("delimiter") or entry.get("sep")
    return Layout(_resolve(dataset, paths, entry), columns, delimiter and str(delimiter))


def choose_splits(dataset: str, setting: str, splits: Collection[str], wanted: list[str] | None) -> list[str]:
    wanted = wanted or (list(splits) if len(splits) == 1 else ["train"])
    for split in wanted:
        if split not in splits:
            fix = "For a part of it, use limit." if "[" in split else _suggestion(split, splits, "split")
            raise RecipeError(f"{setting}.split: {dataset} has no split {split}, only {_listed(splits)}. {fix}")
    return list(dict.fromkeys(wanted))


def data_paths(dataset: str, split: str, paths: list[str]) -> list[str]:
    """Like `datasets`, take the files of the commonest format."""
    kinds = {path: _KINDS.get(suffix_of(path)) for path in paths}
    counts = Counter(kind for path, kind in kinds.items() if kind and suffix_of(path) != ".md")
    if not counts:
        raise WdsprepError(
            f"the split {split} of {dataset} has no file in a known format, only {_listed(paths) or 'none'}. "
            "Add revision: refs/convert/parquet for the Hub's converted copy"
        )
    chosen = max(counts, key=lambda kind: (counts[kind], _PREFERRED.index(kind)))
    if others := {path: None for path in paths if kinds[path] != chosen or suffix_of(path) == ".md"}:
        note(f"{dataset}: reading the {chosen} files, and leaving out {_listed(others)}")
    return [path for path in paths if path not in others]


def _card(dataset: str, readme: str) -> dict[str, Any]:
    found = _FRONT_MATTER.match(readme.removeprefix("\ufeff"))
    try:
        card = yaml.load(found[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if found else None
    except (yaml.YAMLError, ValueError) as error:
        raise WdsprepError(f"the YAML in the README.md of {dataset} is damaged: {error}") from error
    return card if isinstance(card, dict) else {}


def _entries(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]


def _choose_config(dataset: str, setting: str, configs: Mapping[str, Mapping[str, Any]], wanted: str | None) -> str:
    defaults = [
        name for name, entry in configs.items() if entry.get("default") or name == "default" or len(configs) == 1
    ]
    if wanted is None and defaults:
        return defaults[0]
    if wanted is None:
        raise RecipeError(f"{setting}: {dataset} has the configs {_listed(configs)}. Add config: with one of them")
    if wanted not in configs:
        fix = _suggestion(wanted, configs, "config")
        raise RecipeError(f"{setting}.config: {dataset} has no config {wanted}, only {_listed(configs)}. {fix}")
    return wanted


def _resolve(dataset: str, paths: Collection[str], entry: Mapping[str, Any]) -> dict[str, list[str]]:
    """Match the patterns against empty copies of the files.

    Given the Hub itself, `datasets` would retry for many minutes and then fall back on any cached revision.
    """
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for path in paths:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).touch()
        base = f"{root}/{_inside(dataset, entry.get('data_dir') or '')}".rstrip("/")
        try:
            patterns = sanitize_patterns(entry["data_files"]) if entry.get("data_files") else get_data_patterns(base)
        except FileNotFoundError:
            raise WdsprepError(f"{dataset} has no data files. Check its name and revision") from None
        except (ValueError, TypeError) as error:
            raise WdsprepError(f"the data_files in the card of {dataset} are damaged: {error}") from error
        splits: dict[str, dict[str, None]] = {}
        for split, globs in patterns.items():
            matched = splits.setdefault(str(split), {})
            for pattern in globs:
                try:
                    found = resolve_pattern(_inside(dataset, pattern), base)
                except FileNotFoundError:
                    if not re.search(r"[*?\[]", pattern):
                        raise WdsprepError(f"the card of {dataset} lists {pattern}, which it lacks") from None
                    found = []
                matched |= dict.fromkeys(Path(name).resolve().relative_to(root).as_posix() for name in found)
        return {split: list(matched) for split, matched in splits.items()}


def _inside(dataset: str, path: Any) -> str:
    if not is_inside(str(path)):
        raise WdsprepError(f"the card of {dataset} points outside it, at {path}. Name that data with files: instead")
    return str(path)


def is_inside(path: str) -> bool:
    return not (path.startswith(("/", "~")) or ".." in path.split("/") or "://" in path or "::" in path)


def _listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def _suggestion(word: str, choices: Collection[str], key: str) -> str:
    return f"Did you mean {guess}?" if (guess := closest(word, choices)) else f"Set {key} to one of them."
