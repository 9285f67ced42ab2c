"""Any set of rows, read in long forward ranges with each block fetched once."""

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from train_io.format.bfloat16 import numpy_type
from train_io.format.manifest import Manifest, ragged_token_fields
from train_io.ragged import Ragged, offsets_of
from train_io.reading.blocks import KeptFiles, ShardFile, consecutive, read_index
from train_io.reading.cache import Cache
from train_io.reading.codecs import KEY_ROW
from train_io.reading.columns import Columns, Recycler, concatenate, objects, put_rows, reordered, take_rows
from train_io.reading.decode import layout_error
from train_io.reading.layers import Layer, Wanted, rows_by_layer, wanted_by_layer
from train_io.store.filesystems import CONNECTIONS
from train_io.threads import map_in_threads

LOCAL_RANGE_BYTES = 2 << 20  # Small enough to stay in the processor's cache from reading to copying.
REMOTE_RANGE_BYTES = 8 << 20
REMOTE_BYTES_IN_FLIGHT = 32 << 20


class Layered(Protocol):
    """A Dataset, as far as a Reader needs it."""

    manifest: Manifest
    layers: list[Layer]


class _Lookup(NamedTuple):
    """What is wanted of one shard."""

    layer: Layer
    shard: int
    wanted: Wanted
    rows: np.ndarray  # Rising, and counted within the shard.
    destinations: np.ndarray  # Where each goes, among all the wanted rows.


class _Range(NamedTuple):
    """Adjacent blocks of one shard, which one request fetches, and the wanted rows in them."""

    lookup: _Lookup
    file: ShardFile
    first: int
    stop: int
    picks: slice | np.ndarray  # Counted from the first block's first row.
    destinations: np.ndarray

    @property
    def size(self) -> int:
        return int(self.file.index.offsets[self.stop] - self.file.index.offsets[self.first])


class Reader:
    """Rows are numbered through `datasets`. `wanted` comes from `Codec.columns_for`.

    It adds three columns: `__row__` has those numbers, `__index__` each row's number in its own dataset, and KEY_ROW.
    """

    def __init__(self, datasets: Sequence[Layered], wanted: Wanted, cache: Cache | None = None) -> None:
        self._wanted, self._cache = wanted, cache
        self._layers = [dataset.layers for dataset in datasets]
        self._wanted_by_layer = [wanted_by_layer(layers, wanted) for layers in self._layers]
        every_layer = [layer for layers in self._layers for layer in layers]
        self._local = all(layer.folder.tars.local for layer in every_layer)
        self._first_rows = offsets_of([len(layers[0]) for layers in self._layers])
        self._addresses = {layer: _addresses(layer, cache) for layer in every_layer if layer.shards} if cache else {}
        self._files = KeptFiles[tuple[Layer, int], ShardFile]()
        stored = [field for dataset in datasets for field in dataset.manifest.fields if field.is_array]
        arrays = [field for field in stored if wanted.get(field.name, "text") != "text"]
        varying = {field.name for field in arrays if not field.has_one_shape}  # In any of the datasets.
        self._fixed_shapes: dict[str, Any] = {field.name: field.shape for field in arrays if field.name not in varying}
        self._ragged_names = varying & {name for dataset in datasets for name in ragged_token_fields(dataset.manifest)}
        self._array_lists = varying - self._ragged_names
        self._types = {field.name: numpy_type(wanted[field.name]) for field in arrays}
        self._memory = {name: Recycler() for name in self._fixed_shapes}
        self._scratch = Recycler()

    @property
    def row_bytes(self) -> int | None:
        """What a row takes in memory, if only arrays of one shape are wanted."""
        if not self._wanted or self._wanted.keys() != self._fixed_shapes.keys():
            return None
        return sum(math.prod(shape) * self._types[name].itemsize for name, shape in self._fixed_shapes.items())

    def read(self, rows: np.ndarray, cancelled: threading.Event) -> Columns:
        """The columns of `rows`, in that order. Setting `cancelled` ends it early, and a failure sets it."""
        destinations = np.argsort(rows)
        lookups, key_rows = self._look_up(rows[destinations], destinations, cancelled)
        files = self._open([(lookup.layer, lookup.shard) for lookup in lookups], cancelled)
        ranges = [each for lookup in lookups for each in _ranges(lookup, files[lookup.layer, lookup.shard])]
        fixed = {
            name: self._memory[name].empty((len(rows), *shape), self._types[name])
            for name, shape in self._fixed_shapes.items()
        }
        read_range = functools.partial(self._read_range, fixed=fixed, cancelled=cancelled)
        parts: dict[str, list[Any]] = {}  # Each column comes from one layer of a dataset, so its parts are in order.
        for found in map_in_threads(read_range, ranges, self._threads(ranges), cancelled):
            for name, part in found.items():
                parts.setdefault(name, []).append(part)
        columns = fixed | {name: reordered(concatenate(parts[name]), destinations) for name in parts}
        indices = rows - self._first_rows[np.searchsorted(self._first_rows, rows, "right") - 1]
        return columns | {"__row__": rows, "__index__": indices, KEY_ROW: key_rows}

    def stored_bytes(self, sorted_rows: np.ndarray, cancelled: threading.Event) -> np.ndarray:
        """About what each row takes in the tars that `read` would open. Only their indexes are read."""
        lookups, _ = self._look_up(sorted_rows, np.arange(len(sorted_rows)), cancelled)
        files = self._open([(lookup.layer, lookup.shard) for lookup in lookups], cancelled)
        sizes = np.zeros(len(sorted_rows), np.int64)
        for lookup in lookups:
            sizes[lookup.destinations] += files[lookup.layer, lookup.shard].index.row_bytes(lookup.rows)
        return sizes

    def _look_up(
        self, sorted_rows: np.ndarray, destinations: np.ndarray, cancelled: threading.Event
    ) -> tuple[list[_Lookup], np.ndarray]:
        """The shards to read, and the column KEY_ROW."""
        lookups, key_rows = [], np.empty_like(sorted_rows)
        before = np.searchsorted(sorted_rows, self._first_rows)  # For each dataset, the wanted rows that precede it.
        for number in np.flatnonzero(np.diff(before)).tolist():
            own, layers = slice(before[number], before[number + 1]), self._layers[number]
            numbered = rows_by_layer(layers, sorted_rows[own] - self._first_rows[number], cancelled)
            key_rows[destinations[own]] = numbered[-1]
            for layer, wanted, rows in zip(layers, self._wanted_by_layer[number], numbered, strict=True):
                if wanted is not None:
                    lookups += [
                        _Lookup(layer, shard, wanted, in_shard, destinations[own][part])
                        for shard, part, in_shard in layer.by_shard(rows)
                    ]
        return lookups, key_rows

    def _threads(self, ranges: list[_Range]) -> int:
        if self._local or not ranges:
            return 1
        mean_bytes = sum(each.size for each in ranges) // len(ranges)
        return min(CONNECTIONS, max(4, REMOTE_BYTES_IN_FLIGHT // mean_bytes))

    def _open(self, shards: list[tuple[Layer, int]], cancelled: threading.Event) -> dict[tuple[Layer, int], ShardFile]:
        """The files of `shards`, with their indexes."""

        def open_file(name: tuple[Layer, int]) -> ShardFile:
            layer, number = name
            shard, address = layer.shards[number], self._addresses[layer][number] if self._cache else 0
            return ShardFile(layer.folder, shard, read_index(layer.folder, shard, cancelled), self._cache, address)

        return self._files.get(shards, open_file, 1 if self._local else CONNECTIONS, cancelled)

    def _read_range(self, blocks: _Range, fixed: Columns, cancelled: threading.Event) -> Columns:
        """Copy the arrays of one shape to their rows in `fixed`, and return the other columns."""
        file, picks, wanted = blocks.file, blocks.picks, blocks.lookup.wanted
        data = file.read(blocks.first, blocks.stop, self._scratch, cancelled)
        rows = int(file.index.rows[blocks.stop] - file.index.rows[blocks.first])
        found = blocks.lookup.layer.codec.decode(data, rows, wanted, file.place)
        # In a Mix, a mask that a dataset does not store is all ones.
        for name in fixed.keys() & wanted.keys():
            if name in found:
                put_rows(fixed[name], blocks.destinations, _stacked(found.pop(name)[picks], fixed[name], file))
            else:
                fixed[name][blocks.destinations] = 1
        rest = take_rows(found, picks)
        for name in self._ragged_names.intersection(wanted) - rest.keys():
            ids = rest["input_ids"]
            rest[name] = Ragged(np.ones(len(ids.values), np.uint8), ids.offsets)
        for name in self._array_lists.intersection(wanted):  # Copied, as `data` is used again.
            rest[name] = objects([np.array(row, self._types[name]) for row in rest[name]])
        return rest | {name: rest[name].astype(self._types[name]) for name in self._ragged_names.intersection(wanted)}


def _stacked(rows: np.ndarray, column: np.ndarray, file: ShardFile) -> np.ndarray:
    """An array that varies in a base may have one shape in the rows that are kept."""
    if rows.dtype != object:
        return rows
    if any(row.shape != column.shape[1:] for row in rows):
        raise layout_error(file.place)
    return np.stack(list(rows))


def _ranges(lookup: _Lookup, file: ShardFile) -> Iterator[_Range]:
    index, rows = file.index, lookup.rows
    before = np.searchsorted(rows, index.rows)  # For each block, the wanted rows that precede it.
    blocks = np.flatnonzero(before[1:] > before[:-1])
    limit = LOCAL_RANGE_BYTES if file.folder.tars.local else REMOTE_RANGE_BYTES
    for first, stop in consecutive(blocks):
        pieces = max(1, round(int(index.offsets[stop] - index.offsets[first]) / limit))
        cuts = sorted({first + (stop - first) * piece // pieces for piece in range(pieces + 1)})
        for low, high in pairwise(cuts):
            start, end = int(before[low]), int(before[high])
            picks = _as_slice(rows[start:end] - index.rows[low])
            yield _Range(lookup, file, low, high, picks, lookup.destinations[start:end])


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """The sorted `rows` as a slice, which spares a copy, unless they have gaps or repeats."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (rows[1:] - rows[:-1] == 1).all() else rows


def _addresses(layer: Layer, cache: Cache) -> list[int]:
    sizes = np.array([shard.filesize for shard in layer.shards])
    return (cache.offset_of(layer.fingerprint, layer.size) % cache.size + np.cumsum(sizes) - sizes).tolist()
