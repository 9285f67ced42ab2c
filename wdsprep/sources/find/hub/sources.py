"""The files of a recipe's Hub sources."""

from collections.abc import Mapping
from dataclasses import dataclass

from wdsprep.recipe.schema import Recipe
from wdsprep.sources.column_paths import folded
from wdsprep.sources.find.hub import settings
from wdsprep.sources.find.hub.client import not_cached
from wdsprep.sources.find.hub.configs import choose_splits, data_paths
from wdsprep.sources.find.hub.downloads import HubFile, download_all
from wdsprep.sources.find.hub.repository import Repository
from wdsprep.sources.render.columns import check_columns_of, require_names
from wdsprep.sources.render.templates import marked_paths, used_paths
from wdsprep.sources.types import InputFile

_LONG_DOWNLOAD_BYTES = 50 * 10**6


@dataclass(frozen=True)
class HubSource:
    commit: str
    files: list[InputFile]  # In the cache, or else on the Hub.
    pinned: list[InputFile]  # The same files on the Hub, which identify them wherever they are read from.


def find_hub_sources(recipe: Recipe, datasets: Mapping[str, str], *, download: bool) -> dict[str, HubSource]:
    """`datasets` has the Hub name of each such source."""
    repositories: dict[tuple[str, str], Repository] = {}  # Sources that share a revision must share its commit.
    commits, files = {}, {}
    for name, dataset in datasets.items():
        source = recipe.sources[name]
        key = (dataset, source.revision or "main")
        if key not in repositories:
            repositories[key] = Repository(name, source, dataset)
        commits[name], files[name] = repositories[key].commit, _files(recipe, name, repositories[key])

    lacking = {name: [file for file in files[name] if not file.cached()] for name in files}
    for name, absent in lacking.items():
        if absent and settings.is_offline():
            raise not_cached(absent[0].label)
        if download and sum(file.remote.size for file in absent) > _LONG_DOWNLOAD_BYTES:
            first = files[name][0].cached() or files[name][0].remote
            check_columns_of(recipe, name, first)
    if download:
        download_all(file for absent in lacking.values() for file in absent)
    return {
        name: HubSource(commits[name], [file.cached() or file.remote for file in own], [file.remote for file in own])
        for name, own in files.items()
    }


def _files(recipe: Recipe, name: str, repository: Repository) -> list[HubFile]:
    source, dataset = recipe.sources[name], repository.dataset
    config = repository.config(name, source.config)
    if config.columns and not source.map:
        true_names = [path for path in marked_paths(recipe, name) if folded(path) in map(folded, config.columns)]
        require_names(used_paths(recipe, name, true_names), config.columns, dataset)
    splits = choose_splits(dataset, f"sources.{name}", config.splits, source.split)
    paths = dict.fromkeys(path for split in splits for path in data_paths(dataset, split, config.splits[split]))
    return [repository.file(path, config.delimiter) for path in paths]
