"""The loader: it runs the stages, and counts what its consumer has received."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import torch
from webdataset import DataPipeline

from train_io.batches import to_device
from train_io.errors import whole_number
from train_io.fields import Fields
from train_io.mix import Corpus, Mix
from train_io.reading.cache import DEFAULT_CACHE_BYTES, Cache
from train_io.reading.reader import Reader
from train_io.schedule import Schedule, find_rank
from train_io.stages import Batch, Read, Shuffle, SplitByNode, SplitByWorker, Windows
from train_io.state import State, parse_state
from train_io.workers import InWorkers


class Loader:
    """One rank's batches. docs/loader.md describes the keywords.

    An epoch delivers every row once, verified, and in `len(loader)` batches on every rank. The rows of a global step
    do not depend on the number of ranks or workers, so a state saved by one job resumes on any other.

    >>> loader = Loader("s3://corpora/web", batch_size=32, fields=["input_ids", "labels"])
    >>> for epoch in range(loader.epoch, 3):
    ...     for batch in loader:
    ...         model(**batch).loss.backward()
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | Mix,
        batch_size: int,
        *,
        split: str = "train",
        fields: Iterable[str] | None = None,
        flatten: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        global_batch_size: int | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = DEFAULT_CACHE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.rank, self.world_size = find_rank(rank, world_size)
        self._rank_was_given = rank is not None
        self._workers = whole_number("num_workers", num_workers, 0)
        self._transform = transform
        self._device = None if device is None else torch.device(device)
        corpus = Corpus(url, split, storage_options)
        self.manifest = corpus.manifest
        self._schedule = Schedule(
            corpus, batch_size, self.world_size, global_batch_size, shuffle, seed, shuffle_buffer, drop_last
        )
        self.batch_size = self._schedule.batch_size
        self.micro_batches = self._schedule.micro_batches
        self._fields = Fields(corpus.codec, fields, str(corpus), flatten)
        cache = None if cache_dir is None else Cache(cache_dir, whole_number("cache_size", cache_size, 1))
        self._reader = Reader(corpus.datasets, self._fields.columns, cache)
        # Where the latest iterator began, and the batches that it has delivered.
        self._progress = self._schedule.start_of(0), 0
        self._loaded: State | None = None
        self._stay_in_loaded_epoch = False

    def __len__(self) -> int:
        """The batches of a whole epoch, which are as many on every rank."""
        return self._schedule.steps * self.micro_batches

    @property
    def epoch(self) -> int:
        """The epoch under way or, once its last batch has been delivered, the next."""
        state = self._state()
        return state.epoch + (not self._schedule.steps_left(state))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`; or stay, if a state from that epoch was just loaded."""
        epoch = whole_number("epoch", epoch, 0)
        self._stay_in_loaded_epoch = self._loaded is not None and self._loaded.epoch == epoch
        if not self._stay_in_loaded_epoch:
            self._progress, self._loaded = (self._schedule.start_of(epoch), 0), None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last whole step received: small, JSON-safe and equal on all ranks."""
        return msgspec.structs.asdict(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`, whatever ranks, workers and batch sizes saved it."""
        corpus = self._schedule.corpus
        saved = dict(state) if isinstance(state, Mapping) else state
        loaded = parse_state(saved, self._schedule.start_of(0), corpus.size, str(corpus))
        self._loaded = loaded if loaded.rows else self._schedule.start_of(loaded.epoch)
        self._progress, self._stay_in_loaded_epoch = (self._loaded, 0), False

    def __iter__(self) -> Iterator[Any]:
        return self._start(forever=False)

    def forever(self) -> Iterator[Any]:
        """Epoch after epoch, with no pause between them."""
        return self._start(forever=True)

    def pipeline(self) -> DataPipeline:
        """The stages that give the rest of this epoch's batches, before `transform`. Running it moves no state."""
        return self._pipeline(self._state(), forever=False)

    def _state(self) -> State:
        start, batches = self._progress
        return self._schedule.advance(start, batches // self.micro_batches)

    def _start(self, forever: bool) -> Iterator[Any]:
        if not self._rank_was_given and (now := find_rank()) != (self.rank, self.world_size):
            raise RuntimeError(
                f"the Loader was built as rank {self.rank} of {self.world_size}, and this process is now rank {now[0]} "
                f"of {now[1]}. Build it after init_process_group, or give rank and world_size."
            )
        start = self._loaded
        if start is None or not (self._schedule.steps_left(start) or self._stay_in_loaded_epoch):
            start = self._schedule.start_of(self.epoch)
        self._progress = start, 0
        return self._deliver(start, forever)

    def _deliver(self, start: State, forever: bool) -> Iterator[Any]:
        self._loaded = None  # Only now: trainers make iterators that they never use.
        with contextlib.closing(iter(self._pipeline(start, forever))) as batches:
            for count, batch in enumerate(batches, 1):
                if self._transform is not None:
                    batch = self._transform(batch)
                if self._device is not None:
                    batch = to_device(batch, self._device)
                self._progress = start, count
                yield batch

    def _pipeline(self, start: State, forever: bool) -> DataPipeline:
        reading = [
            Windows(self._schedule, start, forever),
            SplitByNode(self._schedule, self.rank),
            SplitByWorker(),
            Read(self._reader, ahead=not self._workers),
        ]
        if self._workers:
            reading = [InWorkers(DataPipeline(reading), self._workers)]
        return DataPipeline(reading, Shuffle(), Batch(self._fields))
