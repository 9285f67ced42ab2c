"""`wdsprep index`: a manifest for tars that another tool wrote."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from train_io.errors import DatasetError, NotFoundError, UnreachableError
from train_io.format.checksums import file_checksum, json_checksum
from train_io.format.index import index_name
from train_io.format.manifest import MANIFEST_NAME, Manifest, Shard, Split, parse_manifest, read_manifest
from train_io.store import DEFAULT_PATIENCE
from train_io.store.client import concurrently
from train_io.store.files import open_file
from train_io.store.patterns import Pattern, expand
from wdsprep import __version__
from wdsprep.commands.tar_scan import scan_tar
from wdsprep.console import progress
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.storage.folder import PARTIAL_FOLDER, Folder

REMOTE_THREADS = 8


def index(
    pattern: Pattern,
    output: str | os.PathLike[str],
    *,
    split: str = "train",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Manifest:
    """Give the tars that `pattern` names a manifest in `output`, a folder that holds them. They are only read.

    Splits that were indexed there before are kept.
    """
    if not (split.isascii() and split.replace("_", "a").isalnum()):
        raise RecipeError(f"the split is named {split!r}. Use only letters, digits and _.")
    store = Folder(output, storage_options, DEFAULT_PATIENCE)
    names = [_name_in(store, url) for url in expand(pattern, storage_options, DEFAULT_PATIENCE)]
    earlier = _earlier_manifest(store, split, overwrite)
    kept = [shard for shard in earlier.all_shards if shard.split != split]
    wanted = set(names)
    for shard in kept:
        if shard.url in wanted:
            raise WdsprepError(
                f"{store.url_of(shard.url)} is in the split {shard.split!r} already. Narrow the pattern."
            )

    def index_shard(name: str, cancelled: threading.Event) -> tuple[Shard, list[str]]:
        result = _index_shard(store.until(cancelled), name, split)
        bar.update()
        return result

    with progress("index", len(names), "task") as bar:
        results = concurrently(index_shard, names, 1 if store.local else REMOTE_THREADS)
    rows = sum(shard.rows for shard, _ in results)
    if not rows:
        raise WdsprepError(f"the tars in {store} hold no samples. A sample's files are named KEY.SUFFIX, as in 7.jpg.")

    shards = kept + [shard for shard, _ in results]
    splits = earlier.splits | {split: Split(rows)}
    listed = "train" if "train" in splits else next(iter(splits))
    members = list(dict.fromkeys(suffix for _, suffixes in results for suffix in suffixes))
    manifest = Manifest(
        writer=f"wdsprep {__version__}",
        fingerprint=json_checksum(sorted((shard.split, shard.checksum) for shard in shards)),
        foreign=True,
        inputs=earlier.inputs | {split: {"files": len(names), "members": members}},
        splits=splits,
        shardlist=[shard for shard in shards if shard.split == listed],
        other_shards=[shard for shard in shards if shard.split != listed],
    )
    data = manifest.to_bytes()
    parse_manifest(data, store.url_of(MANIFEST_NAME))  # Never publish one that a reader would refuse.
    store.publish(MANIFEST_NAME, [data])
    store.remove_if_empty(PARTIAL_FOLDER)
    return manifest


def _name_in(store: Folder, url: str) -> str:
    if store.local and os.path.isdir(url):
        raise RecipeError(f"{url} is a folder. Name its tars, as in '{url}/*.tar'.")
    if not url.startswith(store.url_of("")):
        raise RecipeError(f"{url} is not inside {store}. A manifest's paths are relative, so -o must hold the shards.")
    return url.removeprefix(store.url_of(""))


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


def _index_shard(store: Folder, name: str, split: str) -> tuple[Shard, list[str]]:
    place, size = store.url_of(name), store.size(name)
    with open_file(store.client, place) as stream:
        scan = scan_tar(stream, size, place)
    data, rows = scan.index.to_bytes(), int(scan.index.rows[-1])
    store.publish(index_name(file_checksum(data)), [data])
    return Shard(name, rows, size, split, rows, scan.checksum, file_checksum(data)), scan.suffixes
