"""The base class of Loader and Interleaved: epochs, loops over them, and a position that follows the consumer."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from train_io.errors import whole_number
from train_io.loading.iterator import Batches, LoaderIterator
from train_io.loading.lightning_loops import calling_loop
from train_io.loading.progress import Cursor, Epochs, Progress
from train_io.loading.wrappers import refuse_harmful_wrappers


class Resumable(IterableDataset[Any], ABC):
    rank: int
    world_size: int
    micro_batches: int  # The batches of one step.
    attend_across: bool
    _schedule: Epochs
    _progress: Progress

    @property
    @abstractmethod
    def epoch_rows(self) -> int:
        """The rows of a whole epoch, over all ranks and without filler."""

    @property
    @abstractmethod
    def step_rows(self) -> int:
        """The rows of a step over all ranks, or their mean where steps differ."""

    @property
    @abstractmethod
    def data_changes(self) -> int:
        """How many times the run has gone on with other data, through `allow_new_data`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step received: small, JSON-safe and equal on all ranks."""

    def load_state_dict(self, state: Mapping[str, Any], *, allow_new_data: bool = False) -> None:
        """Go on from `state`, whatever ranks, workers and batch sizes saved it. Open iterators follow.

        With `allow_new_data`, the state may be from other weights or datasets. Each dataset then goes on with the rows
        that it has not yet delivered.
        """
        self._progress.jump(self._resumed(state, allow_new_data))

    def __len__(self) -> int:
        """The batches of a whole epoch, which are as many on every rank."""
        return self._schedule.steps * self.micro_batches

    @property
    def epoch(self) -> int:
        """The epoch under way or, once its last batch has been delivered, the next."""
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`; or stay, if a load, a skip or a DatasetError left the loader in that epoch."""
        refuse_harmful_wrappers(self)
        self._progress.set_epoch(whole_number("epoch", epoch, 0))

    def skip(self, steps: int) -> None:
        """Pass over the next `steps` steps without reading them. Call it on every rank. Open iterators follow."""
        self._progress.jump(self._schedule.advance(self._progress.state, whole_number("steps", steps, 0)))

    def __iter__(self) -> LoaderIterator:
        """The rest of the epoch, from the last whole step received. A held-out split begins its epoch again."""
        progress, lightning = self._progress, calling_loop()
        if lightning and lightning.repeats_its_batches:
            progress = Progress(self._schedule, restarts=True)
        elif lightning:
            lightning.restore(self)
            if lightning.is_limited:
                return self.forever()
        return self._new_iterator(progress, progress.start_epoch())

    def forever(self) -> LoaderIterator:
        """From the last batch received, epoch after epoch, with no pause between them."""
        return self._new_iterator(self._progress, self._progress.go_on())

    def _new_iterator(self, progress: Progress, cursor: Cursor) -> LoaderIterator:
        """Not called `_iterator`, which Lightning sets to None."""
        refuse_harmful_wrappers(self)
        self._require_same_rank()
        read = functools.partial(self._batches, forever=cursor.is_endless)
        return LoaderIterator(progress, cursor, read, self.micro_batches)

    @abstractmethod
    def _resumed(self, saved: Mapping[str, Any], allow_new_data: bool) -> Any:
        """The state at which a saved one puts it."""

    @abstractmethod
    def _require_same_rank(self) -> None: ...

    @abstractmethod
    def _batches(self, start: Any, forever: bool) -> Batches:
        """From a state on, to the end of its epoch or for ever. It moves no state."""
