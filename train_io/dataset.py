"""One split of a stored dataset, row by row and without torch."""

import operator
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from train_io.errors import DatasetError
from train_io.format.checksums import FileHasher
from train_io.format.foreign import decode_member, field_names
from train_io.format.manifest import read_manifest
from train_io.reading.blocks import ShardFile, read_index
from train_io.reading.columns import SAMPLE, Ragged, Recycler
from train_io.reading.decode import decode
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
        names = [field.name for field in self.manifest.fields]
        columns = decode(file.read(block, block + 1, Recycler()), stop - first, self.manifest, names, file.place)
        row = {name: _value(column, number - first) for name, column in columns.items()}
        if sample := row.get(SAMPLE):
            fields = field_names([suffix for suffix in sample if suffix not in ("__key__", "__url__")])
            return {"__key__": sample["__key__"]} | {name: decode_member(sample, each) for name, each in fields.items()}
        return row


def _value(column: np.ndarray | Ragged, row: int) -> Any:
    if isinstance(column, Ragged):
        return column.row(row).copy()
    return column[row] if column.dtype == object else np.array(column[row])
