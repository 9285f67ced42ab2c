"""The stages of a loader's `webdataset.DataPipeline`. Each passes on many rows at a time.

Windows -> SplitByNode -> SplitByWorker -> Read -> Shuffle -> Batch
        Window         Share            Share   Rows       Rows     dict

A `sample_transform` adds the stage of transforming.py before Batch. With `num_workers`, every worker of workers.py runs
the stages before Batch, with SplitRows in place of SplitByWorker.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import webdataset
from torch.utils.data import get_worker_info

from train_io.loading.schedule import Schedule, Share, Window
from train_io.order.state import State
from train_io.reading.columns import Reordered, Rows, detached, take_rows
from train_io.reading.reader import Reader
from train_io.threads import BackgroundThread

CHUNK_BYTES = 2 << 20  # Enough to spread the cost of planning its fields. Its batches may take 12 times as much.
OBJECT_BYTES = 4 << 10  # A guess at a text, or at another tool's sample.
BUSY_SECONDS = 0.003
BUSY_CHUNKS = 2  # In a row. One alone may only have lost the processor to the thread that reads.
CLOSING_SECONDS = 0.25  # A cancelled read ends within this, unless its request has stalled.


class FluidPipeline(webdataset.DataPipeline, webdataset.FluidInterface):
    """A DataPipeline with `map`, `select` and the other fluid methods."""


@dataclass
class Windows:
    """The source: the windows from `state` to the end of its epoch, or on through all later ones."""

    schedule: Schedule
    state: State
    forever: bool = False
    quick_start: bool = False

    def __call__(self) -> Iterator[Window]:
        yield from self.schedule.windows(self.state, self.quick_start)
        for epoch in itertools.count(self.state.epoch + 1) if self.forever else ():
            yield from self.schedule.windows(self.schedule.start_of(epoch, self.state))


@dataclass
class SplitByNode:
    """Keep one rank's slots of every step."""

    schedule: Schedule
    rank: int

    def __call__(self, windows: Iterable[Window]) -> Iterator[Share]:
        return (self.schedule.share(window, self.rank) for window in windows)


class SplitByWorker:
    """Worker k of K keeps items k, k + K, ..., which a DataLoader's rotation puts back in order."""

    def __call__(self, items: Iterable[Any]) -> Iterator[Any]:
        worker = get_worker_info()
        return itertools.islice(items, worker.id, None, worker.num_workers) if worker else iter(items)


@dataclass
class SplitRows:
    """Keep one worker's rows of every share."""

    schedule: Schedule
    worker: int

    def __call__(self, shares: Iterable[Share]) -> Iterator[Share]:
        return (self.schedule.worker_part(share, self.worker) for share in shares)


@dataclass
class Read:
    """Read and verify each share, and put each row in its place. A thread reads the next while this one is used."""

    reader: Reader

    def __call__(self, shares: Iterable[Share]) -> Iterator[Rows]:
        cancelled, thread = threading.Event(), BackgroundThread("train_io-read")
        try:
            reads = (thread.submit(functools.partial(self._read, share, cancelled)) for share in shares)
            pending = list(itertools.islice(reads, 1))
            while pending:
                pending[0].result()
                pending.extend(itertools.islice(reads, 1))
                yield pending.pop(0).result()  # No name keeps it, so only two windows are ever in memory.
        finally:
            cancelled.set()
            thread.close(CLOSING_SECONDS)

    def _read(self, share: Share, cancelled: threading.Event) -> Rows:
        if not len(share.positions):
            return Rows({}, share.epoch, share.sizes, share.own_rows)
        columns = self.reader.read(share.order.rows(share.positions), cancelled)
        return Rows(columns | {"__position__": share.positions}, share.epoch, share.sizes, share.own_rows)


@dataclass
class Shuffle:
    """Hand a window's rows on in the epoch's order, in chunks of `batches`: by default, what fills CHUNK_BYTES.

    A chunk's arrays are views of its window, so what is kept beyond the chunk must be a copy.
    """

    batches: int | None = None

    def __call__(self, windows: Iterable[Rows]) -> Iterator[Rows]:
        return itertools.chain.from_iterable(map(self._chunks, windows))

    def _chunks(self, window: Rows) -> Iterator[Rows]:
        edges = window.edges.tolist()
        batch_bytes = sum(map(_row_bytes, window.columns.values())) * edges[1]
        batches = self.batches or max(1, round(CHUNK_BYTES / batch_bytes))
        for first in range(0, len(window.sizes), batches):
            sizes = window.sizes[first : first + batches]
            start, stop, own_rows = edges[first], edges[first + len(sizes)], None
            if window.own_rows is not None:
                start, stop = np.searchsorted(window.own_rows, [start, stop])
                own_rows = window.own_rows[start:stop] - edges[first]
            columns = take_rows(window.columns, slice(start, stop)) if stop > start else {}
            if first + batches >= len(window.sizes):  # A view would keep this window while the next but one is read.
                columns = detached(columns)
            yield Rows(columns, window.epoch, sizes, own_rows)


def _row_bytes(column: np.ndarray | Reordered) -> int:
    if isinstance(column, Reordered):
        return column.stored.nbytes // len(column.stored)
    return OBJECT_BYTES if column.dtype == object else column[:1].nbytes


@dataclass
class Batch:
    """Make each chunk's batches, with `collate`.

    While the consumer has work of its own, a thread does this one chunk ahead. Otherwise that would only cost time.
    """

    collate: Callable[[Rows], Iterable[Any]]

    def __call__(self, chunks: Iterable[Rows]) -> Iterator[Any]:
        held: list[Any] = []  # Batches for the consumer to work on while the thread makes the next.
        busy_chunks = 0
        with ThreadPoolExecutor(1, "train_io-batch") as thread:
            for chunk in chunks:
                if busy_chunks < BUSY_CHUNKS:
                    ready, held = itertools.chain(held, self.collate(chunk)), []
                    busy_chunks = busy_chunks + 1 if (yield from _is_busy_with(ready)) else 0
                    continue
                pending = thread.submit(self._all_batches, chunk)
                if held and not (yield from _is_busy_with(held)):
                    busy_chunks = 0
                held = pending.result()
        yield from held

    def _all_batches(self, chunk: Rows) -> list[Any]:
        return list(self.collate(chunk))


def _is_busy_with(batches: Iterable[Any]) -> Generator[Any, None, bool]:
    """Yield the batches, and return whether the consumer took long enough over them to hide a thread's cost."""
    seconds = 0.0
    for batch in batches:
        start = time.perf_counter()
        yield batch
        seconds += time.perf_counter() - start
    return seconds > BUSY_SECONDS
