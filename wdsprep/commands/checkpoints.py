"""Find loader states in the files that training jobs save. No code of a file's runs, and no tensor is read."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from train_io.errors import DatasetError
from train_io.order.state import TRAINER_KEY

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
