"""Whether a saved state suits a loader, and where it puts that loader."""

import reprlib
from typing import Any

from msgspec.structs import replace

from train_io.errors import DatasetError
from train_io.loading.corpus import Corpus, lone_phase
from train_io.loading.schedule import Schedule
from train_io.order.phases import on_new_batch, on_new_data
from train_io.order.state import UNKNOWN_PHASE, Phase, State, parse_state


def resumed(saved: Any, schedule: Schedule, allow_new_data: bool) -> State:
    corpus, fresh = schedule.corpus, schedule.first
    state = parse_state(saved, _first_phases(corpus) | {fresh.data: fresh.phase})
    _require_same_shuffle(state, fresh)
    if state.data == corpus.fingerprint_before_v4 and corpus.is_held_out:  # It counts rows that came many times.
        return schedule.start_of(state.epoch, fresh)
    if state.data not in (fresh.data, corpus.fingerprint_before_v4):
        _require_allowed_change(state, schedule, allow_new_data)
        state = on_new_data(state, replace(fresh, order_version=schedule.order_version_of(state)), corpus.shards)
    elif _needs_new_layout(state, schedule.step_rows):
        state = on_new_batch(state, corpus.shards)
    # An epoch or a phase that has not begun takes this job's batch size and buffer.
    return schedule.start_of(state.epoch, state) if state.rows == state.epoch_start else state


def _first_phases(corpus: Corpus) -> dict[str, Phase]:
    phases = {dataset.fingerprint: lone_phase(dataset) for dataset in corpus.datasets}
    if corpus.fingerprint_before_v4 and not corpus.is_held_out:
        phases[corpus.fingerprint_before_v4] = corpus.phase_before_v4()
    return phases


def _needs_new_layout(state: State, step_rows: int) -> bool:
    """Less than a step is cheap to read as it lies. An earlier release may have stopped within a step of its order."""
    has_steps_on_both_sides = state.epoch_start < state.rows <= state.phase.epoch_rows - state.global_batch_size
    is_between_steps = (state.rows - state.epoch_start) % state.global_batch_size == 0
    return state.shuffle and step_rows != state.global_batch_size and has_steps_on_both_sides and is_between_steps


def _require_allowed_change(state: State, schedule: Schedule, allow_new_data: bool) -> None:
    if not allow_new_data:
        raise DatasetError(
            f"the state was saved on other data: its fingerprint is {state.data}, and that of {schedule.corpus} is "
            f"{schedule.first.data}. Give the same datasets and split (for a Mix, the same weights and epoch_size); "
            "or, if the change is meant, pass allow_new_data=True."
        )
    if state.phase is UNKNOWN_PHASE:
        raise DatasetError(
            f"the state does not list its datasets, and was not saved on any one of {schedule.corpus}, so it cannot "
            "tell which of their rows have come. Load it into a Loader of its own data, and pass that loader's "
            "state_dict(), which lists them."
        )


def _require_same_shuffle(state: State, fresh: State) -> None:
    for name in ("shuffle", "seed"):
        if (theirs := getattr(state, name)) != (ours := getattr(fresh, name)):
            raise DatasetError(
                f"the state was saved with {name}={reprlib.repr(theirs)}, and this loader has {name}={ours}, so rows "
                f"would be lost and repeated. Give the same {name}, or start without the state."
            )
