"""The stages of a loader's `webdataset.DataPipeline`. Each passes on many rows at a time.

Windows -> SplitByNode -> SplitByWorker -> Read -> Shuffle -> Batch
        Window         Share            Share   Rows       Rows     dict
"""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from train_io.batches import collate
from train_io.fields import Fields
from train_io.ragged import Ragged
from train_io.reading.columns import Rows, take_rows
from train_io.reading.reader import Reader
from train_io.schedule import Schedule, Share, Window
from train_io.state import State

CHUNK_BYTES = 512 << 10  # Enough to spread the overhead, and small enough for the processor's cache.
OBJECT_BYTES = 4 << 10  # A guess at a text, or at another tool's sample.
BUSY_SECONDS = 0.003


@dataclass
class Windows:
    """The source: the windows from `state` to the end of its epoch, or on through all later ones."""

    schedule: Schedule
    state: State
    forever: bool = False

    def __call__(self) -> Iterator[Window]:
        yield from self.schedule.windows(self.state)
        for epoch in itertools.count(self.state.epoch + 1) if self.forever else ():
            yield from self.schedule.windows(self.schedule.start_of(epoch))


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
class Read:
    """Read and verify each share, in stored order. With `ahead`, a thread reads the next while this one is used."""

    reader: Reader
    ahead: bool = True

    def __call__(self, shares: Iterable[Share]) -> Iterator[Rows]:
        cancelled = threading.Event()
        if not self.ahead:
            yield from (self._read(share, cancelled) for share in shares)
            return
        with ThreadPoolExecutor(1, "train_io-read") as thread:
            try:
                reads = (thread.submit(self._read, share, cancelled) for share in shares)
                pending = list(itertools.islice(reads, 1))
                while pending:
                    pending[0].result()
                    pending.extend(itertools.islice(reads, 1))
                    yield pending.pop(0).result()  # No name keeps it, so only two windows are ever in memory.
            finally:
                cancelled.set()

    def _read(self, share: Share, cancelled: threading.Event) -> Rows:
        rows = share.order.rows(share.positions)
        stored_order = np.argsort(rows)
        picks = np.empty_like(stored_order)
        picks[stored_order] = np.arange(len(rows))
        return Rows(self.reader.read(rows[stored_order], cancelled), share.sizes, picks)


class Shuffle:
    """Hand a window's rows on in the epoch's order, a few batches at a time."""

    def __call__(self, windows: Iterable[Rows]) -> Iterator[Rows]:
        return itertools.chain.from_iterable(map(self._chunks, windows))

    def _chunks(self, window: Rows) -> Iterator[Rows]:
        assert window.picks is not None
        edges = window.edges
        row_bytes = sum(map(_row_bytes, window.columns.values()))
        batches = max(1, CHUNK_BYTES // (row_bytes * int(edges[1])))
        for first in range(0, len(window.sizes), batches):
            sizes = window.sizes[first : first + batches]
            picks = window.picks[edges[first] : edges[first + len(sizes)]]
            yield Rows(take_rows(window.columns, picks), sizes)


def _row_bytes(column: np.ndarray | Ragged) -> int:
    if isinstance(column, Ragged):
        return column.nbytes // len(column)
    return OBJECT_BYTES if column.dtype == object else column[:1].nbytes


@dataclass
class Batch:
    """Derive the fields, and cut the rows into dicts of tensors.

    While the consumer has work of its own, a thread does this one chunk ahead. Otherwise that would only cost time.
    """

    fields: Fields

    def __call__(self, chunks: Iterable[Rows]) -> Iterator[dict[str, Any]]:
        ready: Iterable[dict[str, Any]] = ()
        busy = False
        with ThreadPoolExecutor(1, "train_io-batch") as thread:
            for chunk in chunks:
                pending = thread.submit(collate, self.fields, chunk) if busy else None
                start = time.perf_counter()
                yield from ready
                busy = time.perf_counter() - start > BUSY_SECONDS
                ready = pending.result() if pending else collate(self.fields, chunk)
        yield from ready
