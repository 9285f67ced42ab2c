"""What a loader would deliver and fetch at a scale where there is only a manifest, and no shard."""

import functools
import threading
from unittest.mock import patch

import numpy as np

from train_io import Loader
from train_io.dataset import Dataset
from train_io.format.checksums import file_checksum
from train_io.format.index import ShardIndex, index_bytes
from train_io.format.manifest import MANIFEST_NAME, Field, Manifest, Sequence, Shard, Split
from train_io.reading import reader


def write_manifest(folder, rows, length=2048, shard_rows=50_000):
    """Of rows of `length` uint16 ids, in shards that do not exist. By default a row takes 5,120 bytes."""
    row_bytes, shards = 1024 + 2 * length, []
    for number, first in enumerate(range(0, rows, shard_rows)):
        count, checksum = min(shard_rows, rows - first), file_checksum(f"{rows} {number}".encode())
        shards.append(
            Shard(f"train-{number:06d}.tar", count, count * row_bytes + 1024, "train", count, checksum, checksum)
        )
    manifest = Manifest(
        fields=[Field("input_ids", "uint16", (length,))],
        sequence=Sequence("pack", length),
        splits={"train": Split(rows)},
        shardlist=shards,
    )
    folder.mkdir(exist_ok=True)
    (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    return folder


def older_state(loader, version):
    """The loader's state as version 1 or 2 had it, with a fingerprint in place of the list of datasets."""
    state = loader.state_dict()
    return state | {"version": version, "data": state["data"][1]}


def batch_mates_met_again(url, ranks, batch_size, version=2):
    """Of the pairs of rows that share a rank's batch in epoch 0, the share that do so again in epoch 1."""
    loader, batch_of = Loader(url, batch_size, rank=0, world_size=ranks), []
    for epoch in range(2):
        loader.load_state_dict(older_state(loader, version) | {"epoch": epoch})
        windows = loader.pipeline().pipeline[0]()
        rows = np.concatenate([window.order.rows(np.arange(window.start, window.stop)) for window in windows])
        batch_of.append(np.argsort(rows) // batch_size)

    def pairs(labels):
        counts = np.unique(labels, return_counts=True)[1]
        return (counts * (counts - 1)).sum()

    return pairs(batch_of[0] * len(rows) + batch_of[1]) / pairs(batch_of[0])


@functools.cache
def _index(rows, size):
    """Blocks as the writer cuts them: the fewest whole rows that make 64 KiB."""
    row_bytes = (size - 1024) // rows
    edges = np.append(np.arange(0, rows, ((64 << 10) + row_bytes - 1) // row_bytes), rows)
    return ShardIndex(edges * row_bytes, edges, np.zeros(len(edges) - 1, np.uint64))


def remote_stores():
    """A context in which a loader plans as it would on S3."""
    open_dataset = Dataset.__init__

    def open_as_remote(dataset, *arguments, **settings):
        open_dataset(dataset, *arguments, **settings)
        dataset.store.local = False

    return patch.object(Dataset, "__init__", open_as_remote)


def planned_requests(url, batch_size, rank, ranks, state=None):
    """The size of each request, for indexes too, that a rank's own Reader makes in an epoch if the store is remote."""
    sizes = []

    def read_index(store, shard, *_):
        index = _index(shard.rows, shard.filesize)
        sizes.append(index_bytes(len(index.checksums)))
        return index

    def read_range(_, blocks, **__):
        sizes.append(blocks.size)
        return {}

    with remote_stores():
        loader = Loader(url, batch_size, rank=rank, world_size=ranks)
    if state:
        loader.load_state_dict(state, allow_new_data=True)
    windows, split_by_node, _, read, *_ = loader.pipeline().pipeline
    with patch.object(reader, "read_index", read_index), patch.object(reader.Reader, "_read_range", read_range):
        for share in split_by_node(windows()):
            read.reader.read(np.sort(share.order.rows(share.positions)), threading.Event())
    return sizes
