"""CSV and TSV. Python's csv module defines the result, and Arrow reads the blocks on which the two must agree."""

import codecs
import csv
import functools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from wdsprep.sources import arrays, limits
from wdsprep.sources.formats.cells import Unfinished, split_row
from wdsprep.sources.formats.columnar import needed_columns
from wdsprep.sources.formats.dialect import Dialect, find_dialect
from wdsprep.sources.formats.encodings import encoding_fault, is_utf8
from wdsprep.sources.formats.lines import line_blocks, line_end, whole_line_ends
from wdsprep.sources.formats.sniffing import Content
from wdsprep.sources.rows import Rows

_HEAD_BYTES = 1 << 18
_QUOTE, _CR, _LF = b'"\r\n'


def read(content: Content, fields: Sequence[str] | None, survey: bool) -> Iterator[Rows]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.ROW_BYTES))
    blocks = line_blocks(whole_line_ends(content.chunks()))
    head: list[bytes | None] = []
    for block in blocks:
        head.append(block)
        if block is None or sum(map(len, filter(None, head))) > _HEAD_BYTES:
            break
    start = b"".join(filter(None, head))
    lines = start[: line_end(start, _HEAD_BYTES)].splitlines(keepends=True)
    dialect = find_dialect(content, [line.decode(errors="surrogateescape") for line in lines], fields)
    if dialect is None:
        if None in head:
            yield Rows([{}], 1, lambda _: f"{content.name}:1", faults={0: limits.TOO_LONG})
    elif survey:
        yield Rows(dict.fromkeys(dialect.names, arrays.from_bytes([])), 0, str)
    else:
        body = start[sum(map(len, lines[: dialect.skip])) :]
        rest = chain([body], [None] * head.count(None), blocks)
        yield from _Table(content, dialect, fields).read(rest)


@dataclass
class _Parsed:
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # On which each row starts.
    faults: dict[int, str] = field(default_factory=dict)
    size: int = 0  # Bytes used. What follows is the start of a row that goes on in the next block.


class _Table:
    def __init__(self, content: Content, dialect: Dialect, fields: Sequence[str] | None) -> None:
        self._content, self._dialect = content, dialect
        self._columns = {name: dialect.names.index(name) for name in needed_columns(dialect.names, fields)}
        # A map function wants Python's strings anyway. It is tried before the fork, when Arrow must start no thread.
        self._with_arrow = fields is not None and not dialect.spaced and len(dialect.names) == dialect.width
        self._line = dialect.skip + 1

    def read(self, blocks: Iterator[bytes | None]) -> Iterator[Rows]:
        held: list[bytes] = []
        size = wanted = 0
        for block in blocks:
            held.append(block or b"")
            size += len(held[-1])
            if block is None or size >= wanted:
                held = [(yield from self._read_whole_rows(b"".join(held), last=block is None))]
                size = len(held[0])
                wanted = min(2 * size, limits.ROW_BYTES + 3)  # So a long row is parsed only a few times.
            if block is None:
                yield self._too_long(f"{self._content.name}:{self._line}")
                self._line += 1
        yield from self._read_whole_rows(b"".join(held), last=True)

    def _read_whole_rows(self, data: bytes, *, last: bool) -> Generator[Rows, None, bytes]:
        """Returns what is left over."""
        start = 0
        while start < len(data):
            stop = line_end(data, start + 4 * limits.BLOCK_BYTES)
            rows = self._read_clean(data[start:stop]) or self._read_carefully(data, start, stop, last)
            if not rows.size:
                break
            yield rows
            self._line += _count_lines(data[start : start + rows.size])
            start += rows.size
        return data[start:]

    def _too_long(self, place: str) -> Rows:
        return Rows(dict.fromkeys(self._columns, arrays.from_bytes([b""])), 1, lambda _: place, 0, {0: limits.TOO_LONG})

    def _read_clean(self, data: bytes) -> Rows | None:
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
        first, lines = self._line, functools.cache(lambda: self._parse(data, 0, size, last=True).lines)
        columns = {name: table[name].combine_chunks() for name in self._columns}
        return Rows(columns, len(table), lambda row: f"{self._content.name}:{first + lines()[row]}", size)

    def _read_carefully(self, data: bytes, start: int, stop: int, last: bool) -> Rows:
        parsed, first = self._parse(data, start, stop, last), self._line
        columns = {name: arrays.from_strings([row[i] for row in parsed.rows]) for name, i in self._columns.items()}
        name, lines = self._content.name, parsed.lines
        return Rows(columns, len(lines), lambda row: f"{name}:{first + lines[row]}", parsed.size, parsed.faults)

    def _parse(self, data: bytes, start: int, stop: int, last: bool) -> _Parsed:
        """The whole rows that begin from `start` up to `stop`."""
        parsed, line = _Parsed(), 0
        while start < stop:
            try:
                cells, end, fault = split_row(data, start, self._dialect, last=last)
            except Unfinished:
                break
            row = data[start:end]
            if fault := encoding_fault(row, self._content.encoding) or fault:
                parsed.faults[len(parsed.rows)] = fault
                cells = [""] * self._dialect.width
            if cells:
                parsed.rows.append(cells)
                parsed.lines.append(line)
            start, line, parsed.size = end, line + _count_lines(row), parsed.size + len(row)
        return parsed


def _well_quoted_size(data: bytes, dialect: Dialect) -> int:
    """The bytes of whole rows, if every quote opens a cell, closes one or is doubled; otherwise 0."""
    if b'"' not in data:
        return len(data)
    if dialect.quoted is None:
        return 0
    padded = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    quotes = np.flatnonzero(padded == _QUOTE)
    neighbours = np.concatenate([padded[quotes[0::2] - 1], padded[quotes[1::2] + 1]])
    if not np.isin(neighbours, [_QUOTE, _CR, _LF, ord(dialect.delimiter)]).all():
        return 0
    if len(quotes) % 2 == 0:
        return len(data)
    ends = np.flatnonzero((padded == _LF) | (padded == _CR))
    return int(ends[np.searchsorted(quotes, ends) % 2 == 0][-1])


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
