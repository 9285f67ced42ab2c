"""Whose turn it is among interleaved loaders. Saved states rely on it, so it can never change.

Step k of a loader with n steps is due at (k + u) / n of the epoch, where u is a seeded number from 0 up to 1. Steps
come in the order in which they are due. So each loader is spread evenly over the epoch, and the rest of an epoch
follows from the loaders' own states.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from train_io.loading.schedule import Schedule
from train_io.order.state import State


class States(NamedTuple):
    """One for each loader. All are in one epoch, and a loader that has finished it waits at its end."""

    each: tuple[State, ...]

    @property
    def epoch(self) -> int:
        return self.each[0].epoch

    @property
    def rows(self) -> int:
        return sum(state.rows for state in self.each)


class Turns:
    """The steps of several schedules as one."""

    def __init__(self, schedules: Sequence[Schedule], seed: int) -> None:
        self._schedules, self.seed = schedules, seed
        self.first = States(tuple(schedule.first for schedule in schedules))
        self.steps = sum(schedule.steps for schedule in schedules)
        self.micro_batches = schedules[0].micro_batches
        # The last answer of `advance`: from where, how many steps, and to where. The next is usually a step further.
        self._last_advance = self.first, 0, self.first

    def start_of(self, epoch: int, run: States) -> States:
        return States(tuple(schedule.start_of(epoch, state) for schedule, state in self._paired(run)))

    def rewound(self, epoch: int, run: States) -> States:
        return States(tuple(schedule.rewound(epoch, state) for schedule, state in self._paired(run)))

    def steps_left(self, state: States) -> int:
        return sum(schedule.steps_left(own) for schedule, own in self._paired(state))

    def advance(self, state: States, steps: int) -> States:
        """The state after `steps` more steps, which may run on into later epochs."""
        origin, done, reached = self._last_advance
        if origin != state or done > steps:
            done, reached = 0, state
        to_go = steps - done
        while to_go > (left := self.steps_left(reached)):
            reached, to_go = self.start_of(reached.epoch + 1, reached), to_go - left
        taken = [0] * len(self._schedules)
        for number in itertools.islice(self.of_epoch(reached), to_go):
            taken[number] += 1
        moves = zip(self._schedules, reached.each, taken, strict=True)
        reached = States(tuple(schedule.advance(own, count) if count else own for schedule, own, count in moves))
        self._last_advance = state, steps, reached
        return reached

    def of_epoch(self, state: States) -> Iterator[int]:
        """For each step of the rest of the epoch, the number of its loader."""
        due = [self._due(number, own) for number, own in enumerate(state.each)]
        return (number for _, number in heapq.merge(*due))

    def _due(self, number: int, state: State) -> Iterator[tuple[int, int]]:
        """When each of a loader's remaining steps is due, in whole numbers, which every machine compares alike."""
        steps = self._schedules[number].steps
        for step in range(steps - self._schedules[number].steps_left(state), steps):
            fraction = xxhash.xxh3_64_intdigest(f"{self.seed} {state.epoch} {number} {step}".encode())
            yield ((step << 64) + fraction) // steps, number

    def _paired(self, state: States) -> Iterator[tuple[Schedule, State]]:
        return zip(self._schedules, state.each, strict=True)
