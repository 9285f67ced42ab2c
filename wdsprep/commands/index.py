"""`wdsprep index`: a manifest for tars that another tool wrote."""

import os
import posixpath
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from train_io.errors import DatasetError, NotFoundError, UnreachableError
from train_io.format.checksums import file_checksum, json_checksum
from train_io.format.index import index_name
from train_io.format.manifest import MANIFEST_NAME, IndexedTars, Manifest, Shard, Split, parse_manifest, read_manifest
from train_io.store import DEFAULT_PATIENCE
from train_io.store.client import concurrently
from train_io.store.files import Store, open_file, read_stamp
from train_io.store.filesystems import is_local, store_of
from train_io.store.patterns import Pattern, as_list, expand
from train_io.store.pointers import follow, options_for, pointer_to, require_no_secret
from wdsprep import __version__
from wdsprep.commands.array_scan import ArrayScan, tensors_of
from wdsprep.commands.tar_scan import scan_tar
from wdsprep.console import progress, warn
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.storage.folder import PARTIAL_FOLDER, Folder

REMOTE_THREADS = 8


class _Indexed(NamedTuple):
    shard: Shard
    suffixes: list[str]
    arrays: ArrayScan


def index(
    pattern: Pattern,
    output: str | os.PathLike[str],
    *,
    split: str = "train",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Manifest:
    """Give the tars that `pattern` names a manifest in `output`, which may be their folder or any other.

    The tars are only read. Splits that were indexed there before are kept. `storage_options` go where a reader's
    would: to the store of a remote `output`, and otherwise to that of the tars.
    """
    if not (split.isascii() and split.replace("_", "a").isalnum()):
        raise RecipeError(f"the split is named {split!r}. Use only letters, digits and _.")
    store = Folder(output, storage_options, DEFAULT_PATIENCE)
    folder, names = _folder_and_names(_tar_urls(pattern, store), store)
    pointer = pointer_to(folder, store)
    tars = follow(pointer, store)  # As a reader will, so that whatever is indexed can be read.
    earlier = _earlier_manifest(store, split, overwrite)
    kept = [shard for shard in earlier.all_shards if shard.split != split]
    _require_no_overlap(earlier, kept, {posixpath.join(pointer, name): tars.url_of(name) for name in names})

    def index_shard(name: str, cancelled: threading.Event) -> _Indexed:
        result = _index_shard(store.until(cancelled), tars, name, split, cancelled)
        bar.update()
        return result

    with progress("index", len(names), "task") as bar:
        results = concurrently(index_shard, names, 1 if tars.local else REMOTE_THREADS)
    rows = sum(each.shard.rows for each in results)
    if not rows:
        raise WdsprepError(f"the tars in {tars} hold no samples. A sample's files are named KEY.SUFFIX, as in 7.jpg.")

    shards = kept + [each.shard for each in results]
    splits = earlier.splits | {split: Split(rows)}
    listed = "train" if "train" in splits else next(iter(splits))
    members = list(dict.fromkeys(suffix for each in results for suffix in each.suffixes))
    found = IndexedTars(len(names), members, pointer, tensors_of([each.arrays for each in results], rows))
    manifest = Manifest(
        writer=f"wdsprep {__version__}",
        fingerprint=json_checksum(sorted((shard.split, shard.checksum) for shard in shards)),
        foreign=True,
        inputs=earlier.inputs | {split: msgspec.to_builtins(found)},
        splits=splits,
        shardlist=[shard for shard in shards if shard.split == listed],
        other_shards=[shard for shard in shards if shard.split != listed],
    )
    if manifest.tars(listed).folder:
        manifest.wids_version = 0
    data = manifest.to_bytes()
    published = parse_manifest(data, store.url_of(MANIFEST_NAME))  # Never publish one that a reader would refuse.
    store.publish(MANIFEST_NAME, [data])
    store.remove_if_empty(PARTIAL_FOLDER)
    return published


def _tar_urls(pattern: Pattern, store: Folder) -> list[str]:
    patterns = as_list(pattern)
    is_withheld = any(options_for(each, store) != store.options for each in patterns if not is_local(each))
    if is_withheld:
        warn(f"storage_options go only to {store_of(store.url)}. The tars get their keys from the environment.")
    urls = expand(patterns, None if is_withheld else store.options, DEFAULT_PATIENCE)
    for url in urls:
        if store_of(url) != store_of(store.url):  # So all of it is recorded.
            require_no_secret(url)
        if is_local(url) and os.path.isdir(url):
            raise RecipeError(f"{url} is a folder. Name its tars, as in '{url}/*.tar'.")
        if store_of(url) != store_of(urls[0]):
            raise RecipeError(
                f"{urls[0]} and {url} are not in one store, as the tars of a split must be. "
                "Index those of each store into a folder of their own, and give the loader a list of the folders."
            )
    return urls


def _folder_and_names(urls: list[str], store: Folder) -> tuple[str, list[str]]:
    """The output if it holds all the tars, or else the deepest folder that does; and their names in it."""
    shared = os.path.commonprefix(urls)  # noqa: RUF071 (It is cut at a slash below, and commonpath would spoil "://".)
    folder = store.url if shared.startswith(store.url_of("")) else shared.rpartition("/")[0]
    return folder or "/", [url.removeprefix(f"{folder}/") for url in urls]


def _require_no_overlap(earlier: Manifest, kept: list[Shard], new_urls: Mapping[str, str]) -> None:
    """`new_urls` are by their paths from the output, in which form all splits agree."""
    urls = {posixpath.normpath(path): url for path, url in new_urls.items()}
    pointers = {split: earlier.tars(split).folder for split in earlier.splits}
    for shard in kept:
        if url := urls.get(posixpath.normpath(posixpath.join(pointers[shard.split], shard.url))):
            raise WdsprepError(f"{url} is in the split {shard.split!r} already. Narrow the pattern.")


def _earlier_manifest(store: Folder, split: str, overwrite: bool) -> Manifest:
    try:
        earlier = read_manifest(store)
    except NotFoundError:
        return Manifest(splits={}, shardlist=[])
    except UnreachableError:
        raise
    except DatasetError as error:  # It may be another tool's file, which is not ours to replace.
        raise WdsprepError(f"{error} To index the folder afresh, move that file away.") from error
    if not earlier.foreign:
        raise WdsprepError(f"{store} holds a dataset that `wdsprep write` made, which needs no index.")
    if split in earlier.splits and not overwrite:
        raise WdsprepError(f"{store} has a split {split!r} already. Pass --overwrite, or name another split.")
    return earlier


def _index_shard(store: Folder, tars: Store, name: str, split: str, cancelled: threading.Event) -> _Indexed:
    client, place = tars.client.until(cancelled), tars.url_of(name)
    size = read_stamp(client, place).size or 0  # A folder need not have one.
    with open_file(client, place) as stream:
        scan = scan_tar(stream, size, place)
    data, rows = scan.index.to_bytes(), int(scan.index.rows[-1])
    store.publish(index_name(file_checksum(data)), [data])
    shard = Shard(name, rows, size, split, rows, scan.checksum, file_checksum(data))
    return _Indexed(shard, scan.suffixes, scan.arrays)
