"""CSV and TSV. Python's csv module defines the result, and Arrow reads the blocks on which the two must agree."""

import codecs
import csv
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from wdsprep.sources import limits, strings
from wdsprep.sources.formats.cells import Unfinished, split_row
from wdsprep.sources.formats.columnar import needed_columns
from wdsprep.sources.formats.dialect import Dialect, find_dialect
from wdsprep.sources.formats.encodings import encoding_fault, is_utf8
from wdsprep.sources.formats.lines import line_blocks, line_end, whole_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import Part

_HEAD_BYTES = 1 << 18
_QUOTE, _CR, _LF = b'"\r\n'


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.ROW_BYTES))
    blocks = line_blocks(whole_line_ends(sniffed.chunks()))
    head: list[bytes | None] = []  # None stands for a line over the limit.
    for block in blocks:
        head.append(block)
        if block is None or sum(map(len, filter(None, head))) > _HEAD_BYTES:
            break
    start = b"".join(filter(None, head))
    lines = start[: line_end(start, _HEAD_BYTES)].splitlines(keepends=True)
    dialect = find_dialect(sniffed, [line.decode(errors="surrogateescape") for line in lines], paths)
    if dialect is None:
        if None in head:
            yield RowBatch.too_long(lambda _: f"{sniffed.name}:1")
        return
    yield RowBatch.header(dict.fromkeys(dialect.names, pa.large_string()))
    body = start[sum(map(len, lines[: dialect.header_lines])) :]
    yield from _TableReader(sniffed, dialect, paths).read(chain([body], [None] * head.count(None), blocks))


@dataclass
class _Parsed:
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # On which each row starts.
    faults: dict[int, str] = field(default_factory=dict)
    nbytes: int = 0  # Those used. What follows is the start of a row that goes on in the next block.


class _TableReader:
    def __init__(self, sniffed: SniffedFile, dialect: Dialect, paths: Sequence[str] | None) -> None:
        self._sniffed, self._dialect = sniffed, dialect
        needed = needed_columns(sniffed.source, dialect.names, paths)
        self._columns = {name: dialect.names.index(name) for name in needed}
        # A map function wants Python's strings anyway. It is tried before the fork, when Arrow must start no thread.
        self._with_arrow = paths is not None and not dialect.spaced and len(dialect.names) == dialect.width
        self._line = dialect.header_lines + 1

    def read(self, blocks: Iterator[bytes | None]) -> Iterator[RowBatch]:
        held: list[bytes] = []
        size = wanted = 0
        for block in blocks:
            held.append(block or b"")
            size += len(held[-1])
            if block is None or size >= wanted:
                unfinished = yield from self._read_whole_rows(b"".join(held), is_last_block=block is None)
                held, size = [unfinished], len(unfinished)
                wanted = min(2 * size, limits.ROW_BYTES + 3)  # So a long row is parsed only a few times.
            if block is None:
                yield RowBatch.too_long(self._locator(lambda _: 0))
                self._line += 1
        yield from self._read_whole_rows(b"".join(held), is_last_block=True)

    def _read_whole_rows(self, data: bytes, *, is_last_block: bool) -> Generator[RowBatch, None, bytes]:
        """Returns what is left over."""
        start = 0
        while start < len(data):
            stop = line_end(data, start + 4 * limits.BLOCK_BYTES)
            rows = self._read_with_arrow(data[start:stop]) or self._read_with_python(data, start, stop, is_last_block)
            if not rows.nbytes:
                break
            yield rows
            self._line += _count_lines(data[start : start + rows.nbytes])
            start += rows.nbytes
        return data[start:]

    def _locator(self, lines: Callable[[int], int]) -> Callable[[int], str]:
        """For rows that lie `lines(row)` past the current line."""
        first_line = self._line
        return lambda row: f"{self._sniffed.name}:{first_line + lines(row)}"

    def _read_with_arrow(self, data: bytes) -> RowBatch | None:
        """The whole rows at the start of `data`, unless anything about them is unusual."""
        import pyarrow.csv

        dialect = self._dialect
        if not self._with_arrow or len(data) > limits.ROW_BYTES:
            return None
        size = len(data) if dialect.quoted is False else _well_quoted_size(data, dialect)
        if not size or not is_utf8(data) or b"\0" in data or b"\x1a" in data or data.startswith(codecs.BOM_UTF8):
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(data)[:size]),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=size + 1, column_names=dialect.names),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter, quote_char=dialect.quoted is not False and '"', newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(self._columns, pa.large_string()),
                    include_columns=list(self._columns),
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not len(table):
            return None
        lines = functools.cache(lambda: self._parse(data, 0, size, is_last_block=True).lines)
        columns = {name: table[name].combine_chunks() for name in self._columns}
        return RowBatch(columns, len(table), self._locator(lambda row: lines()[row]), size)

    def _read_with_python(self, data: bytes, start: int, stop: int, is_last_block: bool) -> RowBatch:
        parsed = self._parse(data, start, stop, is_last_block)
        columns = {name: strings.from_strings([row[i] for row in parsed.rows]) for name, i in self._columns.items()}
        locate = self._locator(parsed.lines.__getitem__)
        return RowBatch(columns, len(parsed.rows), locate, parsed.nbytes, parsed.faults)

    def _parse(self, data: bytes, start: int, stop: int, is_last_block: bool) -> _Parsed:
        """The whole rows that begin from `start` up to `stop`."""
        parsed, line = _Parsed(), 0
        while start < stop:
            try:
                cells, end, fault = split_row(data, start, self._dialect, is_last_block=is_last_block)
            except Unfinished:
                break
            row = data[start:end]
            if fault := encoding_fault(row, self._sniffed.encoding) or fault:
                parsed.faults[len(parsed.rows)] = fault
                cells = [""] * self._dialect.width
            if cells:
                parsed.rows.append(cells)
                parsed.lines.append(line)
            start = end
            line += _count_lines(row)
            parsed.nbytes += len(row)
        return parsed


def _well_quoted_size(data: bytes, dialect: Dialect) -> int:
    """The bytes of whole rows, if every quote opens a cell, closes one or is doubled; otherwise 0."""
    if b'"' not in data:
        return len(data)
    if dialect.quoted is None:
        return 0
    padded = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    quotes = np.flatnonzero(padded == _QUOTE)
    # What precedes each opening quote, and follows each closing one. A doubled quote counts as one of each.
    neighbours = np.concatenate([padded[quotes[0::2] - 1], padded[quotes[1::2] + 1]])
    if not np.isin(neighbours, [_QUOTE, _CR, _LF, ord(dialect.delimiter)]).all():
        return 0
    if len(quotes) % 2 == 0:
        return len(data)
    line_ends = np.flatnonzero((padded == _LF) | (padded == _CR))
    outside_quotes = np.searchsorted(quotes, line_ends) % 2 == 0
    return int(line_ends[outside_quotes][-1])


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
