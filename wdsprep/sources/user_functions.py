"""Loading a function that a recipe names or holds, and saying where in the user's code an error arose."""

import functools
import importlib
import inspect
import io
import os
import pickle
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from wdsprep.errors import RecipeError, closest
from wdsprep.processes import ProcessEndedError, run_apart
from wdsprep.recipe.objects import PickledFunction, function_name
from wdsprep.sources import side_files
from wdsprep.user_modules import is_in_a_library

MODULE_PREFIX = "wdsprep_user_"
_NAME_A_FILE = 'Save it in a file that makes what it needs, and name it as "file.py:function".'


def load_function(
    spec: str | PickledFunction, setting: str, parameter: str, args: Mapping[str, Any]
) -> tuple[Callable[..., Any], str | None]:
    """The function, and the file that it was loaded from. It must take one `parameter`, and `args`.

    `setting` is for messages.
    """
    function, path = _named(spec, setting) if isinstance(spec, str) else (_unpickled(spec, setting).function, None)
    try:
        inspect.signature(function).bind(None, **args)
    except TypeError as error:
        problem = f"{function_name(spec)}({parameter}, **args) does not fit the args {list(args)}: {error}"
        raise RecipeError(f"{setting}: {problem}") from None
    except ValueError:  # Some built-in functions have no signature.
        pass
    side_files.note_named([*args.values(), *(() if isinstance(spec, str) else spec.paths)])
    return function, path


def function_identity(spec: str | PickledFunction, setting: str) -> str:
    """For the driver: a callable's hash, or the name of a function that side files stand for."""
    if isinstance(spec, str):
        return function_name(spec)
    try:
        return run_apart(functools.partial(_hash_of, spec, setting))
    except ProcessEndedError as error:
        raise RecipeError(f"{setting}: the process that loaded {spec} {error}. {_NAME_A_FILE}") from None


def _hash_of(spec: PickledFunction, setting: str) -> str:
    """Of a worker's copy, in which the user's modules count by their content, and not by their names.

    Unlike the pickle, the hash is the same in another process, cell or line.
    """
    from datasets.fingerprint import Hasher

    function = _unpickled(spec, setting).function
    try:
        with warnings.catch_warnings(action="ignore"):  # dill warns of what it could not load again.
            return Hasher.hash(function)
    except Exception:  # Then a rerun in another process takes it for another function.
        return Hasher.hash_bytes(spec.pickled)


def classes_of(spec: str | PickledFunction, setting: str) -> Mapping[tuple[str, str], type]:
    """A callable's own copies of the user's classes, by their modules and names."""
    return {} if isinstance(spec, str) else _unpickled(spec, setting).classes


class _Unpickled(NamedTuple):
    function: Callable[..., Any]
    classes: Mapping[tuple[str, str], type]


@functools.lru_cache(maxsize=16)
def _unpickled(spec: PickledFunction, setting: str) -> _Unpickled:
    unpickler = pickle.Unpickler(io.BytesIO(spec.pickled))
    try:
        return _Unpickled(unpickler.load(), unpickler.load())
    except Exception as error:
        raise RecipeError(f"{setting}: a worker cannot load {spec}: {describe_error(error)}. {_NAME_A_FILE}") from error


def _named(spec: str, setting: str) -> tuple[Callable[..., Any], str | None]:
    place, _, name = spec.rpartition(":")
    if not place or not name.isidentifier():
        raise RecipeError(f"{setting} is {spec!r}. Write it as file.py:function or package.module:function")
    try:
        module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise RecipeError(f"{setting}: cannot load {place}: {describe_error(error, place)}") from error
    if not callable(function := getattr(module, name, None)):
        guess = closest(name, [key for key, value in vars(module).items() if inspect.isfunction(value)])
        raise RecipeError(f"{setting}: {place} has no function {name}." + (f" Did you mean {guess}?" if guess else ""))
    return function, getattr(module, "__file__", None)


def _import_file(path: str) -> types.ModuleType:
    name = MODULE_PREFIX + xxhash.xxh3_64_hexdigest(os.fsencode(path))
    if name in sys.modules:
        return sys.modules[name]
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)  # So that it can import its neighbours.
    module = sys.modules[name] = types.ModuleType(name)  # Dataclasses look for it there.
    module.__file__ = path
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def describe_error(error: BaseException, path: str | None = None) -> str:
    """The error, and its line in the file `path`: by default, the first of the user's that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    path = path or next((frame.filename for frame in frames if not is_in_a_library(frame.filename)), None)
    own = [frame for frame in frames if frame.filename == path]
    place = ""
    if own:  # A callable's copy has lost the name of its file or cell.
        where = (
            f"{own[-1].name}, line " if own[-1].filename.startswith("<") else f"{os.path.basename(own[-1].filename)}:"
        )
        place = f" ({where}{own[-1].lineno})"
    return f"{type(error).__name__}: {str(error)[:300]}{place}"
