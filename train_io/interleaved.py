"""Several loaders as one, where each step comes whole from one of them."""

import contextlib
import itertools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from train_io.errors import DatasetError, whole_number
from train_io.loader import Loader
from train_io.loading.iterator import Batches
from train_io.loading.progress import Progress
from train_io.loading.resumable import Resumable
from train_io.loading.turns import States, Turns
from train_io.order.state import saved_form

INTERLEAVED_VERSION = 1  # Of its state, which holds those of its loaders.


class Interleaved(Resumable):
    """An epoch has every step of each loader, in a seeded order that is the same on all ranks.

    It starts where the loaders stand, and keeps its own position from then on.

    >>> steps = Interleaved([Loader("out/square", 64), Loader("out/wide", 48)], seed=0)
    """

    _schedule: Turns

    def __init__(self, loaders: Iterable[Loader], seed: int = 0) -> None:
        self.loaders = [] if isinstance(loaders, Resumable) else list(loaders)
        _require_alike(self.loaders)
        first = self.loaders[0]
        self.rank, self.world_size, self.micro_batches = first.rank, first.world_size, first.micro_batches
        self.attend_across = all(loader.attend_across for loader in self.loaders)
        self._schedule = Turns([loader._schedule for loader in self.loaders], whole_number("seed", seed, 0))
        self._progress = Progress(self._schedule, restarts=first._schedule.corpus.is_held_out)
        start = States(tuple(loader._progress.state for loader in self.loaders))
        if len(epochs := {state.epoch for state in start.each}) > 1:
            raise ValueError(f"the loaders are in the epochs {sorted(epochs)}. Give new ones, and load a state here.")
        if start != self._schedule.first:
            self._progress.jump(start)

    @property
    def epoch_rows(self) -> int:
        return sum(loader.epoch_rows for loader in self.loaders)

    @property
    def step_rows(self) -> int:
        return sum(loader.step_rows * len(loader) for loader in self.loaders) // len(self)

    @property
    def data_changes(self) -> int:
        return max(state.phase.data_changes for state in self._progress.state.each)

    def state_dict(self) -> dict[str, Any]:
        state = self._progress.state
        return {
            "interleaved": INTERLEAVED_VERSION,
            "seed": self._schedule.seed,
            "epoch": state.epoch,
            "rows": state.rows,
            "loaders": list(map(saved_form, state.each)),
        }

    def _resumed(self, saved: Mapping[str, Any], allow_new_data: bool) -> States:
        version = saved.get("interleaved") if isinstance(saved, Mapping) else None
        if type(version) is int and version > INTERLEAVED_VERSION:
            raise DatasetError(
                f"the state has version {version}, newer than the {INTERLEAVED_VERSION} that this release reads. "
                "Upgrade wdsprep."
            )
        if version != INTERLEAVED_VERSION or not isinstance(saved.get("loaders"), list):
            raise DatasetError(f"this is not an Interleaved's state: {reprlib.repr(saved)}. Pass its state_dict().")
        if (saved.get("seed"), len(saved["loaders"])) != (self._schedule.seed, len(self.loaders)):
            raise DatasetError(
                f"the state was saved with {len(saved['loaders'])} loaders and seed={saved.get('seed')}, and this "
                f"Interleaved has {len(self.loaders)} and seed={self._schedule.seed}. Give the same, in the same order."
            )
        pairs = zip(self.loaders, saved["loaders"], strict=True)
        state = States(tuple(loader._resumed(own, allow_new_data) for loader, own in pairs))
        if any(own.epoch != state.epoch for own in state.each):
            raise DatasetError("the state is damaged: its loaders are in different epochs. Pass it unchanged.")
        return state

    def _require_same_rank(self) -> None:
        for loader in self.loaders:
            loader._require_same_rank()

    def _batches(self, start: States, forever: bool) -> Batches:
        with contextlib.ExitStack() as stack:
            pairs = zip(self.loaders, start.each, strict=True)
            streams = [stack.enter_context(contextlib.closing(loader._batches(own, forever))) for loader, own in pairs]
            later = (self._schedule.start_of(epoch, start) for epoch in itertools.count(start.epoch + 1))
            for state in itertools.chain([start], later if forever else ()):
                for number in self._schedule.of_epoch(state):
                    yield from itertools.islice(streams[number], self.micro_batches)
            for stream in streams:
                next(stream, None)  # Only stages that have ended keep their workers.


def _require_alike(loaders: list[Loader]) -> None:
    if not loaders or not all(isinstance(loader, Loader) for loader in loaders):
        raise ValueError("Interleaved needs a list of at least one Loader.")
    traits: dict[str, set[Any]] = {
        "rank and world_size": {(loader.rank, loader.world_size) for loader in loaders},
        "global_batch_size / (batch_size x world_size)": {loader.micro_batches for loader in loaders},
        "whether the split is held out": {loader._schedule.corpus.is_held_out for loader in loaders},
    }
    for name, values in traits.items():
        if len(values) > 1:
            raise ValueError(f"the loaders differ in {name}: {' and '.join(map(str, values))}. Give all the same.")
