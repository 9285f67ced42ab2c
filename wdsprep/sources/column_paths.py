"""Column paths, which templates name in braces: a column, and then keys and list indices, as in "answers.text.0"."""

import re
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from wdsprep.sources.rows import BadRow, Row, RowBatch

_INDEX = re.compile(" *[0-9]+ *")
MISSING: Any = object()  # The value of a path that leads nowhere. None is a value that a row can hold.


class ColumnMatch(NamedTuple):
    name: str
    rest: str | None  # What the path names within that column.


def folded(name: str) -> str:
    return name.strip().casefold()


def match_column(path: str, names: Collection[Any]) -> ColumnMatch | None:
    """The name that `path` starts with. A name can hold dots, so the longest wins. An ambiguous one raises BadRow.

    >>> match_column("translation.vi", ["id", "Translation"])
    ColumnMatch(name='Translation', rest='vi')
    """
    head = path
    while True:
        rest = path[len(head) + 1 :] if head != path else None
        if head in names:
            return ColumnMatch(head, rest)
        wanted = folded(head)
        alike = [name for name in names if folded(str(name)) == wanted]
        if len(alike) > 1:
            raise BadRow(f"{{{head}}} could mean {' or '.join(map(repr, alike))}; spell it as one of them")
        if alike:
            return ColumnMatch(alike[0], rest)
        head, dot, _ = head.rpartition(".")
        if not dot:
            return None


def look_up(value: Any, path: str | None) -> Any:
    """What `path` names inside `value`, or MISSING."""
    while path is not None:
        if isinstance(value, Mapping) and (found := match_column(path, value)):
            value, path = value[found.name], found.rest
            continue
        index, dot, rest = path.partition(".")
        if not (isinstance(value, list | tuple) and _INDEX.fullmatch(index) and int(index) < len(value)):
            return MISSING
        value, path = value[int(index)], rest if dot else None
    return value


def values_of(rows: RowBatch, path: str) -> pa.Array | list[Any]:
    """Each row's value of `path`, or MISSING. Rows in which it is ambiguous are added to `rows.faults`."""
    if isinstance(rows.data, list):
        try:
            return list(map(itemgetter(path), rows.data))
        except KeyError:
            return _look_up_each(rows, rows.data, path)
    if not (found := match_column(path, rows.data)):
        return [MISSING] * rows.count
    column, rest = unwrapped(rows.data[found.name]), found.rest
    while rest is not None and pa.types.is_struct(column.type) and (found := match_column(rest, column.type.names)):
        column, rest = unwrapped(pc.struct_field(column, [column.type.names.index(found.name)])), found.rest
    return column if rest is None else _look_up_each(rows, to_python(column, rows), rest)


def _look_up_each(rows: RowBatch, values: list[Any], path: str) -> list[Any]:
    found = []
    for row, value in enumerate(values):
        try:
            found.append(look_up(value, path))
        except BadRow as fault:
            rows.faults.setdefault(row, str(fault))
            found.append(None)
    return found


def unwrapped(column: pa.Array) -> pa.Array:
    """The column without its dictionary or extension wrapping, unless the values would lose their meaning."""
    if isinstance(column, pa.ExtensionArray) and not isinstance(column.type, pa.UuidType | pa.FixedShapeTensorType):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def to_python(column: pa.Array, rows: RowBatch) -> list[Any]:
    """The column's values. One that Python cannot hold makes its row bad."""
    try:
        return column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):
        values = []
    for row, cell in enumerate(column):
        try:
            values.append(cell.as_py(maps_as_pydicts="lossy"))
        except (ValueError, OverflowError) as error:
            rows.faults.setdefault(row, f"a value of type {column.type} is damaged: {error}")
            values.append(None)
    return values


def row_dicts(rows: RowBatch) -> list[Row]:
    if isinstance(rows.data, list):
        return rows.data
    columns = [to_python(column, rows) for column in rows.data.values()]
    return [dict(zip(rows.data, cells, strict=True)) for cells in zip(*columns, strict=True)]
