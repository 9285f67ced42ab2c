"""One split of a stored dataset, row by row and without torch."""

import operator
import os
import threading
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from train_io.errors import DatasetError
from train_io.fields.selection import Fields
from train_io.format.checksums import FileHasher
from train_io.format.manifest import read_manifest
from train_io.reading.blocks import KeptFiles, ShardFile, read_index
from train_io.reading.codecs import codec_for
from train_io.reading.columns import Columns, Recycler, take_rows
from train_io.reading.folders import ShardFolder
from train_io.store import DEFAULT_PATIENCE
from train_io.store.files import Store


class Dataset:
    """Random access to verified rows. It suits a look at a few, or a small dataset; `Loader` is the way to read many.

    >>> Dataset("s3://corpora/web").row(7)["input_ids"]  # As it is stored.
    >>> Dataset("s3://corpora/web", fields=["input_ids", "labels"])[7]  # As a model takes it.

    `listed_with` has the URLs of all datasets that share these `storage_options`, which go to no other remote store.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        *,
        fields: Iterable[str] | None = None,
        attend_across: bool = False,
        patience: float | None = DEFAULT_PATIENCE,
        listed_with: Iterable[str] = (),
    ) -> None:
        self.store = Store(url, storage_options, patience)
        self.split = split
        self.manifest = read_manifest(self.store)
        if split not in self.manifest.splits:
            raise DatasetError(f"{self.store} has no split {split!r}. Its splits: {', '.join(self.manifest.splits)}.")
        self.codec = codec_for(self.manifest, split)
        self.shards = self.manifest.shards(split)
        self.folder = ShardFolder(self.store, self.manifest, split, listed_with)
        if self.shards and self.folder.tars is not self.store:
            self.folder.require_reachable(self.shards[0])
        self.shard_rows = np.array([shard.rows for shard in self.shards], np.int64)
        self._starts = np.append(0, np.cumsum(self.shard_rows))
        self._files = KeptFiles()
        self._fields = Fields(self.codec, fields, str(self.store), attend_across=attend_across, pads_ragged_rows=False)
        # A single row is never filler, so it has no `valid` by default.
        self.fields = [name for name in self._fields.names if name != "valid" or fields is not None]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int) -> dict[str, Any]:
        """A row's `fields`, as a Loader gives them, but as NumPy arrays, and with no padding on a `ragged` row."""
        number = operator.index(number)
        if -len(self) <= number < 0:
            number += len(self)
        columns = self._read(number, self._fields.columns) | {"__index__": np.array([number])}
        [row] = self._fields.rows(columns, np.ones(1, bool))
        # Collators know NumPy's numbers, but not its arrays without axes.
        return {name: row[name][()] if isinstance(row[name], np.ndarray) else row[name] for name in self.fields}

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
        return self.codec.stored_row(self._read(operator.index(number), self.codec.stored), 0)

    def _read(self, number: int, wanted: Mapping[str, str]) -> Columns:
        """Columns that hold the one row."""
        if not 0 <= number < len(self):
            raise IndexError(f"the split {self.split!r} of {self.store} has {len(self):,} rows, and no row {number:,}")
        shard = int(np.searchsorted(self._starts, number, "right")) - 1
        file, in_shard = self._file(shard), number - int(self._starts[shard])
        block = int(np.searchsorted(file.index.rows, in_shard, "right")) - 1
        first, stop = file.index.rows[block : block + 2].tolist()
        columns = self.codec.decode(file.read(block, block + 1, Recycler()), stop - first, wanted, file.place)
        return take_rows(columns, np.array([in_shard - first]))

    def _file(self, shard: int) -> ShardFile:
        def open_file(number: int) -> ShardFile:
            return ShardFile(self.folder, self.shards[number], read_index(self.folder, self.shards[number]))

        return self._files.get([shard], open_file, 1, threading.Event())[shard]
