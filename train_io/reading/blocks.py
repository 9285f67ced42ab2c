"""Verified blocks of one shard, from the cache or the store."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from train_io.errors import DamagedError, DatasetError, NotFoundError
from train_io.format.checksums import block_checksum, file_checksum
from train_io.format.index import MAX_INDEX_BYTES, ShardIndex, index_bytes, index_name, parse_index
from train_io.format.manifest import Shard
from train_io.reading.cache import Cache
from train_io.reading.columns import Recycler
from train_io.reading.folders import ShardFolder
from train_io.threads import map_in_threads

FETCHES = 3  # Bytes that a network damaged come right when fetched again; damaged files never do.
SPARE_INDEXES = 64

Name = TypeVar("Name")
File = TypeVar("File")


def read_index(folder: ShardFolder, shard: Shard, cancelled: threading.Event | None = None) -> ShardIndex:
    place, name = folder.tars.url_of(shard.url), index_name(shard.index)
    largest = index_bytes(blocks=shard.rows)  # Asking for a range bounds memory, and spares s3fs a HEAD request.
    try:
        for _ in range(FETCHES):
            data = folder.dataset.read(name, None, min(largest, MAX_INDEX_BYTES) + 1, cancelled)
            if file_checksum(data) == shard.index:
                break
    except NotFoundError as error:
        raise NotFoundError(
            f"the index of {place} is missing: {name}. Copy the whole dataset, with its hidden folder; "
            "or, if the dataset was replaced during this run, start again."
        ) from error
    return parse_index(data, shard, place)


def consecutive(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    """The (first, stop) of each range of consecutive `numbers`."""
    if len(numbers):
        gaps = np.flatnonzero(numbers[1:] - numbers[:-1] != 1).tolist()
        for before, last in pairwise([-1, *gaps, len(numbers) - 1]):
            yield int(numbers[before + 1]), int(numbers[last]) + 1


@dataclass(frozen=True)
class ShardFile:
    folder: ShardFolder
    shard: Shard
    index: ShardIndex
    cache: Cache | None = None
    address: int = 0  # Of the shard, in the cache.

    @property
    def place(self) -> str:
        return self.folder.tars.url_of(self.shard.url)

    def read(self, first: int, stop: int, scratch: Recycler, cancelled: threading.Event | None = None) -> memoryview:
        """The bytes of blocks `first` up to `stop`."""
        if self.cache is None:
            return self._fetch(first, stop, scratch, cancelled)
        offsets = self.index.offsets
        start = int(offsets[first])
        data = scratch.empty((int(offsets[stop]) - start,), np.uint8).data
        self.cache.read_into(self.address + start, data)
        for miss, miss_stop in consecutive(np.array(self._bad_blocks(data, first, stop))):
            fetched = self._fetch(miss, miss_stop, scratch, cancelled)
            data[offsets[miss] - start : offsets[miss_stop] - start] = fetched
            self.cache.write(self.address + int(offsets[miss]), fetched)
        return data

    def _fetch(self, first: int, stop: int, scratch: Recycler, cancelled: threading.Event | None) -> memoryview:
        try:
            return self._fetch_verified(first, stop, scratch, cancelled)
        except DatasetError as error:
            self.folder.add_advice(error)
            raise

    def _fetch_verified(
        self, first: int, stop: int, scratch: Recycler, cancelled: threading.Event | None
    ) -> memoryview:
        start, end, tars = int(self.index.offsets[first]), int(self.index.offsets[stop]), self.folder.tars
        for _ in range(FETCHES):
            if tars.local:
                data = scratch.empty((end - start,), np.uint8).data
                tars.read_into(self.shard.url, start, data)
            else:
                data = memoryview(tars.read(self.shard.url, start, end, cancelled))
            if not (bad := self._bad_blocks(data, first, stop)):
                return data
        raise DamagedError(
            f"{self.place} is damaged, or was replaced during this run: bytes {self.index.offsets[bad[0]]:,} to "
            f"{self.index.offsets[bad[0] + 1]:,} do not match their checksum. "
            "`wdsprep verify` lists the files to copy again."
        )

    def _bad_blocks(self, data: memoryview, first: int, stop: int) -> list[int]:
        edges = (self.index.offsets[first : stop + 1] - self.index.offsets[first]).tolist()
        blocks = zip(range(first, stop), edges, edges[1:], self.index.checksums[first:stop].tolist(), strict=False)
        return [block for block, start, end, checksum in blocks if block_checksum(data[start:end]) != checksum]


class KeptFiles(Generic[Name, File]):
    """What has been read for some shards, such as their indexes: those last asked for, and SPARE_INDEXES others."""

    def __init__(self) -> None:
        self._files: dict[Name, File] = {}

    def get(
        self, names: Sequence[Name], open_file: Callable[[Name], File], threads: int, cancelled: threading.Event
    ) -> dict[Name, File]:
        """The files of `names`, opening those that are not kept. Any number of threads may call it at once."""
        known = self._files  # Replaced and never changed, as another thread may be using it.
        new = [name for name in names if name not in known]
        if new:
            known = known | dict(zip(new, map_in_threads(open_file, new, threads, cancelled), strict=True))
        files = {name: known[name] for name in names}
        self._files = known if len(known) <= len(files) + SPARE_INDEXES else files
        return files
