"""For `wdsprep show --state`: the loader states in the files that training jobs save, and the rows that follow one.

No code of a file's runs, and no tensor is read. No Loader is needed: a state has the weights, the seed and the batch.
"""

import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.errors import DatasetError
from train_io.loading.corpus import lone_phase, member_names
from train_io.loading.schedule import rows_in_steps
from train_io.order.phases import epoch_order, unseen_rows
from train_io.order.state import TRAINER_KEY, UNKNOWN_PHASE, State, parse_state
from train_io.ragged import offsets_of

_FOLDER_FILES = ("trainer_state.json", "custom_checkpoint_*.pkl")  # Trainer's, and Accelerate's.
_TELLING_KEYS = {"version", "data", "rows", "global_batch_size"}
_PICKLE_START = b"\x80"


class FoundState(NamedTuple):
    place: str  # The file, and the keys that lead to it.
    saved: Mapping[str, Any]
    step_rows: int | None  # Those of an optimizer step, which a Trainer's checkpoint has.


def find_states(checkpoint: str | os.PathLike[str] | Mapping[str, Any]) -> list[FoundState]:
    """Those at any depth of a dict, a JSON file, a file of torch.save or pickle, or a checkpoint's folder."""
    if isinstance(checkpoint, Mapping):
        name, found = "the dict", list(_states_in(checkpoint, "the dict"))
    else:
        name, path = os.fspath(checkpoint), Path(checkpoint)
        files = [file for pattern in _FOLDER_FILES for file in sorted(path.glob(pattern))] if path.is_dir() else [path]
        found = [state for file in files for state in _states_in(_content(file), str(file))]
    if not found:
        raise DatasetError(
            f"{name} holds no Loader's state. Give a file in which loader.state_dict() was saved, as JSON or by "
            "torch.save, or the folder of a checkpoint of Accelerate or of a Trainer with LoaderMixin."
        )
    return found


def _content(file: Path) -> Any:
    try:
        with open(file, "rb") as stream:
            start = stream.peek(2)[:2]
            if start == b"PK":  # torch.save makes a zip of one pickle, and a file for each tensor.
                with zipfile.ZipFile(stream) as archive:
                    [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                    return _InertUnpickler(archive.open(name)).load()
            return _InertUnpickler(stream).load() if start.startswith(_PICKLE_START) else json.load(stream)
    except OSError as error:
        raise DatasetError(f"cannot read {file}: {error.strerror}. Give a local file or folder.") from error
    except Exception as error:  # A damaged pickle can fail in many ways.
        raise DatasetError(f"{file} is damaged, or is neither JSON nor a file of torch.save: {error}.") from error


def _states_in(content: Any, file: str) -> Iterator[FoundState]:
    waiting: list[tuple[Any, str, Any]] = [(content, "", None)]  # Each value, its keys, and what holds it.
    visited = set()  # A pickle may hold itself.
    while waiting:
        value, keys, holder = waiting.pop()
        if not isinstance(value, Mapping | list | tuple) or id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, Mapping) and value.keys() >= _TELLING_KEYS:
            is_trainers = keys.endswith(f"[{TRAINER_KEY!r}]['loader']")
            yield FoundState(file + keys, value, holder.get("step_rows") if is_trainers else None)
        else:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            waiting += reversed([(each, f"{keys}[{key!r}]", value) for key, each in items])


class _Inert(dict[Any, Any]):
    """Stands in for every class and function that a pickle names. It keeps what it is given, to be searched."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.extend(arguments)

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {len(self): state})

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))


class _InertUnpickler(pickle.Unpickler):
    """torch.load's weights_only would refuse a checkpoint that also holds, say, its run's arguments."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, storage: Any) -> None:
        return None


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
