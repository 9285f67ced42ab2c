"""A loader's position in its data, as saved in checkpoints. A released version of it must stay readable.

| version | `data` holds |
| 1, 2 | the data's fingerprint. The version is also that of the order |
| 3 | that, the order's version, and the phases of phases.py |
| 4 | the same, with more fields. It is the one that is saved |

All versions have the same keys, and no dict within, since torch.distributed.checkpoint loads only the keys that a new
loader's state has.
"""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from train_io.arithmetic import ceil_div
from train_io.errors import DatasetError
from train_io.format.checksums import json_checksum
from train_io.format.manifest import Checksum, Count, Positive
from train_io.order.shuffle import MAX_LANES

STATE_VERSION = 4
ORDER_VERSION = 2  # Version 1 has no order for large batches.
MAX_GLOBAL_BATCH = 1 << 31
SHORT_HASH = 12  # Hex digits. They tell apart the few datasets of one run, and keep its state small.
TRAINER_KEY = "LoaderState"  # A state's name among the `stateful_callbacks` of a Trainer's trainer_state.json.
_ADVICE = "Pass what state_dict() returned, unchanged."

PhaseKind = Literal["dataset", "list", "mix"]


class Member(Struct, frozen=True, array_like=True):
    """One dataset in a phase."""

    name: str  # A short hash of its content.
    quota: Positive  # Its rows in the phase's `period` of whole epochs.
    first_turn: Count = 0  # How many rows of its pass under way had come before the phase.


class Phase(Struct, frozen=True, array_like=True):
    """A part of a run with the same data and global batch. It begins at position `first_row` of `first_epoch`."""

    kind: PhaseKind
    members: tuple[Member, ...]
    row_bytes: Count
    number: Count = 0  # Of the changes before it.
    first_epoch: Count = 0
    first_row: Count = 0
    period: Positive = 1  # In epochs. It is longer for a Mix whose weights are no whole rows of one epoch.
    batch_changes: Count = 0  # Of the changes before it, those of the global batch alone.
    first_quotas: tuple[Count, ...] = ()  # If it began with such a change: the rows that its first epoch still owed.

    @property
    def epoch_rows(self) -> int:
        return sum(member.quota for member in self.members) // self.period

    @property
    def began_with_new_batch(self) -> bool:
        return bool(self.first_quotas)

    @property
    def data_changes(self) -> int:
        return self.number - self.batch_changes

    @property
    def names(self) -> set[str]:
        return {member.name for member in self.members}

    def start_in(self, epoch: int) -> int:
        return self.first_row if epoch == self.first_epoch else 0


UNKNOWN_PHASE = Phase("dataset", (), 0)


class Stop(Struct, frozen=True, array_like=True):
    """A phase, and a position in it. The other fields are those of State."""

    phase: Phase
    epoch: Count
    rows: Count
    global_batch_size: Positive
    buffer_steps: Positive
    order_version: int | None = None  # In version 3, it is the state's.


class State(Struct, frozen=True, kw_only=True):
    """It names no rank, worker, URL or option, so it is the same everywhere and holds no secret."""

    order_version: int  # It rises only with a change of the global batch.
    data: str  # The fingerprint.
    shuffle: bool
    seed: int
    epoch: int
    rows: int  # Of the epoch's list, in whole steps that the consumer has received. All of them: it is finished.
    # These two built the list from `epoch_start` on. The job may have come back with others.
    global_batch_size: int
    buffer_steps: int
    phase: Phase
    past: tuple[Stop, ...] = ()  # Where earlier phases ended, as far as that still decides which rows are to come.

    @property
    def is_wide(self) -> bool:
        """Whether its epoch has the order for large batches."""
        return self.order_version >= ORDER_VERSION and self.shuffle and self.global_batch_size > MAX_LANES

    @property
    def epoch_start(self) -> int:
        """The position at which its epoch begins: 0, or where the data or the global batch changed."""
        return self.phase.start_in(self.epoch)


class _Saved(Struct, kw_only=True):
    version: int
    data: Any
    shuffle: bool
    seed: int
    epoch: Count
    rows: Count
    global_batch_size: Annotated[int, Meta(ge=1, le=MAX_GLOBAL_BATCH)]
    buffer_steps: Positive


_PLAIN_KEYS = _Saved.__struct_fields__[2:]
# From version 3 on: `data`, after its own short hash.
_Phases = tuple[Checksum, Literal[1, 2], Phase, tuple[Stop, ...]]


def saved_form(state: State) -> dict[str, Any]:
    """In the types that JSON gives back."""
    plain = {key: getattr(state, key) for key in _PLAIN_KEYS}
    phases = msgspec.json.decode(msgspec.json.encode([state.data, state.order_version, state.phase, state.past]))
    return {"version": STATE_VERSION, "data": [json_checksum(phases)[:SHORT_HASH], *phases], **plain}


def parse_state(saved: Any, first_phases: Mapping[str, Phase]) -> State:
    """Before version 3, a state's phase is the one of `first_phases` under its fingerprint, or else UNKNOWN_PHASE."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if type(version) is not int or version < 1:
        raise DatasetError(
            f"this is not a Loader's state, as it has no valid version: {reprlib.repr(saved)}. {_ADVICE}"
        )
    if version > STATE_VERSION:
        raise DatasetError(
            f"the state has version {reprlib.repr(version)}, newer than the {STATE_VERSION} that this release reads. "
            "Upgrade wdsprep."
        )
    try:
        checked = msgspec.convert(dict(saved), _Saved)
        data, order_version, phase, past = _parse_data(checked, first_phases)
    except ValueError as error:
        raise DatasetError(f"the loader's state is damaged: {error}. {_ADVICE}") from error
    plain = {key: getattr(checked, key) for key in _PLAIN_KEYS}
    state = State(order_version=order_version, data=data, phase=phase, past=past, **plain)
    if phase is not UNKNOWN_PHASE and (fault := _fault_in_position(state)):
        raise DatasetError(f"the loader's state is damaged: {fault}. {_ADVICE}")
    return state


def _parse_data(saved: _Saved, first_phases: Mapping[str, Phase]) -> tuple[str, int, Phase, tuple[Stop, ...]]:
    try:
        if saved.version < 3:
            fingerprint = msgspec.convert(saved.data, Checksum)
            return fingerprint, saved.version, first_phases.get(fingerprint, UNKNOWN_PHASE), ()
        short_hash, *rest = msgspec.convert(saved.data, list)
        fingerprint, order_version, phase, past = msgspec.convert(rest, _Phases)
    except ValueError as error:
        raise ValueError(f"its data is {reprlib.repr(saved.data)} ({error})") from error
    if short_hash != json_checksum(rest)[:SHORT_HASH]:
        raise ValueError("its data does not match its checksum")
    stops = tuple(replace(stop, order_version=stop.order_version or order_version) for stop in past)
    return fingerprint, order_version, phase, stops


def _fault_in_position(state: State) -> str | None:
    phase, epoch_rows = state.phase, state.phase.epoch_rows
    if state.rows > epoch_rows or state.buffer_steps > ceil_div(epoch_rows, state.global_batch_size):
        return f"it reaches past the epoch's {epoch_rows:,} rows"
    is_just_before = (state.epoch + 1, state.rows) == (phase.first_epoch, epoch_rows)
    if (state.epoch, state.rows) < (phase.first_epoch, phase.first_row) and not is_just_before:
        return f"it lies before its data began, at row {phase.first_row:,} of epoch {phase.first_epoch}"
    return None
