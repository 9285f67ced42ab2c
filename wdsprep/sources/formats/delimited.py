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
from wdsprep.sources.formats.lines import count_line_feeds, line_blocks, line_end, whole_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import Block, RowBatch, Unparsed, locator
from wdsprep.sources.types import Part

_HEAD_BYTES = 1 << 18
_QUOTE, _CR, _LF = b'"\r\n'


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[Block]:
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
    """Finds where rows end. Where the quotes alone show that, the rows are left to be parsed later."""

    def __init__(self, sniffed: SniffedFile, dialect: Dialect, paths: Sequence[str] | None) -> None:
        self._name, self._dialect, self._parser = sniffed.name, dialect, _Parser(sniffed, dialect, paths)
        self._line = dialect.header_lines + 1

    def read(self, blocks: Iterator[bytes | None]) -> Iterator[Block]:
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
                yield RowBatch.too_long(locator(self._name, [self._line]))
                self._line += 1
        yield from self._read_whole_rows(b"".join(held), is_last_block=True)

    def _read_whole_rows(self, data: bytes, *, is_last_block: bool) -> Generator[Block, None, bytes]:
        """Returns what is left over."""
        start = 0
        while start < len(data):
            block = self._next_block(data, start, is_last_block)
            if not block.nbytes:
                break
            yield block
            end = start + block.nbytes
            self._line += block.lines if isinstance(block, Unparsed) else _count_lines(data[start:end])
            start = end
        return data[start:]

    def _next_block(self, data: bytes, start: int, is_last_block: bool) -> Block:
        stop = line_end(data, start + 4 * limits.BLOCK_BYTES)
        lines, parser = data[start:stop], self._parser
        size = _well_quoted_size(lines, self._dialect) if len(lines) <= limits.ROW_BYTES else 0
        rest_must_wait = stop == len(data) and not is_last_block
        if size and (size == len(lines) or rest_must_wait):  # Then both parsers stop at `size`.
            parse = functools.partial(parser.well_quoted, lines, size, self._line)
            return Unparsed(parse, _count_lines(lines[:size]), size)
        rows = parser.with_arrow(lines, size, self._line)
        return rows or parser.with_python(data, start, stop, is_last_block, self._line)


class _Parser:
    """Each method takes the number of the line on which its rows start."""

    def __init__(self, sniffed: SniffedFile, dialect: Dialect, paths: Sequence[str] | None) -> None:
        self._name, self._encoding, self._dialect = sniffed.name, sniffed.encoding, dialect
        needed = needed_columns(sniffed.source, dialect.names, paths)
        self._columns = {name: dialect.names.index(name) for name in needed}
        # A map function wants Python's strings anyway. It is tried before the fork, when Arrow must start no thread.
        self._suits_arrow = paths is not None and not dialect.spaced and len(dialect.names) == dialect.width

    def well_quoted(self, data: bytes, size: int, line: int) -> RowBatch:
        return self.with_arrow(data, size, line) or self.with_python(data, 0, size, True, line)

    def with_arrow(self, data: bytes, size: int, line: int) -> RowBatch | None:
        """The rows in the first `size` bytes, which are well quoted, unless anything else about them is unusual."""
        import pyarrow.csv

        dialect = self._dialect
        if not self._suits_arrow or not size:
            return None
        if not is_utf8(data) or b"\0" in data or b"\x1a" in data or data.startswith(codecs.BOM_UTF8):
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
        columns = {name: table[name].combine_chunks() for name in self._columns}
        has_unread_columns = len(columns) < len(dialect.names)
        if has_unread_columns and np.logical_and.reduce(list(map(strings.is_blank, columns.values()))).any():
            return None  # Only the other cells tell whether that row is empty.
        locate = _LateLocator(self, data, size, line)
        return RowBatch(columns, len(table), locate, size, has_unread_columns=has_unread_columns)

    def with_python(self, data: bytes, start: int, stop: int, is_last_block: bool, line: int) -> RowBatch:
        parsed = self._parse(data, start, stop, is_last_block, line)
        names = self._dialect.names
        has_empty_row = not all(any(map(str.strip, row)) for row in parsed.rows)  # As spreadsheets save them.
        places = {name: names.index(name) for name in names} if has_empty_row else self._columns
        columns = {name: strings.from_strings([row[i] for row in parsed.rows]) for name, i in places.items()}
        rows = RowBatch(columns, len(parsed.rows), locator(self._name, parsed.lines), parsed.nbytes, parsed.faults)
        rows.has_unread_columns = len(columns) < len(names)
        return rows

    def _parse(self, data: bytes, start: int, stop: int, is_last_block: bool, line: int) -> _Parsed:
        """The whole rows that begin from `start` up to `stop`."""
        parsed = _Parsed()
        while start < stop:
            try:
                cells, end, fault = split_row(data, start, self._dialect, is_last_block=is_last_block)
            except Unfinished:
                break
            row = data[start:end]
            if fault := encoding_fault(row, self._encoding) or fault:
                parsed.faults[len(parsed.rows)] = fault
                cells = [""] * self._dialect.width
            if cells:
                parsed.rows.append(cells)
                parsed.lines.append(line)
            start = end
            line += _count_lines(row)
            parsed.nbytes += len(row)
        return parsed


@dataclass
class _LateLocator:
    """Arrow does not say on which lines its rows start, so Python parses them again if a message needs one."""

    parser: _Parser
    data: bytes
    size: int
    line: int

    @functools.cached_property
    def _locate(self) -> Callable[[int], str]:
        return self.parser.with_python(self.data, 0, self.size, True, self.line).locate

    def __call__(self, row: int) -> str:
        return self._locate(row)


def _well_quoted_size(data: bytes, dialect: Dialect) -> int:
    """The bytes of whole rows, if every quote opens a cell, closes one or is doubled; otherwise 0."""
    if dialect.quoted is False or b'"' not in data:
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
    return count_line_feeds(data) + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
