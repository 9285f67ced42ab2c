"""The order of a run whose data or batch size changes. Like shuffle.py it is pure arithmetic, and can never change.

A *phase* is a part of a run with the same datasets, weights and global batch. Every dataset comes in *passes* over all
its rows, and a change does not end one: the next phase that has the dataset begins with the rest of that pass.

- A Mix keeps the position in the epoch, and fills the rest of the epoch by its new weights.
- A list, or a single dataset, fills the rest of the epoch with the rest of each pass. Its position is the count of the
  rows that those passes have had. So each later epoch is one whole pass of every dataset.
- Another global batch begins a phase too, since a rank's slots would no longer be whole lanes. The epoch keeps the rows
  that it owes, and they are laid out for the new size.

A state holds no rows, only where each phase stopped. The rest of a pass follows from that in about the time that one
shuffle buffer takes, however large the dataset is.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from train_io.order.mix_order import MixOrder, Streams, apportion, interleave
from train_io.order.ranges import Ranges
from train_io.order.shuffle import Order, ResumableOrder, ShuffledOrder, StoredOrder, wide_lane_width
from train_io.order.state import Phase, State, Stop
from train_io.order.wide_mix_order import WideMixOrder
from train_io.ragged import offsets_of

Shards = Mapping[str, np.ndarray]  # The rows of each shard, by the dataset's name. Rows are numbered through them.
_NOT_OPENED = np.zeros(0, np.int64)


def lane_width(phase: Phase, global_batch: int) -> int:
    return wide_lane_width(global_batch, phase.epoch_rows // global_batch, phase.row_bytes)


def epoch_order(state: State, shards: Shards, unseen: Mapping[str, Ranges]) -> Order:
    """The order of the state's epoch, from `epoch_start` on. `unseen` is from `unseen_rows`."""
    order = _order(state, shards, unseen)
    return _Shifted(order, state.epoch_start) if state.epoch_start else order


def unseen_rows(state: State, shards: Shards) -> dict[str, Ranges]:
    """For each dataset that began the state's phase within a pass: the rest of that pass."""
    names = [member.name for member in state.phase.members if member.first_turn]
    return {name: trace.rows() for name, trace in _traces(state, shards, names).items()}


def on_new_data(state: State, fresh: State, shards: Shards) -> State:
    """`state`, going on in a new phase with the datasets of `fresh`, which are those of `shards`."""
    is_mix, epoch_rows = fresh.phase.kind == "mix", fresh.phase.epoch_rows
    is_finished = state.rows == state.phase.epoch_rows or (is_mix and state.rows >= epoch_rows)
    first_epoch = state.epoch + 1 if is_finished else state.epoch
    state = replace(state, past=(*state.past, _stop_at(state)))
    traces = _traces(state, shards, shards.keys())

    members = []
    for member in fresh.phase.members:
        size, trace = int(shards[member.name].sum()), traces.get(member.name)
        left = size if trace is None else len(trace.indices[0])
        if left == 0 and (is_mix or trace is None or trace.ended_epoch != first_epoch):
            left = size  # Its next pass.
        members.append(replace(member, first_turn=size - left))
    mix_row = 0 if is_finished else state.rows
    first_row = mix_row if is_mix else sum(member.first_turn for member in members)
    phase = replace(
        fresh.phase,
        members=tuple(members),
        number=state.phase.number + 1,
        first_epoch=first_epoch,
        first_row=first_row,
        batch_changes=state.phase.batch_changes,
    )

    needed = {number for member in members if member.first_turn for number in traces[member.name].phase_numbers}
    # A dataset that has left may come back.
    past = [stop for stop in state.past if stop.phase.number in needed or stop.phase.names - shards.keys()]
    rows = epoch_rows if is_finished else first_row
    return replace(fresh, epoch=state.epoch, rows=rows, phase=phase, past=tuple(past))


def on_new_batch(state: State, shards: Shards) -> State:
    """`state`, which is shuffled and within its epoch, at the start of a new phase on the same data."""
    order = _order(state, shards, {})
    if isinstance(order, MixOrder):
        quotas = order.quotas_left(state.rows - state.epoch_start)
    else:
        quotas = [state.phase.epoch_rows - state.rows]
    changed = on_new_data(state, state, shards)  # Each pass goes on as it would under new weights.
    phase = replace(changed.phase, batch_changes=state.phase.batch_changes + 1, first_quotas=tuple(quotas))
    return replace(changed, phase=phase, past=(*state.past, _stop_at(state)))  # All, for `without_batch_changes`.


def without_batch_changes(run: State, epoch: int) -> State:
    """`run` in the phase that it had before any changes of the batch within `epoch` or later."""
    while run.phase.began_with_new_batch and run.phase.first_epoch >= epoch:
        run = replace(run, phase=run.past[-1].phase, past=run.past[:-1])
    return run


@dataclass(frozen=True)
class _Shifted:
    order: Order
    first_position: int

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return self.order.rows(positions - self.first_position)


def _order(state: State, shards: Shards, unseen: Mapping[str, Ranges]) -> ResumableOrder:
    """Its positions count from `epoch_start`, and its datasets are the phase's members."""
    phase = state.phase
    quotas = _quotas(phase, state.epoch)
    if phase.kind != "mix" and not state.shuffle:
        first_rows = dict(zip(shards, offsets_of([each.sum() for each in shards.values()]).tolist(), strict=False))
        sizes = np.array([member.quota for member in phase.members])
        return StoredOrder(
            np.array([first_rows.get(member.name, 0) for member in phase.members]), sizes - quotas, sizes
        )
    shard_rows = [shards.get(member.name, _NOT_OPENED) for member in phase.members]
    settings = state.seed, state.epoch, state.global_batch_size, state.buffer_steps
    width = lane_width(phase, state.global_batch_size) if state.is_wide else None
    if phase.kind != "mix" and len(quotas) == 1:
        if not state.epoch_start:
            return ShuffledOrder(shard_rows[0], *settings, width)
        if phase.began_with_new_batch:
            rest = unseen.get(phase.members[0].name)
            return ShuffledOrder(shard_rows[0], *settings, width, first_turn=state.epoch_start, unseen=rest)
    streams = Streams(
        turns_before=_turns_before(phase, state.epoch),
        weights=[member.quota for member in phase.members],
        phase_number=phase.number,
        first_turns=[member.first_turn for member in phase.members],
        unseen=[unseen.get(member.name) for member in phase.members],
    )
    if width:
        return WideMixOrder(shard_rows, quotas, True, *settings, width, streams=streams)
    return MixOrder(shard_rows, quotas, state.shuffle, *settings, streams=streams)


def _quotas(phase: Phase, epoch: int) -> list[int]:
    """Each member's rows in the phase's part of an epoch."""
    if not phase.start_in(epoch):
        return _rows_in_epochs(phase, epoch, epoch + 1)
    if phase.began_with_new_batch:
        return list(phase.first_quotas)
    if phase.kind == "mix":
        return apportion([member.quota for member in phase.members], phase.epoch_rows - phase.first_row)
    return [member.quota - member.first_turn for member in phase.members]


def _turns_before(phase: Phase, epoch: int) -> list[int]:
    """Each member's rows before an epoch, counted from the start of the pass in which it began the phase."""
    if epoch == phase.first_epoch:
        return [member.first_turn for member in phase.members]
    in_first, in_later = _quotas(phase, phase.first_epoch), _rows_in_epochs(phase, phase.first_epoch + 1, epoch)
    counts = zip(phase.members, in_first, in_later, strict=True)
    return [member.first_turn + first + later for member, first, later in counts]


def _rows_in_epochs(phase: Phase, first: int, stop: int) -> list[int]:
    """Each member's rows in some whole epochs. What one epoch rounds away, the next ones make up for."""
    quotas = [member.quota for member in phase.members]
    before, after = (interleave(quotas, epoch * phase.epoch_rows, 0)[1] for epoch in (first, stop))
    return [end - start for start, end in zip(before, after, strict=True)]


def _stop_at(state: State) -> Stop:
    """A state may lie at the end of the epoch before its phase's first."""
    epoch, rows = max((state.epoch, state.rows), (state.phase.first_epoch, state.phase.first_row))
    return Stop(state.phase, epoch, rows, state.global_batch_size, state.buffer_steps, state.order_version)


@dataclass
class _Trace:
    """A dataset's pass under way, followed back through the phases to the one in which it began.

    Say that the pass has the rows 10 to 17, and its first phase left those at the indices 2, 3, 6 and 7. The second
    phase began with those four, and left the last three of them:

    >>> _Trace(None, [Ranges([1], [4]), Ranges([2, 6], [4, 8])], Ranges([10], [18])).rows().at(np.arange(3))
    array([13, 16, 17])
    """

    # Where it last was no part of a Mix: in this epoch it has had its one pass, if none is left.
    ended_epoch: int | None
    indices: list[Ranges] = field(default_factory=list)  # What each phase left of what it got, latest first.
    sequence: Ranges | None = None  # The whole pass.
    phase_numbers: list[int] = field(default_factory=list)  # Of the phases that the rest of the pass depends on.

    def rows(self) -> Ranges:
        assert self.sequence is not None
        rows = self.sequence
        for indices in reversed(self.indices):
            rows = rows.select(indices)
        return rows


def _traces(state: State, shards: Shards, names: Collection[str]) -> dict[str, _Trace]:
    """For those of `names` that a past phase has had.

    It walks back from the latest phase, and notes what each one left of a dataset's pass. A dataset is followed no
    further once a phase knows the pass's whole sequence, which is the phase in which that pass began.
    """
    traces: dict[str, _Trace] = {}
    following = set(names)
    for stop in reversed(state.past):
        members = {index: member for index, member in enumerate(stop.phase.members) if member.name in following}
        if not members:
            continue
        stopped = replace(state, **{name: getattr(stop, name) for name in Stop.__struct_fields__})
        rests = _order(stopped, shards, {}).rests(stop.rows - stopped.epoch_start, list(members))
        for member, (sequence, indices) in zip(members.values(), rests, strict=True):
            trace = traces.setdefault(member.name, _Trace(None if stop.phase.kind == "mix" else stop.epoch))
            trace.indices.append(indices)
            has_taken_rows = len(indices) < shards[member.name].sum() - member.first_turn
            if sequence is not None or has_taken_rows:
                trace.phase_numbers.append(stop.phase.number)
            if sequence is not None:
                trace.sequence = sequence
                following.remove(member.name)
    return traces
