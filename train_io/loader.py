"""The loader: it runs the stages, and counts what its consumer has received."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch

from train_io.arithmetic import ceil_div
from train_io.batching.batches import collate, discourage_heap_trimming
from train_io.batching.devices import to_device
from train_io.batching.transforming import TransformSamples, stack_samples
from train_io.errors import whole_number
from train_io.fields.selection import Fields
from train_io.loading.corpus import Corpus, Data
from train_io.loading.iterator import Batches
from train_io.loading.mix import require_same_models
from train_io.loading.progress import Progress
from train_io.loading.ranks import find_rank, require_data_parallel_rank
from train_io.loading.resumable import Resumable
from train_io.loading.resuming import resumed
from train_io.loading.schedule import Schedule
from train_io.loading.workers import InWorkers, Workers, set_worker_info
from train_io.order.shuffle import make_key
from train_io.order.state import State, saved_form
from train_io.reading.cache import DEFAULT_CACHE_BYTES, Cache
from train_io.reading.columns import Rows
from train_io.reading.reader import Reader
from train_io.stages import (
    Batch,
    FluidPipeline,
    Read,
    Shuffle,
    SplitByNode,
    SplitByWorker,
    SplitRows,
    Windows,
)
from train_io.store import DEFAULT_PATIENCE

TRANSFORMED_ROWS = 16  # In a chunk. Few, since a row may come out of sample_transform a hundred times as large.
WORKER_CHUNK_BYTES = 512 << 10  # One worker's part of a chunk.


class Loader(Resumable):
    """One rank's batches. docs/loader.md describes the keywords.

    An epoch delivers every row once, verified, and in `len(loader)` batches on every rank. The rows of a global step
    do not depend on the number of ranks or workers, so a state saved by one job resumes on any other.

    >>> loader = Loader("s3://corpora/web", batch_size=32)
    >>> for epoch in range(loader.epoch, 3):
    ...     for batch in loader:
    ...         model(**batch).loss.backward()
    """

    _schedule: Schedule

    def __init__(
        self,
        url: Data,
        batch_size: int,
        *,
        split: str = "train",
        fields: Iterable[str] | None = None,
        flatten: bool = False,
        attend_across: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        global_batch_size: int | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        sample_transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = DEFAULT_CACHE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
        patience: float = DEFAULT_PATIENCE,
    ) -> None:
        self.rank, self.world_size = find_rank(rank, world_size)
        self._rank_was_given, self.attend_across = rank is not None, attend_across
        workers = whole_number("num_workers", num_workers, 0)
        if flatten and sample_transform is not None:
            raise ValueError("flatten=True joins a batch's rows, so sample_transform would have none. Use transform.")
        self._transform = transform
        self._device = None if device is None else torch.device(device)
        corpus = Corpus(url, split, storage_options, patience)
        self.manifest = corpus.manifest
        self._schedule = schedule = Schedule(
            corpus, batch_size, self.world_size, global_batch_size, shuffle, seed, shuffle_buffer, drop_last, workers
        )
        self.batch_size, self.micro_batches = schedule.batch_size, schedule.micro_batches
        self._fields = chosen = Fields(
            corpus.codec,
            fields,
            str(corpus),
            flatten=flatten,
            attend_across=attend_across,
            pads_ragged_rows=self.batch_size > 1,
        )
        self._require_marked_filler(schedule.first)
        require_same_models(corpus.datasets, chosen.names)
        cache = None if cache_dir is None else Cache(cache_dir, whole_number("cache_size", cache_size, 1))
        reader = Reader(corpus.datasets, chosen.columns, cache)
        if sample_transform is None:
            self._row_stages = _RowStages(schedule, self.rank, reader, None)
            self._batch_stage = Batch(functools.partial(collate, chosen))
        else:
            transforming = TransformSamples(sample_transform, chosen, schedule.first.seed, corpus.kind == "mix")
            self._row_stages = _RowStages(schedule, self.rank, reader, transforming)
            self._batch_stage = Batch(functools.partial(stack_samples, chosen))
        self._workers = Workers(self._row_stages.in_worker, workers) if workers else None
        self._progress = Progress(schedule, restarts=corpus.is_held_out)
        discourage_heap_trimming()
        # Small windows cost more requests, so only the first epoch starts with them.
        self._has_read_an_epoch = False

    @property
    def epoch_rows(self) -> int:
        return min(self._schedule.corpus.size, self._schedule.steps * self.step_rows)

    @property
    def step_rows(self) -> int:
        return self._schedule.step_rows

    @property
    def data_changes(self) -> int:
        return self._progress.state.phase.data_changes

    def state_dict(self) -> dict[str, Any]:
        return saved_form(self._progress.state)

    def pipeline(self) -> FluidPipeline:
        """The stages that give the rest of this epoch's batches, before `transform`. Running it moves no state."""
        return self._pipeline(self._progress.state, forever=False)

    def evaluation_batches(self, in_stored_order: bool) -> Generator[tuple[Any, bool], None, None]:
        """For LoaderMixin: the batches of the first epoch, each with whether it is filler. It moves no state."""
        start = self._schedule.first
        if in_stored_order:
            start = msgspec.structs.replace(
                start, shuffle=False, phase=self._schedule.corpus.first_phase(shuffle=False)
            )
        sizes = self._schedule.short_batch_sizes(self.rank)
        filler = {len(self) - len(sizes) + number for number, size in enumerate(sizes) if not size}
        with contextlib.closing(self._batches(start, forever=False)) as batches:
            for number, batch in enumerate(batches):
                yield batch, number in filler

    def _resumed(self, saved: Mapping[str, Any], allow_new_data: bool) -> State:
        loaded = resumed(saved, self._schedule, allow_new_data)
        for start in (loaded, self._schedule.start_of(loaded.epoch + 1, loaded)):  # A change may shorten either epoch.
            self._require_marked_filler(start)
        return loaded

    def _require_marked_filler(self, start: State) -> None:
        schedule = self._schedule
        if schedule.has_filler(start) and not self._fields.marks_filler:
            raise ValueError(
                f"an epoch of {schedule.corpus} has {schedule.corpus.size - start.rows:,} rows to come, which do not "
                f"fill all {self.micro_batches * self.world_size} batches of its last step. Some would get a copy of "
                f"a row, and none of the fields {self._fields.names} tells that from a real one. Add 'valid' to "
                "fields, and leave out the rows where it is false; or set drop_last=True."
            )

    def _require_same_rank(self) -> None:
        if not self._rank_was_given and (now := find_rank()) != (self.rank, self.world_size):
            raise RuntimeError(
                f"the Loader was built as rank {self.rank} of {self.world_size}, and this process is now rank {now[0]} "
                f"of {now[1]}. Build it after init_process_group, or give rank and world_size."
            )
        require_data_parallel_rank(self.rank, self.world_size)

    def _batches(self, start: State, forever: bool) -> Batches:
        with contextlib.closing(iter(self._pipeline(start, forever))) as batches:
            for batch in batches:
                if self._transform is not None:
                    batch = self._transform(batch)
                yield batch if self._device is None else to_device(batch, self._device)
        self._has_read_an_epoch = True

    def _pipeline(self, start: State, forever: bool) -> FluidPipeline:
        job = _Job(start, forever, quick_start=not self._has_read_an_epoch)
        if self._workers is None:
            return FluidPipeline(self._row_stages.of(job, SplitByWorker()), self._batch_stage)
        return FluidPipeline(InWorkers(self._workers, job), self._batch_stage)


class _Job(NamedTuple):
    start: State
    forever: bool
    quick_start: bool


@dataclass(frozen=True)
class _RowStages:
    """The stages before Batch. A worker gets these, and nothing else of the loader."""

    schedule: Schedule
    rank: int
    reader: Reader
    transforming: TransformSamples | None

    def of(self, job: _Job, split: SplitByWorker | SplitRows) -> list[Any]:
        source = Windows(self.schedule, job.start, job.forever, job.quick_start)
        stages = [source, SplitByNode(self.schedule, self.rank), split, Read(self.reader), Shuffle(self._chunk_batches)]
        return [*stages, self.transforming] if self.transforming else stages

    def in_worker(self, job: _Job, worker: int) -> Iterator[Rows]:
        start = job.start
        seed = make_key(start.seed, start.epoch, start.rows, self.rank, worker)
        set_worker_info(worker, self.schedule.workers, int(seed[0]) >> 1)
        return iter(FluidPipeline(self.of(job, SplitRows(self.schedule, worker))))

    @property
    def _chunk_batches(self) -> int | None:
        """Workers must all cut the same chunks, so they cannot go by the rows that they have read."""
        workers, batch_size = self.schedule.workers, self.schedule.batch_size
        if self.transforming:
            return ceil_div(TRANSFORMED_ROWS, batch_size)
        if workers:
            row_bytes = self.reader.row_bytes or self.schedule.corpus.row_bytes
            return ceil_div(workers * WORKER_CHUNK_BYTES, batch_size * row_bytes)
        return None
