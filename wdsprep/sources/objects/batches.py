"""From the object under `rows` to Arrow batches, which follow from its content and not from how it is chunked."""

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from wdsprep.errors import RecipeError, WdsprepError, first_line
from wdsprep.sources.column_paths import unwrapped
from wdsprep.sources.formats.pickled_rows import RowPickler, pickled_batch, pickled_schema
from wdsprep.sources.periods import with_periods_as_text
from wdsprep.sources.render.values import shortest_floats
from wdsprep.sources.rows import excerpt
from wdsprep.sources.user_functions import describe_error

BATCH_BYTES = 128 << 10  # A task takes whole batches, and with a map only a few.
_TYPES_THAT_ARROW_LACKS = ("object", "complex", "Sparse", "period", "interval")  # A period would be a number.
_FRAME_ROWS = 1024  # That become dicts at once.
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
# Iterators that have been read from, by their ids. Each is forgotten with its last reference, if it allows that.
_used_generators = weakref.WeakValueDictionary[int, Any]()
_used_iterators: dict[int, Any] = {}


class Batches(NamedTuple):
    batches: Iterator[pa.RecordBatch]  # At least one.
    rows: int | None  # In all, if that is known.


def batches_of(rows: Any, setting: str) -> Batches:
    """`setting` is for messages. Nothing is read before the batches are."""
    if callable(rows) and not isinstance(rows, Iterable):
        rows = _returned_by(rows, setting)
    if isinstance(rows, pa.RecordBatch):
        rows = pa.Table.from_batches([rows])
    _refuse_what_has_no_rows(rows, setting)
    if isinstance(rows, pa.Table):
        _require_distinct(rows.column_names, setting)
        batches = _table_batches(lambda start, stop: rows[start:stop], len(rows))
    elif _is_a(rows, "pandas", "DataFrame"):
        _require_distinct(list(map(str, rows.columns)), setting)
        batches = _frame_batches(rows, setting)
    elif _is_a(rows, "datasets", "Dataset") or _is_a(rows, "datasets", "IterableDataset"):
        batches = _dataset_batches(rows, setting)
    else:
        batches = _pickled_batches(rows, setting)
    has_length = isinstance(rows, Sized) and not _is_a(rows, "torch.utils.data", "IterableDataset")
    return Batches(batches, len(rows) if has_length else None)


def _returned_by(function: Callable[[], Any], setting: str) -> Any:
    try:
        return function()
    except Exception as error:
        raise WdsprepError(f"{setting} raised {describe_error(error)}, so nothing was written.") from error


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the module: whoever made the value has done that."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _refuse_what_has_no_rows(rows: Any, setting: str) -> None:
    if isinstance(rows, str | bytes) or hasattr(rows, "__fspath__"):
        raise RecipeError(f"{setting} is {excerpt(rows)}. For a file write files, and for a Hub dataset hf.")
    if isinstance(rows, Mapping):
        raise RecipeError(
            f"{setting} is a {type(rows).__name__} with the keys {excerpt(list(rows))}. Give one split, as in "
            'dataset["train"]; or for columns, pyarrow.table(columns).'
        )
    if not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise RecipeError(f"{setting} is {excerpt(rows)}. Give a Dataset, a table, or any iterable of dicts.")


def _require_distinct(names: list[str], setting: str) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RecipeError(f"{setting} has two columns called {repeated[0]}. Rename or drop one.")


def _table_batches(rows_between: Callable[[int, int], pa.Table], rows: int) -> Iterator[pa.RecordBatch]:
    start, count = 0, 1
    while start < max(rows, 1):
        table = with_periods_as_text(rows_between(start, min(start + count, rows)))
        batch = pa.record_batch(list(map(_own_copy, table.columns)), table.column_names, metadata=table.schema.metadata)
        yield batch
        start += count
        count = max(1, min(4 * count, count * BATCH_BYTES // max(batch.nbytes, 1)))


def _own_copy(column: pa.ChunkedArray) -> pa.Array:
    """A slice of a dictionary or a view would bring the whole column's values along."""
    chunks = [unwrapped(chunk) for chunk in column.chunks or [pa.nulls(0, column.type)]]
    return pa.concat_arrays([chunk.cast(_WITHOUT_VIEWS.get(chunk.type, chunk.type)) for chunk in chunks])


def _frame_batches(frame: Any, setting: str) -> Iterator[pa.RecordBatch]:
    """Arrow would give Python's objects one type, and so make 1.0 of a 1 beside a 2.5."""

    def rows_between(start: int, stop: int) -> pa.Table:
        return pa.table({str(name): pa.array(column) for name, column in frame.iloc[start:stop].items()})

    def values_of(column: Any) -> list[Any]:
        if holds_objects(column):
            return column.astype(object).where(column.notna(), None).tolist()
        return shortest_floats(pa.array(column)).to_pylist()

    def holds_objects(column: Any) -> bool:
        return getattr(column.dtype, "categories", column).dtype.name.startswith(_TYPES_THAT_ARROW_LACKS)

    def dicts() -> Iterator[dict[str, Any]]:
        for start in range(0, len(frame), _FRAME_ROWS):
            columns = {str(name): values_of(each) for name, each in frame.iloc[start : start + _FRAME_ROWS].items()}
            yield from (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))

    if any(holds_objects(column) for _, column in frame.items()):
        return _pickled_batches(dicts(), setting)
    return _table_batches(rows_between, len(frame))


def _dataset_batches(dataset: Any, setting: str) -> Iterator[pa.RecordBatch]:
    """Images and sounds stay the files that they are. The schema's metadata has the names of classes."""
    if _is_a(dataset, "datasets", "IterableDataset"):
        plain, features = dataset.with_format(None), dataset.features
        if features and (undecoded := _with_files_undecoded(features)) != features:
            plain = plain.cast(undecoded)
        plain.set_epoch(dataset.epoch)
        return _pickled_batches(plain, setting, features.arrow_schema.metadata if features else None)
    if dataset.format["type"] == "custom":  # Only its transform knows the rows.
        return _pickled_batches(dataset, setting)
    if "extension<arrow.json>" in str(dataset.features.type):  # Values of mixed types, which it holds as JSON text.
        return _dataset_batches(dataset.with_format(None).to_iterable_dataset(), setting)
    tables, metadata = dataset.with_format("arrow"), dataset.features.arrow_schema.metadata
    return _table_batches(lambda start, stop: tables[start:stop].replace_schema_metadata(metadata), len(dataset))


def _with_files_undecoded(feature: Any) -> Any:
    """The dataset's own `decode(False)` would leave JSON as text too."""
    if isinstance(feature, dict):
        return type(feature)({name: _with_files_undecoded(each) for name, each in feature.items()})
    if hasattr(feature, "feature"):
        return replace(feature, feature=_with_files_undecoded(feature.feature))
    is_file = hasattr(feature, "decode") and type(feature).__name__ != "Json"
    return replace(feature, decode=False) if is_file else feature


def _pickled_batches(rows: Any, setting: str, metadata: Any = None) -> Iterator[pa.RecordBatch]:
    schema, pickler = pickled_schema(metadata), RowPickler()
    held: list[bytes] = []
    held_bytes = 0
    for index, row in enumerate(_each_row(rows, setting)):
        try:
            held.append(pickler.pickled(_as_dict(row, setting, index)))
        except (WdsprepError, MemoryError):
            raise
        except Exception as error:
            raise RecipeError(
                f"{setting}:index {index} cannot be sent to a worker ({first_line(error)}). "
                "Give values that pickle, such as texts, numbers, lists, dicts, bytes and arrays."
            ) from error
        held_bytes += len(held[-1])
        if held_bytes >= BATCH_BYTES:
            yield pickled_batch(held, schema)
            held, held_bytes = [], 0
    yield pickled_batch(held, schema)


def _as_dict(row: Any, setting: str, index: int) -> dict[Any, Any]:
    if isinstance(row, Mapping):
        return row if type(row) is dict else dict(row)
    if isinstance(row, str):
        return {"text": str(row)}
    if row is None or (isinstance(row, float) and math.isnan(row)) or type(row).__name__ == "NAType":  # A Series' gap.
        return {"text": None}
    raise RecipeError(
        f"{setting}:index {index} is a {type(row).__name__}, and a row must be a dict or a text. "
        "Give one whole Dataset or table, or an iterable of dicts."
    )


def _each_row(rows: Any, setting: str) -> Iterator[Any]:
    if isinstance(rows, Iterator):
        _note_use(rows, setting)
    indices = itertools.count()
    try:
        yield from (row for row, _ in zip(rows, indices, strict=False))
    except Exception as error:
        raise WdsprepError(
            f"{setting} raised {describe_error(error)} after {next(indices):,} rows, so nothing was written."
        ) from error


def _note_use(iterator: Iterator[Any], setting: str) -> None:
    if id(iterator) in _used_generators or id(iterator) in _used_iterators:
        raise RecipeError(
            f"{setting} is a {type(iterator).__name__} that an earlier preview, write or source has read from, so "
            "rows would be missing. Make it again, or give the function that makes it."
        )
    try:
        _used_generators[id(iterator)] = iterator
    except TypeError:
        _used_iterators[id(iterator)] = iterator
