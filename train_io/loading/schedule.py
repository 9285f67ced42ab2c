"""How an epoch's list is cut into steps, windows and each rank's batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from train_io.arithmetic import ceil_div
from train_io.errors import whole_number
from train_io.format.index import BLOCK_BYTES
from train_io.loading.corpus import Corpus
from train_io.order.phases import without_batch_changes
from train_io.order.shuffle import LANE_BYTES, MIN_ROW_BYTES, Order
from train_io.order.state import MAX_GLOBAL_BATCH, ORDER_VERSION, State

REMOTE_LANE_BYTES = 8 << 20  # A request costs about as much as fetching 1 MiB more.
WINDOW_BYTES = 256 << 20  # For one rank. Only a larger shuffle buffer makes a larger window.
FIRST_WINDOW_BYTES = 16 << 20  # For one rank, in a quick start. It is at least one buffer.
FIRST_WAIT_BYTES = 36 * 10**6  # If even one buffer is more, a quick start reads its first step alone.
STRIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Window:
    """Positions `start` up to `stop` of an epoch's list: steps that are read at once. The last has any short ones."""

    order: Order
    epoch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Share:
    """One rank's part of a window."""

    order: Order
    epoch: int
    positions: np.ndarray
    sizes: np.ndarray  # The rows of each batch. One of 0 has a position all the same, for its filler row.
    own_rows: np.ndarray | None = None  # For one worker's part: which of the batches' rows `positions` holds.


def short_steps(rows: int, step_rows: int) -> list[int]:
    """Of the steps that an epoch's last `rows` make: the rows of those at the end that are not whole.

    Under half a step would leave some batches of two rows empty, so it is evened out with the step before.

    >>> short_steps(24, 8), short_steps(28, 8), short_steps(25, 8)
    ([], [4], [5, 4])
    """
    odd_rows = rows % step_rows
    if rows > step_rows > 2 * odd_rows > 0:
        return [ceil_div(step_rows + odd_rows, 2), (step_rows + odd_rows) // 2]
    return [odd_rows] if odd_rows else []


def rows_in_steps(steps: int, rows: int, step_rows: int) -> int:
    """How many of an epoch's last `rows` the next `steps` steps take."""
    steps_after = ceil_div(rows, step_rows) - steps
    if steps_after == 1 and rows % step_rows:
        return rows - short_steps(rows, step_rows)[-1]
    return min(rows, steps * step_rows)


class Schedule:
    """Without `evens_out`, only the very last step is short, as single samples need: their consumer cuts batches."""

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
        workers: int = 0,
        evens_out: bool = True,
    ) -> None:
        self._evens_out = evens_out
        self.corpus, self.world_size, self.drop_last, self.workers = corpus, world_size, drop_last, workers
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
        self._shuffle, self._shuffle_buffer = bool(shuffle), shuffle_buffer
        self.first = State(
            order_version=ORDER_VERSION,
            data=corpus.fingerprint(self._shuffle),
            shuffle=self._shuffle,
            seed=whole_number("seed", seed, 0),
            epoch=0,
            rows=0,
            global_batch_size=self.step_rows,
            buffer_steps=1,
            phase=corpus.first_phase(self._shuffle),
        )
        self.first = self.start_of(0, self.first)
        self.steps = self.steps_left(self.first)
        if not self.steps:
            raise ValueError(
                f"an epoch of {corpus} has no steps: its {corpus.size:,} rows are fewer than the global batch of "
                f"{self.step_rows:,}, and drop_last is set. Unset it, or use a smaller batch."
            )

    def start_of(self, epoch: int, run: State) -> State:
        """The start of an epoch, for the run that has the state `run`. Before its data changed, it starts afresh."""
        if epoch < run.phase.first_epoch:
            run = replace(run, phase=self.first.phase, past=())
        run = replace(run, order_version=self.order_version_of(run), global_batch_size=self.step_rows)
        buffer_steps = self.corpus.buffer_steps(self.step_rows, self._shuffle_buffer, run.is_wide)
        return replace(run, epoch=epoch, rows=run.phase.start_in(epoch), buffer_steps=buffer_steps)

    def rewound(self, epoch: int, run: State) -> State:
        """The start of an epoch that the run may have begun. A change of the batch within it does not shorten it."""
        return self.start_of(epoch, without_batch_changes(run, epoch))

    def order_version_of(self, run: State) -> int:
        """A run keeps the order that it began with, for as long as it keeps its global batch."""
        return run.order_version if run.global_batch_size == self.step_rows else ORDER_VERSION

    def steps_left(self, state: State) -> int:
        rows = self.corpus.size - state.rows
        return rows // self.step_rows if self.drop_last else ceil_div(rows, self.step_rows)

    def advance(self, state: State, steps: int) -> State:
        """The state after `steps` more steps, which may run on into later epochs."""
        left = self.steps_left(state)
        if steps > left and state.epoch < state.phase.first_epoch:  # The next epoch may be short.
            return self.advance(self.start_of(state.epoch + 1, state), steps - left)
        if steps > left:
            epochs, before = divmod(steps - left - 1, self.steps)
            return self.advance(self.start_of(state.epoch + 1 + epochs, state), before + 1)
        if steps == left:
            return replace(state, rows=self.corpus.size)
        return replace(state, rows=state.rows + rows_in_steps(steps, self._rows_left(state), self.step_rows))

    def has_filler(self, state: State) -> bool:
        """Whether any rank has an empty batch in the rest of the epoch."""
        return any(rows < self.micro_batches * self.world_size for rows in self._short_steps(self._rows_left(state)))

    def _rows_left(self, state: State) -> int:
        return min(self.corpus.size - state.rows, self.steps_left(state) * self.step_rows)

    def windows(self, state: State, quick_start: bool = False) -> Iterator[Window]:
        """The rest of the epoch. With `quick_start` the first window is small, and each next one twice as large."""
        if not self.steps_left(state):
            return
        order = self.corpus.order(state)
        start, end = state.rows, state.rows + self._rows_left(state)
        buffer = state.buffer_steps * state.global_batch_size if state.shuffle else self.step_rows
        buffers = most_buffers = max(1, self._window_rows(state) // buffer)
        if quick_start:
            first_rows = FIRST_WINDOW_BYTES * self.world_size // self.corpus.row_bytes
            buffers = min(most_buffers, max(1, first_rows // buffer))
            if end - start >= 2 * self.step_rows and self._is_first_step_worth_a_window(buffer):
                yield Window(order, state.epoch, start, start + self.step_rows)
                start += self.step_rows
        while start < end:
            # Ending with a buffer keeps a lane's rows contiguous.
            buffers_end = start - (start - state.epoch_start) % buffer + buffers * buffer
            stop = start + ceil_div(buffers_end - start, self.step_rows) * self.step_rows
            if end - stop < self.step_rows:
                stop = end
            yield Window(order, state.epoch, start, stop)
            start, buffers = stop, min(most_buffers, 2 * buffers)

    def _is_first_step_worth_a_window(self, buffer: int) -> bool:
        """Each row of a step costs a whole block, which the rest of its buffer reads again."""
        block_bytes = max(BLOCK_BYTES, self.corpus.group * self.corpus.row_bytes)
        step_bytes = self.step_rows // self.world_size * block_bytes
        buffer_bytes = buffer // self.world_size * self.corpus.row_bytes + step_bytes
        return buffer_bytes > max(FIRST_WAIT_BYTES, 4 * step_bytes)

    def _window_rows(self, state: State) -> int:
        """Enough rows that reads are long, and that few of their blocks are shared with the next window."""
        row_bytes = max(self.corpus.row_bytes, MIN_ROW_BYTES)
        lane_bytes = (LANE_BYTES if self.corpus.is_local else REMOTE_LANE_BYTES) * self.corpus.tars_a_row
        lane_rows = max(lane_bytes // row_bytes, 8 * self.corpus.group)
        streams = max(self.corpus.lanes(self.step_rows, state.is_wide), self.world_size * max(1, self.workers))
        return min(lane_rows * streams, WINDOW_BYTES // row_bytes * self.world_size)

    def share(self, window: Window, rank: int) -> Share:
        short = self._short_steps(window.stop - window.start)
        start, width = window.stop - sum(short), self.step_rows // self.world_size
        step_starts = np.arange(window.start, start, self.step_rows)
        positions = [(step_starts[:, None] + rank * width + np.arange(width)).ravel()]
        sizes = [np.full(len(step_starts) * self.micro_batches, self.batch_size)]
        for rows in short:
            edges = start + self._short_step_edges(rows, rank)
            # An empty batch borrows the nearest row as filler.
            positions += [np.arange(min(first, stop - 1), stop) for first, stop in pairwise(edges)]
            sizes.append(np.diff(edges))
            start += rows
        return Share(window.order, window.epoch, np.concatenate(positions), np.concatenate(sizes))

    def short_batch_sizes(self, rank: int) -> list[int]:
        """The real rows in each of a rank's batches, in the short steps at the end of a whole epoch."""
        short = self._short_steps(self._rows_left(self.first))
        return [size for rows in short for size in np.diff(self._short_step_edges(rows, rank)).tolist()]

    def _short_steps(self, rows: int) -> list[int]:
        return short_steps(rows if self._evens_out else rows % self.step_rows, self.step_rows)

    def _short_step_edges(self, rows: int, rank: int) -> np.ndarray:
        """Where a rank's batches start and end among the `rows` of a step."""
        batches_before = rank * self.micro_batches + np.arange(self.micro_batches + 1)
        # Rounding up puts real rows first, so that rank 0's first batch always has one.
        return ceil_div(rows * batches_before, self.micro_batches * self.world_size)

    def worker_part(self, share: Share, worker: int) -> Share:
        """One worker's rows of a share: some of every batch where that keeps its reads long."""
        numbers, slots = np.arange(len(share.positions)), self.step_rows // self.world_size
        if self._shuffle and slots >= self.workers:  # Each worker takes the same neighbouring slots of every step.
            owners = numbers % slots * min(self.workers, self.batch_size) // self.batch_size
        else:  # Workers take stripes of stored rows in turn.
            owners = np.empty_like(numbers)
            stripe_rows = max(1, STRIPE_BYTES // self.corpus.row_bytes, self.corpus.group)
            owners[np.argsort(share.order.rows(share.positions), kind="stable")] = numbers // stripe_rows
        own = numbers[owners % self.workers == worker]
        return Share(share.order, share.epoch, share.positions[own], share.sizes, own)
