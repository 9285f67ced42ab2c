"""How an epoch's list is cut into steps, windows and each rank's batches."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from train_io.arithmetic import ceil_div
from train_io.errors import whole_number
from train_io.mix import Corpus
from train_io.order import LANE_BYTES, MIN_ROW_BYTES, Order
from train_io.state import MAX_GLOBAL_BATCH, STATE_VERSION, State

REMOTE_LANE_BYTES = 8 << 20  # A request costs about as much as fetching 1 MiB more.
WINDOW_BYTES = 256 << 20  # For one rank. Only a larger shuffle buffer makes a larger window.


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """What was given; else torch.distributed's; else the environment's; else 0 of 1."""
    import torch.distributed as dist

    if (rank is None) != (world_size is None):
        raise ValueError("rank and world_size go together: give both, or neither.")
    if rank is None and dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif rank is None:
        try:
            world_size = int(os.environ.get("WORLD_SIZE", 1))
            rank = int(os.environ["RANK"]) if world_size > 1 else 0
        except (KeyError, ValueError):
            raise ValueError(
                f"the environment has WORLD_SIZE={os.environ['WORLD_SIZE']} and RANK={os.environ.get('RANK')}. "
                "Build the loader after init_process_group, or give rank and world_size."
            ) from None
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ValueError(f"rank is {rank}, but with world_size {world_size} it must be 0 to {world_size - 1}.")
    return rank, world_size


@dataclass(frozen=True)
class Window:
    """Positions `start` up to `stop` of an epoch's list: whole steps, read at once. Only an epoch's last is short."""

    order: Order
    start: int
    stop: int


@dataclass(frozen=True)
class Share:
    """One rank's part of a window."""

    order: Order
    positions: np.ndarray
    sizes: np.ndarray  # The rows of each batch. One of 0 has a position all the same, for its filler row.


class Schedule:
    def __init__(
        self,
        corpus: Corpus,
        batch_size: int,
        world_size: int,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.corpus, self.world_size, self.drop_last = corpus, world_size, drop_last
        self.batch_size = whole_number("batch_size", batch_size, 1)
        least = self.batch_size * world_size
        self.step_rows = whole_number("global_batch_size", least if global_batch_size is None else global_batch_size, 1)
        self.micro_batches, odd_rows = divmod(self.step_rows, least)
        if odd_rows or self.step_rows > MAX_GLOBAL_BATCH:
            raise ValueError(
                f"global_batch_size is {self.step_rows}. Give a multiple of batch_size x world_size "
                f"({batch_size} x {world_size} = {least}), of at most {MAX_GLOBAL_BATCH:,}."
            )
        if shuffle_buffer is not None:
            shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer, 1)
        self._first = State(
            version=STATE_VERSION,
            data=corpus.fingerprint,
            shuffle=bool(shuffle),
            seed=whole_number("seed", seed, 0),
            epoch=0,
            rows=0,
            global_batch_size=self.step_rows,
            buffer_steps=corpus.buffer_steps(self.step_rows, shuffle_buffer),
        )
        self.steps = self.steps_left(self._first)
        if not self.steps:
            raise ValueError(
                f"an epoch of {corpus} has no steps: its {corpus.size:,} rows are fewer than the global batch of "
                f"{self.step_rows:,}, and drop_last is set. Unset it, or use a smaller batch."
            )

    def start_of(self, epoch: int) -> State:
        return replace(self._first, epoch=epoch)

    def steps_left(self, state: State) -> int:
        rows = self.corpus.size - state.rows
        return rows // self.step_rows if self.drop_last else ceil_div(rows, self.step_rows)

    def advance(self, state: State, steps: int) -> State:
        """The state after `steps` more steps, which may run on into later epochs."""
        left = self.steps_left(state)
        if steps > left:
            epochs, before = divmod(steps - left - 1, self.steps)
            return self.advance(self.start_of(state.epoch + 1 + epochs), before + 1)
        return replace(state, rows=self.corpus.size if steps == left else state.rows + steps * self.step_rows)

    def windows(self, state: State) -> Iterator[Window]:
        """The rest of the epoch."""
        order = self.corpus.order(state.shuffle, state.seed, state.epoch, state.global_batch_size, state.buffer_steps)
        start, end = state.rows, min(self.corpus.size, state.rows + self.steps_left(state) * self.step_rows)
        buffer = state.buffer_steps * state.global_batch_size if state.shuffle else self.step_rows
        size = max(1, self._window_rows() // buffer) * buffer
        while start < end:
            # Ending with a buffer keeps each lane's rows contiguous.
            steps = ceil_div(start // buffer * buffer + size - start, self.step_rows)
            stop = start + steps * self.step_rows
            if end - stop < self.step_rows:
                stop = end
            yield Window(order, start, stop)
            start = stop

    def _window_rows(self) -> int:
        """Enough rows that reads are long, and that few of their blocks are shared with the next window."""
        datasets, row_bytes = self.corpus.datasets, max(self.corpus.row_bytes, MIN_ROW_BYTES)
        lane_bytes = LANE_BYTES if all(dataset.store.local for dataset in datasets) else REMOTE_LANE_BYTES
        lane_rows = max(lane_bytes // row_bytes, 8 * max(dataset.manifest.group for dataset in datasets))
        places = max(self.corpus.lanes(self.step_rows), self.world_size)
        return min(lane_rows * places, WINDOW_BYTES // row_bytes * self.world_size)

    def share(self, window: Window, rank: int) -> Share:
        steps, odd_rows = divmod(window.stop - window.start, self.step_rows)
        width = self.step_rows // self.world_size
        positions = window.start + rank * width + np.arange(steps * width).reshape(steps, width)
        positions += np.arange(steps)[:, None] * (self.step_rows - width)
        sizes = np.full(steps * self.micro_batches, self.batch_size)
        if not odd_rows:
            return Share(window.order, positions.ravel(), sizes)
        tail, parts = window.stop - odd_rows, self.micro_batches * self.world_size
        # Rounding up puts real rows first, so that rank 0's first batch always has one.
        edges = tail + ceil_div(odd_rows * (rank * self.micro_batches + np.arange(self.micro_batches + 1)), parts)
        # An empty batch borrows the nearest row as filler.
        batches = [np.arange(start, stop) if stop > start else [start - 1] for start, stop in pairwise(edges)]
        return Share(window.order, np.concatenate([positions.ravel(), *batches]), np.append(sizes, np.diff(edges)))
