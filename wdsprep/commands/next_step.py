"""The rows that follow a saved state, without a Loader: the state has the weights, the seed and the batch size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.errors import DatasetError
from train_io.loading.corpus import lone_phase, member_names
from train_io.loading.schedule import rows_in_steps
from train_io.order.phases import epoch_order, unseen_rows
from train_io.order.state import UNKNOWN_PHASE, State, parse_state
from train_io.ragged import offsets_of
from wdsprep.commands.checkpoints import FoundState


class StepRow(NamedTuple):
    dataset: Dataset
    number: int  # In its split.
    epoch: int
    position: int  # In the epoch, over all ranks.


class Step(NamedTuple):
    rows: list[StepRow]
    # Where the step begins a shuffled epoch: the global batch of the epoch before, which is all that the state has.
    assumed_batch: int | None


def next_step(datasets: Sequence[Dataset], found: Sequence[FoundState], count: int | None) -> Step:
    """After the one state of `found` that was saved on `datasets`: a global step, or `count` rows, within one epoch."""
    by_name = dict(zip(member_names(datasets), datasets, strict=True))
    state, step_rows = _state_on(by_name, found)
    is_finished = state.rows == state.phase.epoch_rows
    if is_finished:
        state = replace(state, epoch=state.epoch + 1, rows=state.phase.start_in(state.epoch + 1))
    members = [by_name[member.name] for member in state.phase.members]
    shards = {member.name: by_name[member.name].shard_rows for member in state.phase.members}
    rows_left, steps = state.phase.epoch_rows - state.rows, ceil_div(step_rows or 1, state.global_batch_size)
    count = min(count, rows_left) if count else rows_in_steps(steps, rows_left, state.global_batch_size)
    positions = state.rows + np.arange(count)
    rows = epoch_order(state, shards, unseen_rows(state, shards)).rows(positions)
    first_rows = offsets_of([len(dataset) for dataset in members])
    owners = np.searchsorted(first_rows, rows, "right") - 1
    places = zip(owners.tolist(), (rows - first_rows[owners]).tolist(), positions.tolist(), strict=True)
    step = [StepRow(members[owner], number, state.epoch, position) for owner, number, position in places]
    return Step(step, state.global_batch_size if is_finished and state.shuffle else None)


def _state_on(datasets: dict[str, Dataset], found: Sequence[FoundState]) -> tuple[State, int | None]:
    """A checkpoint may also hold the state of a validation loader, or one state several times."""
    lone_phases = {dataset.fingerprint: lone_phase(dataset) for dataset in datasets.values() if len(dataset)}
    states = {parse_state(each.saved, lone_phases): each for each in found}
    matching = [state for state in states if state.phase.members and state.phase.names <= datasets.keys()]
    if len(matching) == 1:
        return matching[0], states[matching[0]].step_rows
    if matching:
        places = " and ".join(states[state].place for state in matching)
        raise DatasetError(f"{places} are different states of this data. Save the one that you mean in its own file.")
    state = max(states, key=lambda state: len(state.phase.names & datasets.keys()))
    given = " + ".join(f"{dataset.store} ({dataset.split})" for dataset in datasets.values())
    if state.phase is UNKNOWN_PHASE:
        raise DatasetError(
            f"{states[state].place} was saved on other data than {given}. Give its dataset and split. If an earlier "
            "release saved it on a Mix, load it into a Loader of that Mix, and save that loader's state_dict()."
        )
    missing = len(state.phase.names - datasets.keys())
    raise DatasetError(
        f"{states[state].place} was saved on other data than {given}: it lacks {missing} of the state's "
        f"{len(state.phase.members)} datasets. Give the URLs of all, in any order, and their split."
    )
