"""A source's `map` function: loading it, and applying it to rows."""

import functools
import importlib
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from wdsprep.blobs.column import BYTES_AT_ONCE
from wdsprep.errors import RecipeError, WdsprepError, closest
from wdsprep.processes import ProcessEndedError, run_apart
from wdsprep.recipe.source import Map, Source
from wdsprep.sources import side_files
from wdsprep.sources.column_paths import row_dicts
from wdsprep.sources.render.values import is_no_value
from wdsprep.sources.rows import Row, RowBatch, excerpt

T = TypeVar("T")
_MAX_REASON_CHARS = 100
_LONGEST_CODE = 3  # So short a value, such as a language's, may be part of a reason.
_BYTES_A_NUMBER = 32  # In a list.
_ONE_WORD = re.compile(r"[\w-]{1,40}", re.ASCII)


@dataclass(frozen=True)
class MapFunction:
    call: Callable[[Row], Any]
    name: str
    code: str  # Of its whole file.

    def public_reason(self, returned: str | None, row: Row) -> str:
        """Reasons are published, so one that does not stand in the code must be one word, and not be from the row."""
        if not returned:
            return "map"
        if returned in self.code:
            return returned[:_MAX_REASON_CHARS]
        texts = [value for value in row.values() if isinstance(value, str) and len(value) > _LONGEST_CODE]
        is_from_row = any(text in returned or returned in text for text in texts)
        return returned if _ONE_WORD.fullmatch(returned) and not is_from_row else "map"


def apart_if_mapped(source: Source, function: Callable[..., T], *arguments: Any) -> T:
    """For the driver, to call what may run the source's map function. processes.py says why."""
    if not source.map:
        return function(*arguments)
    try:
        return run_apart(functools.partial(function, *arguments))
    except ProcessEndedError as error:
        raise WdsprepError(
            f"the process that ran the map function {source.map.fn} on its first rows {error}, so nothing was "
            "written. Look at that function, and at what it calls."
        ) from None


def load_map(spec: Map, source_name: str) -> MapFunction:
    setting = f"sources.{source_name}.map"
    place, _, name = spec.fn.rpartition(":")
    if not place or not name.isidentifier():
        raise RecipeError(f"{setting} is {spec.fn!r}. Write it as file.py:function or package.module:function")
    try:
        with side_files.watching():
            module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise RecipeError(f"{setting}: cannot load {place}: {_describe(error, place)}") from error
    if not callable(function := getattr(module, name, None)):
        guess = closest(name, [key for key, value in vars(module).items() if inspect.isfunction(value)])
        raise RecipeError(f"{setting}: {place} has no function {name}." + (f" Did you mean {guess}?" if guess else ""))
    try:
        inspect.signature(function).bind({}, **spec.args)
    except TypeError as error:
        raise RecipeError(f"{setting}: {name}(row, **args) does not fit the args {list(spec.args)}: {error}") from None
    except ValueError:  # Some built-in functions have no signature.
        pass
    side_files.note_named(spec.args.values())
    path = getattr(module, "__file__", None)
    code = Path(path).read_text(errors="replace") if path and os.path.isfile(path) else ""
    return MapFunction(functools.partial(function, **spec.args), name, code)


def _import_file(path: str) -> types.ModuleType:
    name = f"wdsprep_map_{xxhash.xxh3_64_hexdigest(os.fsencode(path))}"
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


def _describe(error: BaseException, path: str | None = None) -> str:
    """The error, and where in the user's code it arose."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == (path or frames[0].filename)]
    place = f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"


@side_files.watching()
def apply_map(function: MapFunction, rows: RowBatch) -> RowBatch:
    """The first rows, mapped: all of them, unless it returns many bytes or large arrays."""
    mapped: list[Row] = []
    unmapped, held_bytes = row_dicts(rows), 0
    empty = {row for row, values in enumerate(unmapped) if is_no_value(values)}
    for row, values in enumerate(unmapped):
        result: Any = {}
        try:
            if row not in rows.faults:
                result = function.call(values)
        except SystemExit as error:  # It asks for the run to end, so on_error does not apply.
            raise WdsprepError(
                f"{rows.locate(row)}: the map function {function.name} raised {_describe(error)}, so nothing was "
                "written. To drop a row, return a reason; to stop after some rows, use limit."
            ) from error
        except Exception as error:
            rows.faults[row] = f"the map function {function.name} raised {_describe(error)}"
        if result is None or isinstance(result, str):
            rows.drop_reasons[row] = function.public_reason(result, values)
        elif not isinstance(result, Mapping):
            rows.faults[row] = f"{function.name} returned {excerpt(result)}, not a dict or the reason for a drop"
        mapped.append(dict(result) if isinstance(result, Mapping) else {})
        held_bytes += sum(map(_blob_bytes, mapped[-1].values()))
        if held_bytes >= BYTES_AT_ONCE:
            break
    done = replace(rows, empty_before_map=empty).slice(0, len(mapped))
    return replace(done, data=mapped, nbytes=max(done.nbytes, held_bytes))


def _blob_bytes(value: Any) -> int:
    """About the memory of a value that may become a blob."""
    if isinstance(value, bytes | bytearray):
        return len(value)
    if isinstance(value, list | tuple):
        holds_numbers = bool(value) and isinstance(value[0], int | float)
        return _BYTES_A_NUMBER * len(value) if holds_numbers else sum(map(_blob_bytes, value))
    return getattr(value, "nbytes", 0)
