"""The base, as a write or an export reads it: through the loader's reader, by row numbers."""

import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import msgspec
import numpy as np

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.format.choices import decode_choice, encode_choice
from train_io.format.manifest import Choice, read_manifest
from train_io.ragged import Ragged, offsets_of
from train_io.reading.bases import Opened
from train_io.reading.codecs import KEY
from train_io.reading.columns import Columns, take_rows
from train_io.reading.layers import Wanted
from train_io.reading.reader import Reader
from train_io.store.files import Store
from train_io.store.filesystems import real_url
from wdsprep.arrays import group_starts
from wdsprep.errors import RecipeError

TOKENS = "__tokens__"  # A row's tokens, without padding.
INDEX = "__index__"
_READ_BYTES, _READ_ROWS = 32 << 20, 1 << 16  # At once, of a shard that is gone through.


class RowSet(msgspec.Struct, frozen=True):
    """Some rows of a split of the base, at least one, in the form that a dataset stores."""

    choice: Choice
    bits: bytes

    @classmethod
    def of(cls, numbers: np.ndarray) -> Self | None:
        return cls(*encode_choice(numbers)) if len(numbers) else None

    def __len__(self) -> int:
        return self.choice.rows

    def numbers(self) -> np.ndarray:
        return decode_choice(self.choice, self.bits)


@dataclass(frozen=True)
class RowNames:
    """For messages, in the words that `wdsprep show` takes."""

    url: str
    split: str
    numbers: np.ndarray
    keys: Sequence[str] = ()  # If they were read.

    def __getitem__(self, row: int) -> str:
        key = f" ({self.keys[row]})" if self.keys else ""
        return f"row {self.numbers[row]}{key} of the split {self.split} of {self.url}"


@dataclass(frozen=True)
class BaseRows:
    dataset: Dataset
    columns: Columns
    names: RowNames

    def __len__(self) -> int:
        return len(self.names.numbers)

    def __getitem__(self, field: str) -> np.ndarray | list[Any]:
        """As the loader gives it, before any tensor is made."""
        if field == INDEX:
            return self.names.numbers
        return self._token_counts() if field == TOKENS else self.dataset.codec.values(field, self.columns)

    def _token_counts(self) -> np.ndarray:
        ids, sequence = self.columns["input_ids"], self.dataset.manifest.sequence
        if isinstance(ids, Ragged):
            return ids.lengths
        if "attention_mask" in self.columns:
            return self.columns["attention_mask"].sum(axis=1, dtype=np.int64)
        assert sequence is not None
        return np.full(len(ids), sequence.length)


class Base:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.datasets = {
            split: Dataset(store.url, split, store.options, patience=store.client.patience)
            for split in read_manifest(store).splits
        }
        first = next(iter(self.datasets.values()))
        self.manifest = first.manifest
        self.chain = [Opened(layer.store, layer.manifest) for layer in first.layers]
        self._readers: dict[Any, Reader] = {}  # Each keeps the indexes of the shards that it last read.

    @property
    def filled(self) -> list[Dataset]:
        """The splits that have rows."""
        return [dataset for dataset in self.datasets.values() if len(dataset)]

    def require_outside(self, output: Store) -> None:
        layers = [layer for dataset in self.datasets.values() for layer in dataset.layers]
        folders = {real_url(store.url) for layer in layers for store in (layer.store, layer.folder.tars)}
        if real_url(output.url) in folders:
            raise RecipeError(f"the output {output} holds {self.store}, or a part of it. Choose another folder.")

    def columns_for(self, split: str, fields: Collection[str]) -> Wanted:
        tokens = ["input_ids", "attention_mask"] if TOKENS in fields else []
        return self.datasets[split].codec.columns_for([*fields, *tokens])

    def read(self, split: str, numbers: np.ndarray, wanted: Wanted, with_keys: bool = False) -> BaseRows:
        dataset = self.datasets[split]
        wanted = {**wanted, **self.columns_for(split, [KEY] if with_keys else [])}
        columns = take_rows(self._reader(dataset, wanted).read(numbers, threading.Event()), slice(0, len(numbers)))
        keys = list(dataset.codec.values(KEY, columns)) if with_keys else []
        return BaseRows(dataset, columns, RowNames(str(self.store), split, numbers, keys))

    def scan(self, split: str, numbers: np.ndarray, fields: Collection[str]) -> Iterator[BaseRows]:
        """The same for any number of rows, a few at a time."""
        dataset, wanted = self.datasets[split], self.columns_for(split, fields)
        row_bytes = self._reader(dataset, wanted).row_bytes or dataset.size // len(dataset)
        at_once = min(_READ_ROWS, _READ_BYTES // row_bytes + 1)
        return (self.read(split, numbers[first : first + at_once], wanted) for first in range(0, len(numbers), at_once))

    def chunks(self, split: str, rows: range, wanted: Wanted, chunk_bytes: int) -> Iterator[np.ndarray]:
        """The rows' numbers, in whole groups of about that size together. Rows can be far above a split's average."""
        reader, group = self._reader(self.datasets[split], wanted), self.manifest.group
        at_once = ceil_div(_READ_ROWS, group) * group
        for first in rows[::at_once]:
            numbers = np.arange(first, min(first + at_once, rows.stop))
            group_offsets = offsets_of(reader.stored_bytes(numbers, threading.Event()))[:-1:group]
            for start, stop in pairwise(group_starts(group_offsets // chunk_bytes)):
                yield numbers[start * group : stop * group]

    def _reader(self, dataset: Dataset, wanted: Wanted) -> Reader:
        name = dataset.split, frozenset(wanted.items())
        if name not in self._readers:
            for layer in dataset.layers:  # They have answered the driver, so a task waits out their outages.
                layer.store.client.note_answer()
                layer.folder.tars.client.note_answer()
            self._readers[name] = Reader([dataset], wanted)
        return self._readers[name]
