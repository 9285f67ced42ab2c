"""One split of a stored dataset, row by row and without torch."""

import operator
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from train_io.errors import DatasetError
from train_io.format.checksums import FileHasher
from train_io.format.manifest import read_manifest
from train_io.reading.blocks import ShardFile, read_index
from train_io.reading.codecs import codec_for
from train_io.reading.columns import Recycler
from train_io.storage import Store


class Dataset:
    """Random access to verified rows. It suits a look at a few of them; `Loader` is the way to read many.

    >>> Dataset("s3://corpora/web").row(7)["input_ids"]
    """

    def __init__(
        self, url: str | os.PathLike[str], split: str = "train", storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.store = Store(url, storage_options)
        self.split = split
        self.manifest = read_manifest(self.store)
        if split not in self.manifest.splits:
            raise DatasetError(f"{self.store} has no split {split!r}. Its splits: {', '.join(self.manifest.splits)}.")
        self.codec = codec_for(self.manifest, split)
        self.shards = self.manifest.shards(split)
        self.shard_rows = np.array([shard.rows for shard in self.shards], np.int64)
        self._starts = np.append(0, np.cumsum(self.shard_rows))
        self._last_file: ShardFile | None = None

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def size(self) -> int:
        """The bytes of the split's shards."""
        return sum(shard.filesize for shard in self.shards)

    @cached_property
    def fingerprint(self) -> str:
        """Of the split's content, wherever it lies. Saved states hold it, so it must never change."""
        hasher = FileHasher()
        for shard in self.shards:
            hasher.update(f"{shard.checksum} {shard.rows}\n".encode())
        return hasher.hexdigest()

    def row(self, number: int) -> dict[str, Any]:
        """A row's stored fields: arrays and texts. For another tool's shards: arrays, bytes and `__key__`."""
        number = operator.index(number)
        if not 0 <= number < len(self):
            raise IndexError(f"the split {self.split!r} of {self.store} has {len(self):,} rows, and no row {number:,}")
        shard = int(np.searchsorted(self._starts, number, "right")) - 1
        file = self._last_file
        if file is None or file.shard is not self.shards[shard]:
            index = read_index(self.store, self.shards[shard])
            file = self._last_file = ShardFile(self.store, self.shards[shard], index)
        number -= int(self._starts[shard])
        block = int(np.searchsorted(file.index.rows, number, "right")) - 1
        first, stop = file.index.rows[block : block + 2].tolist()
        data = file.read(block, block + 1, Recycler())
        columns = self.codec.decode(data, stop - first, self.codec.stored, file.place)
        return self.codec.stored_row(columns, number - first)
