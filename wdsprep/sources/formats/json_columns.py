"""A shortcut for JSON lines: Arrow parses text straight into columns, with no Python object for a row.

Python's json defines the result. Arrow skips unknown keys unchecked, and takes two rows on a line or one on two. So it
gets a strict schema, and its answer counts only where each line is plainly one row.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from wdsprep.arrays import sparse_places
from wdsprep.sources.rows import Locator, RowBatch

_MOST_LEVELS, _MOST_KEYS = 8, 100  # Of the first row. Arrow fills a column for each key, in every row.
_first_row = msgspec.json.Decoder(dict).decode


def parse_columns(lines: bytes, names: Sequence[str], locate: Locator) -> RowBatch | None:
    """None unless each line is an object like the first, and has a string under each of those very names."""
    try:
        return _parse(lines, names, locate)
    except (ValueError, RecursionError, msgspec.DecodeError, pa.ArrowException):
        return None


def _parse(lines: bytes, names: Sequence[str], locate: Locator) -> RowBatch:
    import pyarrow.json

    line_ends = _ends_of_object_lines(lines)
    first = _first_row(lines[: line_ends[0]])
    _require(all(isinstance(first.get(name), str) for name in names))
    table = pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(pa.schema(_type_of(first, _MOST_LEVELS)), unexpected_field_behavior="error"),
    )
    _require(len(table) == len(line_ends))
    columns = {name: table[name].chunk(0) for name in names}
    _require(all(len(column) == len(table) and not column.null_count for column in columns.values()))
    return RowBatch(columns, len(table), locate, len(lines), has_unread_columns=len(first) > len(columns))


def _require(is_plain: bool) -> None:
    if not is_plain:
        raise ValueError("Python must parse these lines")


def _ends_of_object_lines(lines: bytes) -> np.ndarray:
    """Each line must start with { and end with }. No value can then run over a line's end, as } { is never in one."""
    _require(lines.startswith(b"{") and lines.endswith(b"}\n") and b"\0" not in lines)
    data = np.frombuffer(lines, np.uint8)
    ends = sparse_places(data == ord("\n"))
    _require(bool((data[ends - 1] == ord("}")).all() and (data[ends[:-1] + 1] == ord("{")).all()))
    return ends


def _type_of(value: Any, levels: int) -> pa.DataType:
    """Strings are the guess for a null, and for the items of an empty list."""
    if isinstance(value, dict):
        _require(levels > 0 and len(value) <= _MOST_KEYS)
        return pa.struct([(key, _type_of(item, levels - 1)) for key, item in value.items()])
    if isinstance(value, list):
        _require(levels > 0)
        return pa.list_(_type_of(value[0] if value else None, levels - 1))
    if isinstance(value, bool):
        return pa.bool_()
    return pa.float64() if isinstance(value, int | float) else pa.large_string()
