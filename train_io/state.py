"""A loader's place in its data, as saved in checkpoints. A released version of it must stay readable."""

import reprlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from train_io.arithmetic import ceil_div
from train_io.errors import DatasetError
from train_io.format.manifest import Checksum, Count, Positive
from train_io.order import MAX_LANES

STATE_VERSION = 2
MAX_GLOBAL_BATCH = 1 << 31


class State(Struct, frozen=True, kw_only=True):
    """It names no rank, worker, URL or option, so it is the same everywhere and holds no secret."""

    version: int  # It names the order, and holds for the whole run: only from 2 on can steps be wide.
    data: Checksum
    shuffle: bool
    seed: int
    epoch: Count
    rows: Count  # Of the epoch's list, in whole steps that the consumer has received. All of them: it is finished.
    # These two built the list, and hold until the epoch ends even if the job comes back with others.
    global_batch_size: Annotated[int, Meta(ge=1, le=MAX_GLOBAL_BATCH)]
    buffer_steps: Positive

    @property
    def is_wide(self) -> bool:
        """Whether its epoch has the order for large batches."""
        return self.version >= 2 and self.shuffle and self.global_batch_size > MAX_LANES


def parse_state(saved: Any, fresh: State, epoch_rows: int, place: str) -> State:
    """`saved`, if it belongs to the loader whose own state is `fresh`."""
    version = saved.get("version") if isinstance(saved, dict) else None
    advice = "Pass what state_dict() returned, unchanged."
    if type(version) is not int or version < 1:
        raise DatasetError(f"this is not a Loader's state, as it has no valid version: {reprlib.repr(saved)}. {advice}")
    if version > STATE_VERSION:
        raise DatasetError(
            f"the state has version {reprlib.repr(version)}, newer than the {STATE_VERSION} that this release reads. "
            "Upgrade wdsprep."
        )
    try:
        state = msgspec.convert(saved, State)
    except ValueError as error:
        raise DatasetError(f"the loader's state is damaged: {error}. {advice}") from error
    if state.data != fresh.data:
        raise DatasetError(
            f"the state was saved on other data: its fingerprint is {state.data}, and that of {place} is {fresh.data}. "
            "Give the same dataset and split (for a Mix, the same weights and epoch_size), or start without the state."
        )
    for name in ("shuffle", "seed"):
        if (theirs := getattr(state, name)) != (ours := getattr(fresh, name)):
            raise DatasetError(
                f"the state was saved with {name}={reprlib.repr(theirs)}, and this loader has {name}={ours}, so rows "
                f"would be lost and repeated. Give the same {name}, or start without the state."
            )
    if state.rows > epoch_rows or state.buffer_steps > ceil_div(epoch_rows, state.global_batch_size):
        raise DatasetError(f"the loader's state is damaged: it reaches past the epoch's {epoch_rows:,} rows. {advice}")
    return state
