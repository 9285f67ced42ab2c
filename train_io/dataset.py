"""One split of a stored dataset, row by row and without torch."""

import operator
import os
import threading
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from train_io.errors import DatasetError
from train_io.fields.selection import Fields
from train_io.format.bfloat16 import without_bfloat16
from train_io.reading.bases import open_with_bases, whole_manifest
from train_io.reading.codecs import codec_for
from train_io.reading.columns import Columns, take_rows
from train_io.reading.layers import Layer, rows_by_layer
from train_io.reading.reader import Reader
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
        named = list(listed_with)
        chain = open_with_bases(self.store, named)
        self.manifest = whole_manifest(chain)
        if split not in self.manifest.splits:
            raise DatasetError(f"{self.store} has no split {split!r}. Its splits: {', '.join(self.manifest.splits)}.")
        self.layers = [Layer(opened, split, named) for opened in chain]  # Its own first.
        # The lowest layer's version says what the names of its fields mean.
        self.codec = codec_for(replace(self.manifest, format_version=chain[-1].manifest.format_version), split)
        self.shard_rows = self.layers[0].shard_rows
        self._fields = Fields(self.codec, fields, str(self.store), attend_across=attend_across, pads_ragged_rows=False)
        # A single row is never filler, so it has no `valid` by default.
        self.fields = [name for name in self._fields.names if name != "valid" or fields is not None]

    def __len__(self) -> int:
        return len(self.layers[0])

    def __getitem__(self, number: int) -> dict[str, Any]:
        """A row's `fields`, as a Loader gives them, but as NumPy arrays, and with no padding on a `ragged` row."""
        number = operator.index(number)
        if -len(self) <= number < 0:
            number += len(self)
        [row] = self._fields.rows(self._read(self._field_reader, number), np.ones(1, bool))
        row = {name: without_bfloat16(value) for name, value in row.items()}
        # Collators know NumPy's numbers, but not its arrays without axes.
        return {name: row[name][()] if isinstance(row[name], np.ndarray) else row[name] for name in self.fields}

    @cached_property
    def size(self) -> int:
        """The bytes of the split's shards, with about its rows' share of its bases'. The order depends on it."""
        return sum(layer.size * len(self) // len(layer) for layer in self.layers if len(layer))

    @property
    def fingerprint(self) -> str:
        """Of the split's content, wherever it lies."""
        return self.layers[0].fingerprint

    @property
    def is_local(self) -> bool:
        return all(layer.folder.tars.local for layer in self.layers)

    def row(self, number: int) -> dict[str, Any]:
        """A row's stored fields: arrays and texts. For another tool's shards: arrays, bytes and `__key__`."""
        stored = self.codec.stored_row(self._read(self._stored_reader, operator.index(number)), 0)
        return {name: without_bfloat16(value) for name, value in stored.items()}

    def key_row(self, number: int) -> int:
        """The row's number in the lowest layer, which is the one in its key. For most datasets, that is `number`."""
        return int(rows_by_layer(self.layers, np.array([number]), threading.Event())[-1][0])

    @cached_property
    def _field_reader(self) -> Reader:
        return Reader([self], self._fields.columns)

    @cached_property
    def _stored_reader(self) -> Reader:
        return Reader([self], self.codec.stored_columns())

    def _read(self, reader: Reader, number: int) -> Columns:
        """Columns that hold the one row."""
        if not 0 <= number < len(self):
            raise IndexError(f"the split {self.split!r} of {self.store} has {len(self):,} rows, and no row {number:,}")
        return take_rows(reader.read(np.array([number]), threading.Event()), slice(0, 1))
