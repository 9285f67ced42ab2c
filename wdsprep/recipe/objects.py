"""The Python objects that a recipe may hold: rows, a tokenizer and functions. Each says how it reaches a worker."""

import contextlib
import functools
import importlib.metadata
import io
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, Any

import cloudpickle
from pydantic import PlainSerializer, PlainValidator

from wdsprep.errors import first_line
from wdsprep.user_modules import user_module_names

_MOST_PATHS = 1000  # More are a list of data, and no settings.
_CACHED_FUNCTION: Any = type(functools.cache(id))


@dataclass(frozen=True, eq=False)
class DriverObject:
    """Only the driver uses its value, so a worker gets just the label."""

    label: str  # For messages and the manifest.
    value: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.label

    def __reduce__(self) -> tuple[Any, ...]:
        return DriverObject, (self.label,)


@dataclass(frozen=True, eq=False)
class PickledFunction:
    """A callable, with all that it refers to, as it was when the recipe was loaded."""

    name: str
    pickled: bytes = field(repr=False)  # The callable, and then the classes that it brings along.
    literals: frozenset[str] = field(repr=False)  # The strings that stand in its code.
    paths: tuple[str, ...] = field(repr=False)  # The files and folders that its code and its values name.

    def __str__(self) -> str:
        return self.name


class _NotingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.literals: set[str] = set()
        self.paths: set[str] = set()
        self.classes: dict[tuple[str, str], type] = {}  # By their modules and names.
        self._modules_by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def persistent_id(self, value: Any) -> None:
        """Only this hook sees strings. Code counts by its hash, and not by its file."""
        if isinstance(value, str | PurePath) and len(self.paths) < _MOST_PATHS:
            path = str(value)
            self.paths.update([path] if not path.endswith((".py", ".pyc")) and os.path.exists(path) else [])

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            self.literals.update(each for each in value.co_consts if isinstance(each, str))
        elif isinstance(value, type) and value.__module__ in self._modules_by_value:
            self.classes[value.__module__, value.__qualname__] = value
        elif isinstance(value, _CACHED_FUNCTION) and value.__module__ in self._modules_by_value:
            return _cached, (value.__wrapped__, value.cache_parameters())  # It would go by its name.
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _pickled(function: Callable[..., Any]) -> PickledFunction:
    try:
        with _user_modules_by_value():
            pickler = _NotingPickler(file := io.BytesIO())
            pickler.dump(function)
            pickler.dump(dict(pickler.classes))
    except Exception as error:
        raise ValueError(
            f"it cannot be sent to a worker ({first_line(error)}). Open locks, connections and the like inside the "
            'function; or save it in a file that opens them, and name it as "file.py:function"'
        ) from error
    return PickledFunction(_name_of(function), file.getvalue(), frozenset(pickler.literals), tuple(pickler.paths))


@contextlib.contextmanager
def _user_modules_by_value() -> Iterator[None]:
    """Imported by name, they would lack what the notebook has set in them. Installed packages still go by name."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name in user_module_names() - registered:
            module = sys.modules[name]
            if getattr(module, "__name__", "") == name and not _is_installed(name.partition(".")[0]):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@functools.cache
def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _function(value: Any) -> str | PickledFunction:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("it must be a function, or name one as in file.py:function")
    return value if isinstance(value, str) else _pickled(value)


def with_bound_args(section: Any) -> Any:
    """A callable takes its `args` along, so that they may be any objects too."""
    if isinstance(section, dict) and callable(section.get("fn")) and isinstance(section.get("args"), Mapping):
        return section | {"fn": functools.partial(section["fn"], **section["args"]), "args": {}}
    return section


def function_name(function: str | PickledFunction) -> str:
    """Without its file or module."""
    return str(function).rpartition(":")[2]


def _tokenizer(value: Any) -> str | DriverObject:
    if isinstance(value, dict | list | bool):
        raise ValueError("it must be a Hub name, a folder or a tokenizer")
    if isinstance(value, str | int | float):
        return str(value)
    origin = getattr(value, "name_or_path", "")
    origin = origin.rstrip("/").rpartition("/")[2] if isinstance(origin, str) else ""  # It may be a private folder.
    return DriverObject(type(value).__name__ + (f"({origin})" if origin else ""), value)


def _rows(value: Any) -> DriverObject:
    return DriverObject(type(value).__name__, value)


_AS_TEXT = PlainSerializer(str, return_type=str)
# "file.py:function", "package.module:function", or a callable.
Function = Annotated[str | PickledFunction, PlainValidator(_function), _AS_TEXT]
TokenizerName = Annotated[str | DriverObject, PlainValidator(_tokenizer), _AS_TEXT]
Rows = Annotated[DriverObject, PlainValidator(_rows), _AS_TEXT]
