"""`wdsprep verify`: every byte against the manifest."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from train_io.errors import DatasetError, UnreachableError
from train_io.format.checksums import FileHasher
from train_io.format.manifest import Manifest, Shard
from train_io.reading.bases import open_with_bases, whole_manifest
from train_io.reading.blocks import read_index
from train_io.reading.folders import ShardFolder
from train_io.reading.layers import read_choice
from train_io.store import DEFAULT_PATIENCE
from train_io.store.client import concurrently
from train_io.store.files import Store
from wdsprep.console import progress
from wdsprep.errors import WdsprepError
from wdsprep.storage.hashes import hash_files, read_hashes
from wdsprep.storage.tokenizer_files import read_tokenizer

_READ_BYTES = 8 << 20
_PROBLEMS_SHOWN = 20


def verify(url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Manifest:
    """Return the manifest if all files of the dataset and of its bases match, or raise an error that names others."""
    chain = open_with_bases(Store(url, storage_options, DEFAULT_PATIENCE))
    for store, manifest in chain:
        if manifest.all_shards:
            _verify_shards(store, manifest)
        _verify_private_files(store, manifest)
    return whole_manifest(chain)


def _verify_shards(store: Store, manifest: Manifest) -> None:
    folders = {split: ShardFolder(store, manifest, split) for split in manifest.splits}

    def problem(shard: Shard, cancelled: threading.Event) -> str | None:
        tars = folders[shard.split].tars
        try:
            if (size := tars.size(shard.url)) != shard.filesize:
                return f"{tars.url_of(shard.url)} has {size:,} bytes, and should have {shard.filesize:,}"
            hasher = FileHasher()
            for start in range(0, size, _READ_BYTES):
                data = tars.read(shard.url, start, min(size, start + _READ_BYTES), cancelled)
                hasher.update(data)
                bar.update(len(data))
            if hasher.hexdigest() != shard.checksum:
                return f"{tars.url_of(shard.url)} does not match its checksum"
            read_index(folders[shard.split], shard, cancelled)
        except UnreachableError as error:
            folders[shard.split].add_advice(error)
            raise WdsprepError(str(error)) from error
        except DatasetError as error:
            return str(error)
        return None

    shards = manifest.all_shards
    with progress("verify", sum(shard.filesize for shard in shards), "B") as bar:
        found = concurrently(problem, shards, 8)
    if problems := list(filter(None, found)):
        advice = dict.fromkeys(folders[shard.split].advice for shard, each in zip(shards, found, strict=True) if each)
        fix = " ".join(advice) or "Copy them again, or write with --overwrite."
        heading = f"{len(problems):,} of {len(shards):,} shards are damaged. {fix}"
        raise WdsprepError("\n  ".join([heading, *problems[:_PROBLEMS_SHOWN]]))


def _verify_private_files(store: Store, manifest: Manifest) -> None:
    try:
        concurrently(lambda choice, cancelled: len(read_choice(store, choice, cancelled)), manifest.choices, 8)
        _verify_hashes(store, manifest)
        read_tokenizer(store, manifest)
    except DatasetError as error:
        raise WdsprepError(str(error)) from error


def _verify_hashes(store: Store, manifest: Manifest) -> None:
    checksums = list(hash_files(manifest.hashes).values())
    try:
        concurrently(lambda checksum, _: len(read_hashes(store, checksum)), checksums, 8)
    except UnreachableError as error:
        raise WdsprepError(str(error)) from error
    except DatasetError as error:
        raise WdsprepError(
            f"{str(error).rstrip('.')}. The shards are whole, and only dedup.against needs that file. "
            "Copy it again, or write with --overwrite."
        ) from error
