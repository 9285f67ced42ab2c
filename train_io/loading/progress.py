"""Where a loader stands, and where its next iterator starts. It reads no data.

A loader has one position: after the last batch that any of its iterators gave. But the first batch of an `iter()` may
be only a *peek*, so it moves the position once the consumer asks for a second. With one batch a step:

| the consumer             | gets batch | `state` counts | a new loop starts at |
| `batches = iter(loader)` |            | 0 steps        | 0                    |
| `next(batches)`          | 0          | 1              | 0                    |
| drops `batches`          |            | 0              | 0                    |
| or `next(batches)` again | 1          | 2              | 2                    |
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

MOST_PEEKS = 100  # In a row. More are a loop that trains on `next(iter(loader))`.

State = Any  # A Loader's or an Interleaved's. Both have an `epoch` and a count of `rows`.


class Epochs(Protocol):
    """Arithmetic on states, as `Schedule` describes it."""

    first: State
    steps: int
    micro_batches: int

    def start_of(self, epoch: int, run: State) -> State: ...

    def rewound(self, epoch: int, run: State) -> State: ...

    def steps_left(self, state: State) -> int: ...

    def advance(self, state: State, steps: int) -> State: ...


@dataclass(eq=False, slots=True)
class Cursor:
    """One iterator's position: `batches` past `start`."""

    start: State
    batches: int = 0
    end: float = math.inf  # The batches from `start` to the end of its epoch; for `forever()`, no end.
    jumps: int = 0  # How many of the loader's jumps it has followed.
    is_open: bool = True
    has_delivered: bool = False

    @property
    def is_endless(self) -> bool:
        return self.end == math.inf


class Progress:
    """One for each loader. With `restarts`, as for a held-out split, each `iter()` begins its epoch again."""

    def __init__(self, schedule: Epochs, restarts: bool) -> None:
        self._schedule, self._restarts = schedule, restarts
        self.jumps, self._jump_target = 0, schedule.first
        self._peek: Cursor | None = None  # An iterator that has given only its first batch.
        self._move_to(schedule.first, is_held=False)

    @property
    def state(self) -> State:
        """It counts a first batch while its iterator is open, as a loop may save after its first step."""
        return self.state_at(self._peek if self._peek and self._peek.is_open else self._position)

    @property
    def epoch(self) -> int:
        return self._next_step(self.state).epoch

    def state_at(self, cursor: Cursor) -> State:
        """The state after the cursor's last whole step."""
        return self._schedule.advance(cursor.start, cursor.batches // self._schedule.micro_batches)

    def set_epoch(self, epoch: int) -> None:
        state = self.state_at(self._position)
        if self._is_held and state.epoch == epoch:
            self._stays_in_epoch = True
        else:
            self._move_to(self._schedule.rewound(epoch, state), is_held=False)

    def jump(self, state: State) -> None:
        """Go to `state`, and have open iterators follow."""
        self.jumps, self._jump_target = self.jumps + 1, state
        self._move_to(state, is_held=True)

    def start_epoch(self) -> Cursor:
        """The cursor of a new `iter()`."""
        if self._peek and self._peek.is_open and self._peek.batches == self._peek.end:
            self._settle(self._peek)  # A trainer that counts batches asks for none after the last.
        start = self.state_at(self._position)
        if not self._stays_in_epoch:
            start = self._next_step(start)
        if not self._restarts:
            self._require_progress(start)
        elif not self._is_held:
            start = self._schedule.rewound(start.epoch, start)
        return Cursor(start, end=self._batches_left(start), jumps=self.jumps)

    def go_on(self) -> Cursor:
        """The cursor of a new `forever()`."""
        batches_into_step = self._position.batches % self._schedule.micro_batches
        return Cursor(self._next_step(self.state_at(self._position)), batches_into_step, jumps=self.jumps)

    def follow_jump(self, cursor: Cursor) -> None:
        """A loop over an epoch ends at a jump past that epoch, so that the loop around it counts epochs right."""
        start = self._next_step(self._jump_target)
        if not cursor.is_endless:
            cursor.is_open = not (cursor.has_delivered and start.epoch > cursor.start.epoch)
            cursor.end = self._batches_left(start)
        cursor.start, cursor.batches, cursor.jumps = start, 0, self.jumps

    def delivered(self, cursor: Cursor) -> None:
        """Count a batch that the consumer receives."""
        cursor.batches += 1
        if cursor.has_delivered or cursor.is_endless:
            self._settle(cursor)
        else:
            self._peek = cursor
        cursor.has_delivered = True

    def exhausted(self, cursor: Cursor) -> None:
        """The consumer asked for a batch after the epoch's last, so it was not peeking."""
        if cursor is self._peek or not cursor.has_delivered:
            self._settle(cursor)

    def failed(self, cursor: Cursor) -> None:
        """A DatasetError came instead of the cursor's next batch."""
        self._move_to(self.state_at(cursor), is_held=True)

    def _settle(self, position: Cursor, is_held: bool = False) -> None:
        self._position, self._peek = position, None
        # A jump or an error put the loader here, so neither `set_epoch` of this epoch nor `restarts` takes it back.
        self._is_held = is_held
        self._stays_in_epoch = False  # Even if the position is at its end.

    def _move_to(self, state: State, is_held: bool) -> None:
        self._settle(Cursor(state), is_held)
        self._last_start, self._same_starts = state, 0

    def _require_progress(self, start: State) -> None:
        self._same_starts = self._same_starts + 1 if start == self._last_start else 1
        self._last_start = start
        if self._same_starts > MOST_PEEKS:
            raise RuntimeError(
                f"{MOST_PEEKS} iterators in a row have started at row {start.rows:,} of epoch {start.epoch}, and so "
                "gave the same rows: one batch is only a peek, and a step counts only when it is whole. Make one "
                "`batches = loader.forever()`, and call `next(batches)`."
            )

    def _next_step(self, state: State) -> State:
        """`state`; or, if its epoch is finished, the start of the next."""
        return state if self._schedule.steps_left(state) else self._schedule.start_of(state.epoch + 1, state)

    def _batches_left(self, state: State) -> int:
        return self._schedule.steps_left(state) * self._schedule.micro_batches
