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
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import webdataset
from torch.utils.data import get_worker_info

from train_io.ragged import Ragged
from train_io.reading.columns import Rows, take_rows
from train_io.reading.reader import Reader
from train_io.schedule import Schedule, Share, Window
from train_io.state import State
from train_io.threads import BackgroundThread

CHUNK_BYTES = 512 << 10  # Enough to spread the overhead, and small enough for the processor's cache.
OBJECT_BYTES = 4 << 10  # A guess at a text, or at another tool's sample.
BUSY_SECONDS = 0.003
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
            yield from self.schedule.windows(self.schedule.start_of(epoch, self.state.version))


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
    """Read and verify each share, in stored order. A thread reads the next while this one is used."""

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
            return Rows({}, share.epoch, share.sizes, share.places, picks=share.positions)
        rows = share.order.rows(share.positions)
        stored_order = np.argsort(rows)
        picks = np.empty_like(stored_order)
        picks[stored_order] = np.arange(len(rows))
        return Rows(self.reader.read(rows[stored_order], cancelled), share.epoch, share.sizes, share.places, picks)


@dataclass
class Shuffle:
    """Hand a window's rows on in the epoch's order, in chunks of `batches`: by default, what fills CHUNK_BYTES."""

    batches: int | None = None

    def __call__(self, windows: Iterable[Rows]) -> Iterator[Rows]:
        return itertools.chain.from_iterable(map(self._chunks, windows))

    def _chunks(self, window: Rows) -> Iterator[Rows]:
        assert window.picks is not None
        edges = window.edges
        batch_bytes = sum(map(_row_bytes, window.columns.values())) * int(edges[1])
        batches = self.batches or max(1, CHUNK_BYTES // batch_bytes)
        for first in range(0, len(window.sizes), batches):
            sizes = window.sizes[first : first + batches]
            start, stop, places = edges[first], edges[first + len(sizes)], None
            if window.places is not None:
                start, stop = np.searchsorted(window.places, [start, stop])
                places = window.places[start:stop] - edges[first]
            columns = take_rows(window.columns, window.picks[start:stop]) if stop > start else {}
            yield Rows(columns, window.epoch, sizes, places)


def _row_bytes(column: np.ndarray | Ragged) -> int:
    if isinstance(column, Ragged):
        return column.nbytes // len(column)
    return OBJECT_BYTES if column.dtype == object else column[:1].nbytes


@dataclass
class Batch:
    """Make each chunk's dicts of tensors, with `collate`.

    While the consumer has work of its own, a thread does this one chunk ahead. Otherwise that would only cost time.
    """

    collate: Callable[[Rows], list[dict[str, Any]]]

    def __call__(self, chunks: Iterable[Rows]) -> Iterator[dict[str, Any]]:
        held: list[dict[str, Any]] = []  # Batches for the consumer to work on while the thread makes the next.
        busy = False
        with ThreadPoolExecutor(1, "train_io-batch") as thread:
            for chunk in chunks:
                if busy:
                    pending = thread.submit(self.collate, chunk)
                    ready, held = held, []
                else:
                    pending = None
                    ready, held = held + self.collate(chunk), []
                start = time.perf_counter()
                yield from ready
                if ready:
                    busy = time.perf_counter() - start > BUSY_SECONDS
                if pending:
                    held = pending.result()
        yield from held
