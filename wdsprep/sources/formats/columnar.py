"""Parquet and Arrow files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import pyarrow as pa

from train_io.storage import is_local
from wdsprep.errors import WdsprepError
from wdsprep.sources import limits
from wdsprep.sources.column_paths import match
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.sniffing import Content
from wdsprep.sources.rows import BadRow, Rows
from wdsprep.sources.types import Part

# A dictionary page can stand for any amount of text, so batches start small and grow by what they turn out to hold.
_FIRST_PARQUET_ROWS, _MAX_PARQUET_ROWS = 16, 1024


def needed_columns(names: Sequence[str], fields: Sequence[str] | None) -> list[str]:
    """The columns in which `fields` lie; or all, where one is missing or ambiguous and a message must list them."""
    with suppress(BadRow):
        found = [match(field, names) for field in fields or []]
        if found and all(found):
            return list(dict.fromkeys(name for name, _ in filter(None, found)))
    return list(names)


@contextmanager
def _open(content: Content) -> Iterator[Any]:
    # Parquet's reader asks for just what it needs, and what follows may be an unused column.
    with open_stored(content.source, content.file, 0 if content.format == "parquet" else None) as stream:
        try:
            if not is_local(content.file.url):
                yield pa.PythonFile(stream, "r")
            else:
                with (
                    pa.OSFile(content.file.url) if content.format == "parquet" else pa.memory_map(content.file.url) as f
                ):
                    yield f
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise WdsprepError(
                f"{content.name} is cut short, damaged, or no {content.format.capitalize()} file "
                f"({str(error).strip()[:200]}). Copy or download it again"
            ) from error


def _parquet(stream: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a column is read page by page, however large its row group.
    size = 4 << 20 if isinstance(stream, pa.PythonFile) else 1 << 20
    return ParquetFile(stream, buffer_size=size, pre_buffer=False, page_checksum_verification=True)


def _positions(metadata: Any, size: int) -> list[int]:
    """Where each row group counts as starting: the file's bytes shared out by the groups' sizes."""
    ends = list(accumulate(max(metadata.row_group(i).total_byte_size, 1) for i in range(metadata.num_row_groups)))
    return [start * size // ends[-1] for start in [0, *ends][:-1]]


def row_group_positions(content: Content) -> list[int]:
    with _open(content) as stream:
        return _positions(_parquet(stream).metadata, content.file.size)


def read_parquet(content: Content, part: Part, fields: Sequence[str] | None, survey: bool) -> Iterator[Rows]:
    with _open(content) as stream:
        file = _parquet(stream)
        if survey:
            yield _no_rows(file.schema_arrow)
            return
        columns = needed_columns(file.schema_arrow.names, fields)
        first = 0
        for group, position in enumerate(_positions(file.metadata, content.file.size)):
            end = first + file.metadata.row_group(group).num_rows
            if part.start <= position < part.end:
                count = _FIRST_PARQUET_ROWS
                for batch in file.iter_batches(count, [group], columns, use_threads=False):
                    yield from _rows(content, batch, columns, first.__add__)
                    first += len(batch)
                    fitting = len(batch) * limits.BATCH_BYTES // 2 // max(batch.nbytes, 1)
                    count = max(min(4 * count, fitting, _MAX_PARQUET_ROWS), 1)
                    file.reader.set_batch_size(count)
                if first != end:
                    raise pa.ArrowInvalid(f"row group {group} does not have the rows that the footer lists")
            first = end


def read_arrow(content: Content, part: Part, fields: Sequence[str] | None, survey: bool) -> Iterator[Rows]:
    with _open(content) as stream:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(stream, options=options)
        if survey:
            yield _no_rows(reader.schema)
            return
        columns = needed_columns(reader.schema.names, fields)
        batches = _listed(content, reader, part) if has_footer else _streamed(content, reader, stream, part)
        for batch, number in batches:
            batch = batch.select([batch.schema.names.index(name) for name in columns])
            for column in batch.columns:  # Arrow's reader trusts the offsets.
                column.validate(full=True)
            yield from _rows(content, batch, columns, number)


def _listed(content: Content, reader: Any, part: Part) -> Iterable[tuple[pa.RecordBatch, Callable[[int], int]]]:
    """Batches may be compressed, so those of earlier parts are read only to number a row for a message."""
    count = reader.num_record_batches
    mine = [index for index in range(count) if part.start <= index * content.file.size // count < part.end]
    counted: list[int] = []

    def earlier() -> int:
        if not counted:
            with _open(content) as stream:
                counted.append(sum(map(len, map(pa.ipc.open_file(stream).get_batch, range(mine[0])))))
        return counted[0]

    first = 0
    for index in mine:
        batch = reader.get_batch(index)
        yield batch, lambda row, first=first: earlier() + first + row  # type: ignore[misc]
        first += len(batch)


def _streamed(
    content: Content, reader: Any, stream: Any, part: Part
) -> Iterable[tuple[pa.RecordBatch, Callable[[int], int]]]:
    first, position = 0, stream.tell()
    for batch in reader:
        if position >= part.end:
            return
        if position >= part.start:
            yield batch, first.__add__
        first, position = first + len(batch), stream.tell()
    if position == content.file.size:
        raise pa.ArrowInvalid("it has no end mark")


def _no_rows(schema: pa.Schema) -> Rows:
    return Rows({field.name: pa.nulls(0, field.type) for field in schema}, 0, str)


def _rows(content: Content, batch: pa.RecordBatch, columns: list[str], number: Callable[[int], int]) -> Iterator[Rows]:
    """The batch in slices of a bounded size. `number` gives a row's index in the file."""
    data = {name: batch.column(batch.schema.names.index(name)) for name in columns}
    rows = Rows(data, len(batch), lambda row: f"{content.name}:row {number(row) + 1}", batch.nbytes)
    size = sum(map(_decoded_size, data.values()))
    step = max(len(batch) * limits.BATCH_BYTES // max(size, 1), 1)
    for start in range(0, len(batch), step):
        yield rows.slice(start, start + step)


def _decoded_size(column: pa.Array) -> int:
    if pa.types.is_dictionary(column.type):
        return len(column) * column.dictionary.nbytes // max(len(column.dictionary), 1)
    return column.nbytes
