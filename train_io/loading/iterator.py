"""A loader's iterator. It is no generator, since it must outlive an error, and follow a load or a skip."""

import itertools
from collections.abc import Callable, Generator
from typing import Any, Self

from train_io.errors import DatasetError
from train_io.loading.progress import Cursor, Progress, State

Batches = Generator[Any, None, None]


class LoaderIterator:
    """`read` gives the batches from a state on. After an exception, the next call tries the same batch again."""

    def __init__(
        self, progress: Progress, cursor: Cursor, read: Callable[[State], Batches], micro_batches: int
    ) -> None:
        self._progress, self._cursor, self._read, self._micro_batches = progress, cursor, read, micro_batches
        self._batches: Batches | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        progress, cursor = self._progress, self._cursor
        if cursor.is_open and cursor.jumps != progress.jumps:
            self._stop_reading()
            progress.follow_jump(cursor)
        if not cursor.is_open:
            raise StopIteration
        if cursor.batches == cursor.end:
            progress.exhausted(cursor)
            self.close()
            raise StopIteration
        try:
            batches = self._batches or self._start_reading()
            batch = next(batches)
            if cursor.batches + 1 == cursor.end:
                next(batches, None)  # Trainers never ask for more, and only stages that have ended keep their workers.
        except BaseException as error:
            self._stop_reading()
            if isinstance(error, DatasetError):
                progress.failed(cursor)
            raise
        progress.delivered(cursor)
        return batch

    def close(self) -> None:
        """End the iterator, and its threads and workers. It does not wait for a stalled request."""
        self._cursor.is_open = False
        self._stop_reading()

    def __del__(self) -> None:
        self.close()

    def _start_reading(self) -> Batches:
        self._batches = self._read(self._progress.state_at(self._cursor))
        for _ in itertools.islice(self._batches, self._cursor.batches % self._micro_batches):
            pass  # A state holds whole steps, and these batches of the next were delivered already.
        return self._batches

    def _stop_reading(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()
