"""Any set of rows, read in long forward ranges with each block fetched once."""

import functools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from train_io.dataset import Dataset
from train_io.format.manifest import ragged_token_fields
from train_io.ragged import Ragged
from train_io.reading.blocks import KeptFiles, ShardFile, consecutive, read_index
from train_io.reading.cache import Cache
from train_io.reading.columns import Columns, Recycler, concatenate, objects, put_rows, reordered, take_rows
from train_io.store.filesystems import CONNECTIONS
from train_io.threads import map_in_threads

LOCAL_RANGE_BYTES = 2 << 20  # Small enough to stay in the processor's cache from reading to copying.
REMOTE_RANGE_BYTES = 8 << 20
REMOTE_BYTES_IN_FLIGHT = 32 << 20


class _Range(NamedTuple):
    """Adjacent blocks of one shard, which one request fetches, and the wanted rows in them."""

    dataset: Dataset
    file: ShardFile
    first: int
    stop: int
    picks: slice | np.ndarray  # Counted from the first block's first row.
    destinations: np.ndarray  # Where each of those goes, among all the wanted rows.

    @property
    def size(self) -> int:
        return int(self.file.index.offsets[self.stop] - self.file.index.offsets[self.first])


class Reader:
    """Rows are numbered through `datasets`. `wanted` comes from `Codec.columns_for`.

    It adds two columns: `__row__` has those numbers, and `__index__` each row's number in its own dataset.
    """

    def __init__(self, datasets: Sequence[Dataset], wanted: Mapping[str, str], cache: Cache | None = None) -> None:
        self._wanted, self._cache = wanted, cache
        self._local = all(dataset.folder.tars.local for dataset in datasets)
        self._shards = [(dataset, shard) for dataset in datasets for shard in dataset.shards]
        self._starts = np.append(0, np.cumsum(np.concatenate([dataset.shard_rows for dataset in datasets])))
        self._first_rows = np.cumsum([0] + [len(dataset) for dataset in datasets[:-1]])
        self._addresses = [address for dataset in datasets for address in _addresses(dataset, cache)] if cache else []
        self._files = KeptFiles()
        stored = [field for dataset in datasets for field in dataset.manifest.fields if field.is_array]
        arrays = [field for field in stored if wanted.get(field.name, "text") != "text"]
        varying = {field.name for field in arrays if not field.has_one_shape}  # In any of the datasets.
        self._fixed_shapes: dict[str, Any] = {field.name: field.shape for field in arrays if field.name not in varying}
        self._ragged_names = varying & {name for dataset in datasets for name in ragged_token_fields(dataset.manifest)}
        self._array_lists = varying - self._ragged_names
        self._memory = {name: Recycler() for name in self._fixed_shapes}
        self._scratch = Recycler()

    @property
    def row_bytes(self) -> int | None:
        """What a row takes in memory, if only arrays of one shape are wanted."""
        if not self._wanted or self._wanted.keys() != self._fixed_shapes.keys():
            return None
        return sum(
            math.prod(shape) * np.dtype(self._wanted[name]).itemsize for name, shape in self._fixed_shapes.items()
        )

    def read(self, rows: np.ndarray, cancelled: threading.Event) -> Columns:
        """The columns of `rows`, in that order. Setting `cancelled` ends it early, and a failure sets it."""
        destinations = np.argsort(rows)
        ranges = self._plan(rows[destinations], destinations, cancelled)
        fixed = {
            name: self._memory[name].empty((len(rows), *shape), self._wanted[name])
            for name, shape in self._fixed_shapes.items()
        }
        read_range = functools.partial(self._read_range, fixed=fixed, cancelled=cancelled)
        parts = map_in_threads(read_range, ranges, self._threads(ranges), cancelled)
        columns = fixed | {
            name: reordered(concatenate([part[name] for part in parts]), destinations) for name in parts[0]
        }
        columns["__row__"] = rows
        columns["__index__"] = rows - self._first_rows[np.searchsorted(self._first_rows, rows, "right") - 1]
        return columns

    def _plan(self, sorted_rows: np.ndarray, destinations: np.ndarray, cancelled: threading.Event) -> list[_Range]:
        before = np.searchsorted(sorted_rows, self._starts)  # For each shard, the wanted rows that precede it.
        ranges: list[_Range] = []
        for shard, file in self._open(np.flatnonzero(np.diff(before)).tolist(), cancelled).items():
            own = slice(before[shard], before[shard + 1])
            ranges += _ranges(self._shards[shard][0], file, sorted_rows[own] - self._starts[shard], destinations[own])
        return ranges

    def _threads(self, ranges: list[_Range]) -> int:
        if self._local:
            return 1
        mean_bytes = sum(each.size for each in ranges) // len(ranges)
        return min(CONNECTIONS, max(4, REMOTE_BYTES_IN_FLIGHT // mean_bytes))

    def _open(self, shards: list[int], cancelled: threading.Event) -> dict[int, ShardFile]:
        """The files of `shards`, with their indexes."""

        def open_file(number: int) -> ShardFile:
            dataset, shard = self._shards[number]
            address = self._addresses[number] if self._cache else 0
            return ShardFile(dataset.folder, shard, read_index(dataset.folder, shard, cancelled), self._cache, address)

        return self._files.get(shards, open_file, 1 if self._local else CONNECTIONS, cancelled)

    def _read_range(self, blocks: _Range, fixed: Columns, cancelled: threading.Event) -> Columns:
        """Copy the arrays of one shape to their rows in `fixed`, and return the other columns."""
        file, picks = blocks.file, blocks.picks
        data = file.read(blocks.first, blocks.stop, self._scratch, cancelled)
        rows = int(file.index.rows[blocks.stop] - file.index.rows[blocks.first])
        found = blocks.dataset.codec.decode(data, rows, self._wanted, file.place)
        # In a Mix, a mask that a dataset does not store is all ones.
        for name, column in fixed.items():
            if name in found:
                put_rows(column, blocks.destinations, found.pop(name)[picks])
            else:
                column[blocks.destinations] = 1
        rest = take_rows(found, picks)
        for name in self._ragged_names - rest.keys():
            ids = rest["input_ids"]
            rest[name] = Ragged(np.ones(len(ids.values), np.uint8), ids.offsets)
        for name in self._array_lists:  # Copied, as `data` is used again.
            rest[name] = objects([np.array(row, self._wanted[name]) for row in rest[name]])
        return rest | {name: rest[name].astype(self._wanted[name]) for name in self._ragged_names}


def _ranges(dataset: Dataset, file: ShardFile, rows: np.ndarray, destinations: np.ndarray) -> Iterator[_Range]:
    """The ranges that hold the sorted `rows` of a shard, which go to `destinations`."""
    index = file.index
    before = np.searchsorted(rows, index.rows)  # For each block, the wanted rows that precede it.
    blocks = np.flatnonzero(before[1:] > before[:-1])
    limit = LOCAL_RANGE_BYTES if file.folder.tars.local else REMOTE_RANGE_BYTES
    for first, stop in consecutive(blocks):
        pieces = max(1, round(int(index.offsets[stop] - index.offsets[first]) / limit))
        cuts = sorted({first + (stop - first) * piece // pieces for piece in range(pieces + 1)})
        for low, high in pairwise(cuts):
            start, end = int(before[low]), int(before[high])
            picks = _as_slice(rows[start:end] - index.rows[low])
            yield _Range(dataset, file, low, high, picks, destinations[start:end])


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """The sorted `rows` as a slice, which spares a copy, unless they have gaps or repeats."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (rows[1:] - rows[:-1] == 1).all() else rows


def _addresses(dataset: Dataset, cache: Cache) -> list[int]:
    sizes = np.array([shard.filesize for shard in dataset.shards])
    return (cache.offset_of(dataset.fingerprint, dataset.size) % cache.size + np.cumsum(sizes) - sizes).tolist()
