"""Any set of rows, read in long forward runs with each block fetched once."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from train_io.dataset import Dataset
from train_io.errors import DatasetError
from train_io.reading.blocks import ShardFile, consecutive, read_index
from train_io.reading.cache import Cache
from train_io.reading.columns import Columns, RaggedBuilder, Recycler, concatenate, objects
from train_io.reading.decode import decode
from train_io.storage import CONNECTIONS

T = TypeVar("T")
LOCAL_RUN_BYTES = 2 << 20  # Small enough to stay in the processor's cache from reading to copying.
REMOTE_RUN_BYTES = 8 << 20
REMOTE_BYTES_IN_FLIGHT = 32 << 20
SPARE_INDEXES = 64


class _Run(NamedTuple):
    """Adjacent blocks of one shard, and the wanted rows in them."""

    dataset: Dataset
    file: ShardFile
    first: int
    stop: int
    picks: np.ndarray  # Counted from the first block's first row.
    target: slice  # Among all the wanted rows.

    @property
    def size(self) -> int:
        return int(self.file.index.offsets[self.stop] - self.file.index.offsets[self.first])


class Reader:
    """Rows are numbered through `datasets`. `fields` gives the stored fields to read, and a type to hold each in.

    It adds the column `__index__`. `source` as "text" gives names, also where a dataset stores no numbers.
    """

    def __init__(self, datasets: Sequence[Dataset], fields: Mapping[str, str], cache: Cache | None = None) -> None:
        self._datasets, self._fields, self._cache = datasets, fields, cache
        self._local = all(dataset.store.local for dataset in datasets)
        self._shards = [(dataset, shard) for dataset in datasets for shard in dataset.shards]
        self._starts = np.append(0, np.cumsum(np.concatenate([dataset.shard_rows for dataset in datasets])))
        self._first_rows = np.cumsum([0] + [len(dataset) for dataset in datasets[:-1]])
        self._addresses = [address for dataset in datasets for address in _addresses(dataset, cache)] if cache else []
        self._files: dict[int, ShardFile] = {}
        stored = [field for dataset in datasets for field in dataset.manifest.fields if field.is_array]
        stored.sort(key=lambda field: -field.row_bytes)  # Where a Mix has several types, keep the narrowest.
        self._arrays = {field.name: field for field in stored if fields.get(field.name, "text") != "text"}
        self._memory = {name: Recycler() for name in self._arrays}
        self._scratch = Recycler()

    def read(self, rows: np.ndarray, cancelled: threading.Event) -> Columns:
        """The columns of the sorted `rows`. Setting `cancelled` ends it early, and a failure sets it."""
        before = np.searchsorted(rows, self._starts)  # For each shard, the wanted rows that precede it.
        shards = np.flatnonzero(np.diff(before)).tolist()
        self._open(shards, cancelled)
        runs = [
            run
            for shard in shards
            for run in self._runs(shard, rows[before[shard] : before[shard + 1]] - self._starts[shard], before[shard])
        ]
        size = sum(run.size for run in runs)
        columns = {name: self._empty(name, len(rows), size) for name in self._arrays}
        threads = 1 if self._local else min(CONNECTIONS, max(4, REMOTE_BYTES_IN_FLIGHT * len(runs) // size))
        rest = _each(lambda run: self._read_run(run, columns, cancelled), runs, threads, cancelled)
        columns |= {name: column.finish() for name, column in columns.items() if isinstance(column, RaggedBuilder)}
        columns |= {name: concatenate([part[name] for part in rest]) for name in rest[0]}
        columns["__index__"] = rows - self._first_rows[np.searchsorted(self._first_rows, rows, "right") - 1]
        return columns

    def _empty(self, name: str, rows: int, stored_bytes: int) -> Any:
        field, memory = self._arrays[name], self._memory[name]
        if field.is_fixed:
            return memory.empty((rows, *field.shape), self._fields[name])  # type: ignore[arg-type]
        return RaggedBuilder(rows, memory.empty((stored_bytes // field.row_bytes,), self._fields[name]))

    def _open(self, shards: list[int], cancelled: threading.Event) -> None:
        def open_file(number: int) -> ShardFile:
            dataset, shard = self._shards[number]
            address = self._addresses[number] if self._cache else 0
            return ShardFile(dataset.store, shard, read_index(dataset.store, shard, cancelled), self._cache, address)

        if len(self._files) > len(shards) + SPARE_INDEXES:
            self._files = {number: self._files[number] for number in shards if number in self._files}
        new = [number for number in shards if number not in self._files]
        self._files.update(zip(new, _each(open_file, new, 1 if self._local else CONNECTIONS, cancelled), strict=True))

    def _runs(self, shard: int, rows: np.ndarray, target: int) -> Iterator[_Run]:
        file = self._files[shard]
        index = file.index
        before = np.searchsorted(rows, index.rows)  # For each block, the wanted rows that precede it.
        blocks = np.flatnonzero(np.diff(before))
        limit = LOCAL_RUN_BYTES if file.store.local else REMOTE_RUN_BYTES
        for first, stop in consecutive(blocks):
            pieces = max(1, round(int(index.offsets[stop] - index.offsets[first]) / limit))
            cuts = sorted({first + (stop - first) * piece // pieces for piece in range(pieces + 1)})
            for low, high in pairwise(cuts):
                start, end = int(before[low]), int(before[high])
                picks = rows[start:end] - index.rows[low]
                yield _Run(self._shards[shard][0], file, low, high, picks, slice(target + start, target + end))

    def _read_run(self, run: _Run, columns: Columns, cancelled: threading.Event) -> Columns:
        """Copy the arrays into `columns`, and return the other fields."""
        file, manifest = run.file, run.dataset.manifest
        data = file.read(run.first, run.stop, self._scratch, cancelled)
        rows = int(file.index.rows[run.stop] - file.index.rows[run.first])
        found = decode(data, rows, manifest, self._fields, file.place)
        ids: Any = found.get("input_ids")
        first, last = int(run.picks[0]), int(run.picks[-1])
        dense = last - first + 1 == len(run.picks) and np.diff(run.picks).all()
        picks = slice(first, last + 1) if dense else run.picks
        for name, column in columns.items():
            if name in found:
                column[run.target] = found.pop(name)[picks]
            elif isinstance(column, RaggedBuilder):  # In a Mix, a mask that is not stored is all ones.
                column[run.target] = replace(ids[picks], values=np.ones(len(ids.values), np.uint8))
            else:
                column[run.target] = 1
        rest = {name: column[picks] for name, column in found.items()}
        if self._fields.get("source") == "text":
            numbers = rest.get("source", np.zeros(len(run.picks), int))
            if numbers.max() >= len(manifest.source_names):
                raise DatasetError(f"{file.place} names a source that the manifest does not. Write the dataset again.")
            rest["source"] = objects(manifest.source_names)[numbers]
        return rest


def _addresses(dataset: Dataset, cache: Cache) -> list[int]:
    sizes = np.array([shard.filesize for shard in dataset.shards])
    return (cache.place(dataset.fingerprint, dataset.size) % cache.size + np.cumsum(sizes) - sizes).tolist()


def _each(task: Callable[[T], Any], items: Iterable[T], threads: int, cancelled: threading.Event) -> list[Any]:
    """The results of `task`, in order. The first failure stops the others, and is the one that is raised."""
    failures: list[BaseException] = []

    def attempt(item: T) -> Any:
        try:
            if cancelled.is_set():
                raise CancelledError
            return task(item)
        except BaseException as error:
            failures.append(error)
            cancelled.set()

    if threads == 1:
        results = [attempt(item) for item in items]
    else:
        with ThreadPoolExecutor(threads, "train_io-fetch") as pool:
            results = list(pool.map(attempt, items))
    if failures:
        raise failures[0]
    return results
