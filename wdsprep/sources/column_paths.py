"""Finding a template's field, such as "translation.vi", among a row's keys or a table's columns."""

import re
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from wdsprep.sources.rows import BadRow, Record, Rows

_INDEX = re.compile(" *[0-9]+ *")
MISSING: Any = type("Missing", (), {})()


def fold(name: str) -> str:
    return name.strip().casefold()


def match(field: str, names: Collection[Any]) -> tuple[str, str | None] | None:
    """The name that `field` starts with, and the rest of the field. A name can hold dots, so the longest wins."""
    head = field
    while True:
        rest = field[len(head) + 1 :] if head != field else None
        if head in names:
            return head, rest
        wanted = fold(head)
        if len(found := [name for name in names if fold(str(name)) == wanted]) == 1:
            return found[0], rest
        if found:
            raise BadRow(f"{{{head}}} could mean {' or '.join(map(repr, found))}; spell it as one of them")
        head, dot, _ = head.rpartition(".")
        if not dot:
            return None


def look_up(value: Any, field: str | None) -> Any:
    """What `field` names inside `value`, or MISSING."""
    while field is not None:
        if isinstance(value, Mapping) and (found := match(field, value)):
            value, field = value[found[0]], found[1]
        elif isinstance(value, list | tuple) and _INDEX.fullmatch((step := field.partition("."))[0]):
            value = value[int(step[0])] if int(step[0]) < len(value) else MISSING
            field = step[2] if step[1] else None
        else:
            return MISSING
    return value


def values_of(rows: Rows, field: str) -> pa.Array | list[Any]:
    """Each row's value of `field`, or MISSING. Rows in which it is ambiguous are added to `rows.faults`."""
    if isinstance(rows.data, list):
        try:
            return list(map(itemgetter(field), rows.data))
        except KeyError:
            return _look_up_each(rows, rows.data, field)
    if not (found := match(field, rows.data)):
        return [MISSING] * rows.count
    column, rest = plain(rows.data[found[0]]), found[1]
    while rest is not None and pa.types.is_struct(column.type) and (found := match(rest, column.type.names)):
        column, rest = plain(pc.struct_field(column, [column.type.names.index(found[0])])), found[1]
    return column if rest is None else _look_up_each(rows, to_python(column, rows), rest)


def _look_up_each(rows: Rows, values: list[Any], field: str) -> list[Any]:
    found = []
    for row, value in enumerate(values):
        try:
            found.append(look_up(value, field))
        except BadRow as fault:
            rows.faults.setdefault(row, str(fault))
            found.append(None)
    return found


def plain(column: pa.Array) -> pa.Array:
    """The column without its dictionary or extension wrapping."""
    if isinstance(column, pa.ExtensionArray) and not isinstance(column.type, pa.UuidType):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def to_python(column: pa.Array, rows: Rows) -> list[Any]:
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


def records_of(rows: Rows) -> list[Record]:
    if isinstance(rows.data, list):
        return rows.data
    columns = [to_python(column, rows) for column in rows.data.values()]
    return [dict(zip(rows.data, cells, strict=True)) for cells in zip(*columns, strict=True)]
