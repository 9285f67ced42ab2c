"""A source's `map` function: loading it, and applying it to rows."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from wdsprep.blobs.column import BYTES_AT_ONCE
from wdsprep.errors import WdsprepError
from wdsprep.processes import ProcessEndedError, run_apart
from wdsprep.recipe.objects import function_name
from wdsprep.recipe.source import Map, Source
from wdsprep.sources import side_files
from wdsprep.sources.column_paths import row_dicts
from wdsprep.sources.render.values import is_no_value
from wdsprep.sources.rows import Row, RowBatch, excerpt
from wdsprep.sources.user_functions import describe_error, load_function

T = TypeVar("T")
_MAX_REASON_CHARS = 100
_LONGEST_CODE = 3  # So short a value, such as a language's, may be part of a reason.
_BYTES_A_NUMBER = 32  # In a list.
_ONE_WORD = re.compile(r"[\w-]{1,40}", re.ASCII)


@dataclass(frozen=True)
class MapFunction:
    call: Callable[[Row], Any]
    name: str
    code: str  # Of its whole file, or the strings in a callable's.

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
    with side_files.watching():
        function, path = load_function(spec.fn, f"sources.{source_name}.map", "row", spec.args)
    if isinstance(spec.fn, str):
        code = Path(path).read_text(errors="replace") if path and os.path.isfile(path) else ""
    else:
        code = "\n".join(sorted(spec.fn.literals))
    return MapFunction(functools.partial(function, **spec.args), function_name(spec.fn), code)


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
                f"{rows.locate(row)}: the map function {function.name} raised {describe_error(error)}, so nothing was "
                "written. To drop a row, return a reason; to stop after some rows, use limit."
            ) from error
        except Exception as error:
            rows.faults[row] = f"the map function {function.name} raised {describe_error(error)}"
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
