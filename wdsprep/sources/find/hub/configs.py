"""Which files of a dataset repository make up a config's splits. `datasets` supplies the rules."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError, closest
from wdsprep.sources.formats.registry import FORMAT_OF_SUFFIX, FORMATS
from wdsprep.sources.formats.sniffing import suffix_of

CARD = "README.md"
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d{4}\.parquet")  # As in refs/convert/parquet.
_PARTIAL = "partial-"  # Starts the name of a converted split that holds only the first 5 GB or so.
# Other keys of a card's config change how its files are parsed.
_DESCRIPTIVE_KEYS = {"config_name", "default", "description", "version", "features"}
_UNDERSTOOD_KEYS = _DESCRIPTIVE_KEYS | {"data_files", "data_dir", "sep", "delimiter"}
_OTHER_WAYS = "Add revision: refs/convert/parquet for the Hub's converted copy, or name its raw data with files:"
_FORMAT_OF_SUFFIX = FORMAT_OF_SUFFIX | {".tar": "tar"}


@dataclass(frozen=True)
class DatasetConfig:
    splits: dict[str, list[str]]  # Each split's paths within the repository.
    columns: list[str] = field(default_factory=list)  # Where the card lists them.
    delimiter: str | None = None


def find_config(
    dataset: str, setting: str, paths: Collection[str], card_path: Path | None, wanted: str | None
) -> DatasetConfig:
    """The config `wanted`, or the default one, of a repository that holds `paths`."""
    try:
        card = (metadata_load(card_path) if card_path else None) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise WdsprepError(f"the {CARD} of {dataset} is damaged: {error}. {_OTHER_WAYS}") from error
    entries = _by_config(card.get("configs"))
    if not entries and f"{dataset.rpartition('/')[2]}.py" in paths:
        raise RecipeError(f"{setting}.hf: {dataset} is built by a script, and scripts are never run. {_OTHER_WAYS}")
    if not entries and (converted := _converted_configs(paths)):
        return DatasetConfig(converted[_choose_config(dataset, setting, {name: {} for name in converted}, wanted)])
    name = _choose_config(dataset, setting, entries or {"default": {}}, wanted)
    entry = entries.get(name, {})
    for key, value in entry.items():
        if key not in _UNDERSTOOD_KEYS and (key, value) != ("encoding", "utf-8"):
            problem = f"the card of {dataset} reads its files with the unsupported option {key}"
            raise RecipeError(f"{setting}.hf: {problem}. {_OTHER_WAYS}")
    features = _by_config(card.get("dataset_info")).get(name, {}).get("features")
    columns = [str(feature.get("name")) for feature in _mappings(features)]
    delimiter = entry.get("delimiter") or entry.get("sep")
    return DatasetConfig(_match_splits(dataset, paths, entry), columns, delimiter and str(delimiter))


def choose_splits(dataset: str, setting: str, splits: Collection[str], wanted: list[str] | None) -> list[str]:
    only_split = [split.removeprefix(_PARTIAL) for split in splits] if len(splits) == 1 else None
    wanted = wanted or only_split or ["train"]
    for split in wanted:
        if split not in splits and _PARTIAL + split in splits:
            raise RecipeError(
                f"{setting}.split: this revision of {dataset} holds only the start of {split}. Write "
                f"split: {_PARTIAL}{split} to take that; for all of it, name the raw data with files:"
            )
        if split not in splits:
            fix = "For a part of it, use limit." if "[" in split else _suggestion(split, splits, "split")
            raise RecipeError(f"{setting}.split: {dataset} has no split {split}, only {_listed(splits)}. {fix}")
    return list(dict.fromkeys(wanted))


def data_paths(dataset: str, split: str, paths: list[str]) -> list[str]:
    """Like `datasets`, take the files of the commonest format."""
    kinds = {path: _FORMAT_OF_SUFFIX.get(suffix_of(path)) for path in paths}
    counts = Counter(kind for path, kind in kinds.items() if kind and suffix_of(path) != ".md")
    if not counts:
        raise WdsprepError(
            f"the split {split} of {dataset} has no file in a known format, only {_listed(paths) or 'none'}. "
            "Add revision: refs/convert/parquet for the Hub's converted copy"
        )
    chosen = max(counts, key=lambda kind: (counts[kind], list(FORMATS).index(kind)))
    if others := {path: None for path in paths if kinds[path] != chosen or suffix_of(path) == ".md"}:
        note(f"{dataset}: reading the {chosen} files, and leaving out {_listed(others)}")
    return [path for path in paths if path not in others]


def _converted_configs(paths: Collection[str]) -> dict[str, dict[str, list[str]]]:
    """The paths by config and split, if all the data is laid out as in the Hub's converted copies."""
    configs: dict[str, dict[str, list[str]]] = {}
    for path in sorted(paths):
        if found := _CONVERTED.fullmatch(path):
            configs.setdefault(found["config"], {}).setdefault(found["split"], []).append(path)
        elif suffix_of(path) in _FORMAT_OF_SUFFIX.keys() - {".md"}:
            return {}
    return configs


def _mappings(value: Any) -> list[dict[str, Any]]:
    """A card gives one mapping or a list of them."""
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]


def _by_config(value: Any) -> dict[str, dict[str, Any]]:
    return {str(entry.get("config_name", "default")): entry for entry in _mappings(value)}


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


def _match_splits(dataset: str, paths: Collection[str], entry: Mapping[str, Any]) -> dict[str, list[str]]:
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
