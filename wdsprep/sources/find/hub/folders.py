"""An `hf` source that is a folder: one that `save_to_disk` wrote, or a copy of a Hub repository."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from train_io.errors import NotFoundError
from train_io.store.filesystems import is_local, local_path
from train_io.store.patterns import files_under
from train_io.store.storage import read_range
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.access import explaining_stores
from wdsprep.sources.find.hub.configs import CARD, choose_splits, data_paths, find_config, is_inside
from wdsprep.sources.find.listing import list_files
from wdsprep.sources.types import InputFile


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
