"""pandas' periods, such as the month 2020-01. Arrow and Parquet hold them as counts from 1970."""

import json
from typing import TypeVar

import pyarrow as pa

_TYPE_NAME = "pandas.period"
_Columns = TypeVar("_Columns", pa.Table, pa.RecordBatch)


def with_periods_as_text(columns: _Columns) -> _Columns:
    for index, field in enumerate(columns.schema):
        if frequency := _frequency_of(field):
            from pandas import Period

            counts = columns[index].cast(pa.int64()).to_pylist()
            texts = [None if count is None else str(Period(ordinal=count, freq=frequency)) for count in counts]
            columns = columns.set_column(index, field.name, pa.array(texts, pa.string()))
    return columns


def _frequency_of(field: pa.Field) -> str | None:
    """Until pandas has registered the type in this process, only the field's metadata names it."""
    value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if isinstance(value_type, pa.ExtensionType) and value_type.extension_name == _TYPE_NAME:
        return value_type.freq
    if field.metadata and field.metadata.get(b"ARROW:extension:name") == _TYPE_NAME.encode():
        return json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    return None
