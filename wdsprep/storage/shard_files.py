"""Storing one tar, and the index that is made of it on the way."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.checksums import block_checksum, file_checksum
from train_io.format.index import ShardIndex, index_name
from train_io.format.manifest import Shard
from train_io.store.filesystems import Stamp
from wdsprep.arrays import group_starts
from wdsprep.storage.folder import Folder


class IndexBuilder:
    def __init__(self, block_size: int, group: int) -> None:
        self._block_size, self._group = block_size, group
        self._offsets, self._rows = [0], [0]
        self._checksums: list[int] = []

    @property
    def rows(self) -> int:
        return self._rows[-1]

    @property
    def samples(self) -> int:
        return ceil_div(self.rows, self._group)

    def add(self, slab: memoryview, sample_offsets: np.ndarray, rows: int) -> None:
        first_samples = np.array(group_starts(sample_offsets[:-1] // self._block_size))  # Of each block.
        block_offsets = sample_offsets[first_samples]
        self._checksums += [block_checksum(slab[start:end]) for start, end in pairwise(block_offsets.tolist())]
        self._offsets += (self._offsets[-1] + block_offsets[1:]).tolist()
        self._rows += (self._rows[-1] + np.minimum(first_samples[1:] * self._group, rows)).tolist()

    def to_bytes(self) -> bytes:
        return ShardIndex(
            np.array(self._offsets), np.array(self._rows), np.array(self._checksums, np.uint64)
        ).to_bytes()


def publish_shard(
    folder: Folder, name: str, split: str, slabs: Iterable[Any], index: IndexBuilder
) -> tuple[Shard, Stamp]:
    """`slabs` are the tar's bytes. Drawing them must fill `index`."""
    stamp, checksum = folder.publish(name, slabs)
    data = index.to_bytes()
    folder.publish(index_name(file_checksum(data)), [data])
    return Shard(name, index.samples, stamp.size, split, index.rows, checksum, file_checksum(data)), stamp
