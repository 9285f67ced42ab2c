"""How a value of any type reads as text. The rules are the same for every format."""

import datetime
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import zip_longest
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsprep.arrays import take
from wdsprep.sources import limits, strings
from wdsprep.sources.column_paths import MISSING, to_python, values_of
from wdsprep.sources.render.templates import Template
from wdsprep.sources.rows import BadRow, RowBatch, excerpt

_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def texts_of(rows: RowBatch, path: str, *, objects: bool) -> pa.LargeStringArray:
    """Each row's value of `path` as valid UTF-8, and "" for null. Rows that have none are added to `rows.faults`.

    A whole object in a document is nearly always a slip, so it is a fault unless `objects` is set.
    """
    values = values_of(rows, path)
    if isinstance(values, pa.Array):
        if (texts := _cast(values)) is not None:
            return texts
        values = to_python(shortest_floats(values), rows)
    try:
        return strings.from_strings(values)
    except (TypeError, UnicodeEncodeError):
        encoded = []
    for row, value in enumerate(values):
        try:
            if isinstance(value, Mapping) and value and not objects:
                raise BadRow(f"is an object, not text. Name one of its keys, as in {{{path}.{next(iter(value))}}}")
            encoded.append(_encode(as_text(value)))
        except BadRow as fault:
            rows.faults.setdefault(row, f"{{{path}}} {fault}")
            encoded.append(b"")
    return strings.from_bytes(encoded)


def filled_in(template: Template, values: dict[str, pa.LargeStringArray], count: int) -> pa.LargeStringArray:
    """The template for each of `count` rows, from the texts of its paths."""
    if not template.paths:
        return pa.repeat(strings.scalar(template.literals[0]), count)
    pieces = []
    for literal, path in zip_longest(template.literals, template.paths):
        if literal:
            pieces.append(strings.scalar(literal))
        if path:
            pieces.append(values[path])
    return pieces[0] if len(pieces) == 1 else pc.binary_join_element_wise(*pieces, strings.scalar(""))


def is_no_value(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    if isinstance(value, list | dict):
        return all(map(is_no_value, value.values() if isinstance(value, dict) else value))
    return value is None or value is MISSING or (isinstance(value, float) and math.isnan(value))


def are_empty(rows: RowBatch, numbers: Sequence[int]) -> list[bool]:
    """For those rows: whether they have no value in any column, as the lines between paragraphs do."""
    if rows.empty_before_map is not None:
        return [row in rows.empty_before_map for row in numbers]
    if rows.has_unread_columns or not numbers:
        return [False] * len(numbers)
    if isinstance(rows.data, list):
        return [is_no_value(rows.data[row]) for row in numbers]
    columns = [to_python(_rows_of(column, numbers), replace(rows, faults={})) for column in rows.data.values()]
    return [all(map(is_no_value, cells)) for cells in zip(*columns, strict=True)]


def _rows_of(column: pa.Array, numbers: Sequence[int]) -> pa.Array:
    try:
        return take(column, np.array(numbers))
    except pa.ArrowNotImplementedError:  # As for string_view.
        return pa.concat_arrays([column[row : row + 1] for row in numbers])


def _cast(column: pa.Array) -> pa.LargeStringArray | None:
    if column.type not in _STRING_TYPES and not pa.types.is_integer(column.type):
        return None
    try:
        texts = column.cast(pa.large_string())
        texts.validate(full=True)  # Parquet's reader trusts the writer.
    except pa.ArrowInvalid:
        return None
    return pc.coalesce(texts, strings.scalar("")) if texts.null_count else texts


def shortest_floats(column: pa.Array) -> pa.Array:
    """Widened directly, a float32 0.1 would read as 0.10000000149011612."""
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"holds {text[error.start]!a}, a lone half of a surrogate pair, which is no character") from None


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value is MISSING or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, int | float | list | tuple | dict):
        return as_text(_simplify(value))
    try:
        text = json.dumps(value, ensure_ascii=False, default=_simplify)
    except RecursionError:
        raise BadRow(f"is too deep: {limits.TOO_DEEP}") from None
    except (TypeError, ValueError) as error:
        raise BadRow(f"cannot be written as text: {error}") from None
    return "" if text in ("[]", "{}") else text


def _simplify(value: Any) -> Any:
    """A value that JSON can hold, for one that it cannot."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow(f"holds bytes that are not UTF-8 text: {excerpt(value, 20)}") from None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    if type(value).__name__ == "Period":  # Of pandas, which takes long to import.
        return str(value)
    if isinstance(value, np.ndarray | np.integer | np.bool_):
        return value.tolist()
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, Mapping):
        return dict(value)
    raise BadRow(f"is a {type(value).__name__}, which has no form as text")
