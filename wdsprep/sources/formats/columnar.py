"""Parquet and Arrow files."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import pyarrow as pa

from train_io.store.filesystems import is_local
from wdsprep.errors import WdsprepError
from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.column_paths import match_column
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.pickled_rows import unpickled
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.periods import with_periods_as_text
from wdsprep.sources.rows import BadRow, Locator, RowBatch
from wdsprep.sources.types import Part

_Numbered = tuple[pa.RecordBatch, int, Callable[[], int]]  # With the rows before it: those known, and a count of more.
ARROW_MAGIC = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # A file with a footer, and a stream.
# A dictionary page can stand for any amount of text, so batches start small and grow by what they turn out to hold.
_FIRST_PARQUET_ROWS, _MAX_PARQUET_ROWS = 16, 1024


def needed_columns(source: Source, names: Sequence[str], paths: Sequence[str] | None) -> list[str]:
    """The columns in which `paths` lie; or all, where one is missing or ambiguous and a message must list them."""
    with suppress(BadRow):
        found = [match_column(path, names) for path in paths or []]
        if found and all(found):
            found += [match_column(name, names) for name in source.unread_chat_columns]  # To check them.
            return list(dict.fromkeys(match.name for match in found if match))
    return list(names)


@contextmanager
def _open(sniffed: SniffedFile) -> Iterator[Any]:
    # Parquet's reader asks for just what it needs, and what follows may be an unused column.
    with open_stored(sniffed.source, sniffed.file, 0 if sniffed.format == "parquet" else None) as stream:
        try:
            if not is_local(sniffed.file.url):
                yield pa.PythonFile(stream, "r")
            else:
                open_local = pa.OSFile if sniffed.format == "parquet" else pa.memory_map
                with open_local(sniffed.file.url) as local:
                    yield local
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise WdsprepError(
                f"{sniffed.name} is cut short, damaged, or no {sniffed.format.capitalize()} file "
                f"({str(error).strip()[:200]}). Copy or download it again"
            ) from error


def _parquet(stream: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a column is read page by page, however large its row group.
    size = 4 << 20 if isinstance(stream, pa.PythonFile) else 1 << 20
    return ParquetFile(stream, buffer_size=size, pre_buffer=False, page_checksum_verification=True)


def _arrow(stream: Any) -> Any:
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(stream, options=options)


def schema_of(sniffed: SniffedFile) -> pa.Schema:
    with _open(sniffed) as stream:
        return _parquet(stream).schema_arrow if sniffed.format == "parquet" else _arrow(stream).schema


def _group_positions(metadata: Any, size: int) -> list[int]:
    """Where each row group counts as starting: the file's bytes shared out by the groups' sizes."""
    ends = list(accumulate(max(metadata.row_group(i).total_byte_size, 1) for i in range(metadata.num_row_groups)))
    return [start * size // ends[-1] for start in [0, *ends][:-1]]


def parquet_starts(sniffed: SniffedFile, part_bytes: int) -> list[int]:
    starts = [0]
    with _open(sniffed) as stream:
        for position in _group_positions(_parquet(stream).metadata, sniffed.file.size):
            if position - starts[-1] >= part_bytes:
                starts.append(position)
    return starts[1:]


def arrow_starts(sniffed: SniffedFile, part_bytes: int) -> list[int]:
    """Passing over the batches of other parts is free only in a mapped file."""
    return sniffed.even_starts(part_bytes) if is_local(sniffed.file.url) else []


def read_parquet(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    with _open(sniffed) as stream:
        file = _parquet(stream)
        yield _header(file.schema_arrow)
        columns = needed_columns(sniffed.source, file.schema_arrow.names, paths)
        first_row = 0
        for group, position in enumerate(_group_positions(file.metadata, sniffed.file.size)):
            end_row = first_row + file.metadata.row_group(group).num_rows
            if part.start <= position < part.end:
                count = 1 if sniffed.source.blob_templates else _FIRST_PARQUET_ROWS
                for batch in file.iter_batches(count, [group], columns, use_threads=False):
                    yield from _rows(sniffed, batch, columns, len(file.schema_arrow), first_row, int)
                    first_row += len(batch)
                    fitting = len(batch) * limits.BATCH_BYTES // 2 // max(batch.nbytes, 1)
                    count = max(min(4 * count, fitting, _MAX_PARQUET_ROWS), 1)
                    file.reader.set_batch_size(count)
                if first_row != end_row:
                    raise pa.ArrowInvalid(f"row group {group} does not have the rows that the footer lists")
            first_row = end_row


def read_arrow(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    with _open(sniffed) as stream:
        reader = _arrow(stream)
        has_footer = isinstance(reader, pa.ipc.RecordBatchFileReader)
        holds_pickles = sniffed.file.copied and sniffed.file.copied.holds_pickles
        if not holds_pickles:
            yield _header(reader.schema)
        columns = needed_columns(sniffed.source, reader.schema.names, paths)
        batches = _listed_batches(sniffed, reader, part) if has_footer else _streamed_batches(reader, stream, part)
        for batch, first_row, count_earlier in batches:
            batch = batch.select([batch.schema.names.index(name) for name in columns])
            for column in batch.columns:  # Arrow's reader trusts the offsets.
                column.validate(full=True)
            slices = _rows(sniffed, batch, columns, len(reader.schema), first_row, count_earlier)
            yield from (unpickled(rows, sniffed.source, sniffed.name) for rows in slices) if holds_pickles else slices


def _listed_batches(sniffed: SniffedFile, reader: Any, part: Part) -> Iterator[_Numbered]:
    """Batches may be compressed, so those of earlier parts are read only to number a row for a message."""
    count = reader.num_record_batches
    own = [index for index in range(count) if part.start <= index * sniffed.file.size // count < part.end]

    @functools.cache
    def earlier_rows() -> int:
        with _open(sniffed) as stream:
            return sum(map(len, map(pa.ipc.open_file(stream).get_batch, range(own[0]))))

    own_rows = 0
    for batch in map(reader.get_batch, own):
        yield batch, own_rows, earlier_rows if own[0] else int
        own_rows += len(batch)


def _streamed_batches(reader: Any, stream: Any, part: Part) -> Iterator[_Numbered]:
    first_row, position = 0, stream.tell()
    for batch in reader:
        if position >= part.end:
            return
        if position >= part.start:
            yield batch, first_row, int
        first_row, position = first_row + len(batch), stream.tell()
    if position == part.file.size:
        raise pa.ArrowInvalid("it has no end mark")


def _header(schema: pa.Schema) -> RowBatch:
    return RowBatch.header(dict(zip(schema.names, schema.types, strict=True)))


def _rows(
    sniffed: SniffedFile,
    batch: pa.RecordBatch,
    columns: list[str],
    file_columns: int,
    first_row: int,
    count_earlier: Callable[[], int],
) -> Iterator[RowBatch]:
    """The batch in slices of a bounded size. The file has `first_row + count_earlier()` rows before it."""
    batch = with_periods_as_text(batch)
    data = {name: batch.column(batch.schema.names.index(name)) for name in columns}
    size = sum(map(_decoded_size, data.values()))
    copied = sniffed.file.copied
    label, first_number = ("index ", copied.first_row + first_row) if copied else ("row ", first_row + 1)
    step = max(len(batch) * limits.BATCH_BYTES // max(size, 1), 1)
    for start in range(0, len(batch), step):
        end = min(start + step, len(batch))
        yield RowBatch(
            {name: column[start:end] for name, column in data.items()},
            end - start,
            Locator(sniffed.name, range(first_number + start, first_number + end), label, count_earlier),
            size * (end - start) // len(batch),
            has_unread_columns=len(columns) < file_columns,
        )


def _decoded_size(column: pa.Array) -> int:
    if pa.types.is_dictionary(column.type):
        return len(column) * column.dictionary.nbytes // max(len(column.dictionary), 1)
    return column.nbytes
