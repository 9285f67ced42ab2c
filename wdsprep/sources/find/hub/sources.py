"""The files of an `hf` source: a Hub dataset, a copy of its repository, or a folder that `save_to_disk` wrote."""

import json
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train_io.errors import NotFoundError
from train_io.store.client import concurrently
from train_io.store.files import read_range
from train_io.store.filesystems import is_local, local_path
from train_io.store.patterns import files_under
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.sources.column_paths import folded
from wdsprep.sources.find.access import explaining_stores
from wdsprep.sources.find.hub.configs import CARD, choose_splits, data_paths, find_config, is_inside
from wdsprep.sources.find.hub.repository import Repository
from wdsprep.sources.find.listing import list_files
from wdsprep.sources.render.columns import check_columns_of, require_names
from wdsprep.sources.render.templates import marked_paths, used_paths
from wdsprep.sources.types import InputFile

_DOWNLOADS_AT_ONCE = 3
_LONG_DOWNLOAD_BYTES = 50 * 10**6
_SECONDS_TO_CLEAN_UP = 5  # A download that is stopped deletes its unfinished file.


@dataclass(frozen=True)
class HubSource:
    """The files of a repository that one source reads."""

    repository: Repository
    paths: list[str]
    delimiter: str | None

    def lacking_paths(self) -> list[str]:
        return [path for path in self.paths if not self.repository.cached(path)]

    def files(self) -> list[InputFile]:
        """In the cache, or else on the Hub."""
        files = [self.repository.cached(path) or self.repository.remote(path) for path in self.paths]
        return [replace(file, delimiter=self.delimiter) for file in files]

    def pinned(self) -> list[InputFile]:
        """The same files on the Hub, which identify them wherever they are read from."""
        return [replace(self.repository.remote(path), delimiter=self.delimiter) for path in self.paths]


@explaining_stores()
def find_hub_sources(recipe: Recipe, datasets: Mapping[str, str], *, download: bool) -> dict[str, HubSource]:
    """`datasets` has the Hub name of each such source."""
    repositories: dict[tuple[str, str], Repository] = {}  # Sources that share a revision must share its commit.
    found = {}
    for name, dataset in datasets.items():
        key = (dataset, recipe.sources[name].revision or "main")
        if key not in repositories:
            repositories[key] = Repository(name, recipe.sources[name], dataset)
        found[name] = _hub_source(recipe, name, repositories[key])

    for name, source in found.items():
        _check_early(recipe, name, source, download)
    if download:
        files = [(source.repository, path) for source in found.values() for path in source.lacking_paths()]
        concurrently(_download, files, _DOWNLOADS_AT_ONCE, _SECONDS_TO_CLEAN_UP)
    return found


def _check_early(recipe: Recipe, name: str, source: HubSource, download: bool) -> None:
    """For the errors that would otherwise show only after a long download, or while a file is streamed."""
    lacking = source.lacking_paths()
    is_short = sum(source.repository.remote(path).size for path in lacking) <= _LONG_DOWNLOAD_BYTES
    if not lacking or (download and is_short):
        return
    source.repository.check_access(lacking[0])
    if download:
        check_columns_of(recipe, name, source.files()[0])


def _download(file: tuple[Repository, str], cancelled: threading.Event) -> None:
    repository, path = file
    repository.download(path, cancelled)


def _hub_source(recipe: Recipe, name: str, repository: Repository) -> HubSource:
    source, dataset = recipe.sources[name], repository.dataset
    config = repository.config(name, source.config)
    if config.columns and not source.map:
        true_names = [path for path in marked_paths(recipe, name) if folded(path) in map(folded, config.columns)]
        require_names(used_paths(recipe, name, true_names), config.columns, dataset)
    splits = choose_splits(dataset, f"sources.{name}", config.splits, source.split)
    paths = dict.fromkeys(path for split in splits for path in data_paths(dataset, split, config.splits[split]))
    return HubSource(repository, list(paths), config.delimiter)


def is_folder(hf: str) -> bool:
    return "://" in hf or hf.startswith(("/", ".", "~")) or os.path.isdir(hf)


def folder_files(name: str, source: Source, folder: str) -> list[InputFile]:
    setting = f"sources.{name}"
    folder = local_path(folder) if is_local(folder) else folder.rstrip("/")
    if is_local(folder) and not os.path.isdir(folder):
        raise WdsprepError(f"{setting}.hf: {folder} is no folder. For a file, write files: for hf:")
    if saved := _saved_splits(source, folder):
        splits = choose_splits(folder, setting, saved, source.split)
        return list_files(name, source, [url for split in splits for url in _saved_files(source, saved[split])])
    if not is_local(folder):
        raise RecipeError(
            f"{setting}.hf: {folder} has no state.json, so save_to_disk did not write it. "
            "Give a Hub dataset as namespace/name, and other data as files:"
        )
    paths = [os.path.relpath(path, folder) for path in files_under(folder)]
    config = find_config(folder, setting, paths, Path(folder, CARD) if CARD in paths else None, source.config)
    splits = choose_splits(folder, setting, config.splits, source.split)
    urls = [f"{folder}/{path}" for split in splits for path in data_paths(folder, split, config.splits[split])]
    return [replace(file, delimiter=config.delimiter) for file in list_files(name, source, urls)]


def _saved_splits(source: Source, folder: str) -> dict[str, str]:
    """Each split's folder. Such a dataset has one config and one revision, whatever the recipe calls them."""
    if (several := _read_json(source, f"{folder}/dataset_dict.json")) is not None:
        return {split: f"{folder}/{split}" for split in _checked_names(several.get("splits"), folder)}
    if (one := _read_json(source, f"{folder}/state.json")) is not None:
        return {str(one.get("_split") or "train"): folder}
    return {}


def _saved_files(source: Source, folder: str) -> list[str]:
    names = (_read_json(source, f"{folder}/state.json") or {}).get("_data_files")
    if isinstance(names, list):
        names = [entry.get("filename") for entry in names if isinstance(entry, dict)]
    return [f"{folder}/{name}" for name in _checked_names(names, folder)]


def _checked_names(names: Any, folder: str) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) and is_inside(name) for name in names):
        raise WdsprepError(f"{folder} is incomplete or damaged. Write it again with save_to_disk")
    return names


@explaining_stores()
def _read_json(source: Source, url: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(read_range(source.client(url), url)))
    except NotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise WdsprepError(f"{url} is damaged ({error}). Write the folder again with save_to_disk") from error
