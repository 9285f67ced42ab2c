"""CSV and TSV. Python's csv module defines the result, and Arrow reads the blocks on which the two must agree."""

import codecs
import csv
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from wdsprep.sources import arrays, limits
from wdsprep.sources.encodings import encoding_fault, is_utf8
from wdsprep.sources.formats.columnar import needed_columns
from wdsprep.sources.formats.dialect import Dialect, find_dialect
from wdsprep.sources.formats.lines import LINE_END, line_blocks, whole_line_ends
from wdsprep.sources.rows import BadRow, Rows, excerpt
from wdsprep.sources.sniffing import Content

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
    line_end = LINE_END.search(start, _HEAD_BYTES)
    lines = start[: line_end.end() if line_end else None].splitlines(keepends=True)
    dialect = find_dialect(content, [line.decode(errors="surrogateescape") for line in lines], fields)
    if dialect is None:
        if None in head:
            yield Rows([{}], 1, lambda _: f"{content.name}:1", faults={0: limits.TOO_LONG})
    elif survey:
        yield Rows(dict.fromkeys(dialect.names, arrays.from_bytes([])), 0, str)
    else:
        body = start[sum(map(len, lines[: dialect.skip])) :]
        rest = chain([body], [None] * head.count(None), blocks)
        yield from _Table(content, dialect, needed_columns(dialect.names, fields)).read(rest)


@dataclass
class _Parsed:
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # On which each row starts.
    faults: dict[int, str] = field(default_factory=dict)
    size: int = 0  # Bytes used. What follows is the start of a row that goes on in the next block.


class _Table:
    def __init__(self, content: Content, dialect: Dialect, columns: list[str]) -> None:
        self._content, self._dialect = content, dialect
        self._columns = {name: dialect.names.index(name) for name in columns}
        self._line = dialect.skip + 1

    def read(self, blocks: Iterator[bytes | None]) -> Iterator[Rows]:
        held, unfinished = b"", 0
        for block in blocks:
            held += block or b""
            if block is None or len(held) >= 2 * unfinished:  # So a long row is parsed only a few times.
                rows = (block and self._read_clean(held)) or self._read_carefully(held, last=block is None)
                yield rows
                self._line += _count_lines(held[: rows.size])
                held = held[rows.size :]
                unfinished = len(held)
            if block is None:
                place = f"{self._content.name}:{self._line}"
                yield self._too_long(place)
                self._line += 1
        yield self._read_carefully(held, last=True)

    def _too_long(self, place: str) -> Rows:
        return Rows(dict.fromkeys(self._columns, arrays.from_bytes([b""])), 1, lambda _: place, 0, {0: limits.TOO_LONG})

    def _read_clean(self, data: bytes) -> Rows | None:
        """The whole rows at the start of `data`, unless anything about them is unusual."""
        import pyarrow.csv

        dialect = self._dialect
        if dialect.spaced or len(dialect.names) < dialect.width or len(data) > limits.ROW_BYTES:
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
        first, lines = self._line, functools.cache(lambda: self._parse(data[:size], last=True).lines)
        columns = {name: table[name].combine_chunks() for name in self._columns}
        return Rows(columns, len(table), lambda row: f"{self._content.name}:{first + lines()[row]}", size)

    def _read_carefully(self, data: bytes, *, last: bool) -> Rows:
        parsed, first = self._parse(data, last=last), self._line
        columns = {name: arrays.from_strings([row[i] for row in parsed.rows]) for name, i in self._columns.items()}
        lines = parsed.lines
        return Rows(
            columns, len(lines), lambda row: f"{self._content.name}:{first + lines[row]}", parsed.size, parsed.faults
        )

    def _parse(self, data: bytes, *, last: bool) -> _Parsed:
        stored = data.splitlines(keepends=True)
        lines = [line.decode(errors="surrogateescape") for line in stored]
        valid, parsed, start = is_utf8(data), _Parsed(), 0
        while start < len(lines):
            cells, count, fault = self._split(lines, start, last)
            if not count:
                break
            size = sum(map(len, stored[start : start + count]))
            if not valid:
                fault = encoding_fault(b"".join(stored[start : start + count]), self._content.encoding) or fault
            if fault:
                parsed.faults[len(parsed.rows)] = fault
                cells = [""] * self._dialect.width
            if cells:
                parsed.rows.append(cells)
                parsed.lines.append(start)
            start, parsed.size = start + count, parsed.size + size
        return parsed

    def _split(self, lines: list[str], start: int, last: bool) -> tuple[list[str], int, str | None]:
        """The cells of the row that starts at a line, the lines that it takes (0: not all here), and its fault."""
        dialect = self._dialect
        as_typed = lines[start].rstrip("\r\n").split(dialect.delimiter)
        if dialect.spaced:
            as_typed = [cell.lstrip(" ") for cell in as_typed]
        cells, count = as_typed, 1
        try:
            if dialect.quoted is not False and '"' in lines[start]:
                try:
                    cells, count = _unquote(lines, start, dialect, last)
                except BadRow:
                    if dialect.quoted or len(as_typed) != dialect.width:
                        raise
            if dialect.quoted is None and count > 1 and self._could_be_rows(lines[start : start + count]):
                raise BadRow(
                    f'a " here and one {count - 1} lines on could wrap one cell, or be text in separate rows. '
                    "Add quoted: true or quoted: false to the source"
                )
            if dialect.quoted is None and count and len(cells) != dialect.width == len(as_typed):
                cells, count = as_typed, 1
            is_empty_line = lines[start] == "\x1a" or not lines[start].strip("\r\n")  # Old tools end with Ctrl-Z.
            return [] if is_empty_line or not count else self._fitted(cells), count, None
        except BadRow as fault:
            return [], count, str(fault)

    def _could_be_rows(self, lines: list[str]) -> bool:
        return self._dialect.width > 1 and all(line.count("\t") + 1 == self._dialect.width for line in lines)

    def _fitted(self, cells: list[str]) -> list[str]:
        """No cells, for what is not a row."""
        named = len(self._dialect.names)
        if len(cells) >= named and not "".join(cells[named:]).strip():
            return cells
        if not "".join(cells).strip():
            return []
        delimiter = self._dialect.delimiter
        raise BadRow(
            f"the header has {named} columns and this row has {len(cells)}: {excerpt(delimiter.join(cells))}. "
            f'A cell that holds {delimiter!r} or a line break needs " around it'
        )


def _unquote(lines: list[str], start: int, dialect: Dialect, last: bool) -> tuple[list[str], int]:
    def following() -> Iterator[str]:
        length = 0
        for number in range(start, len(lines)):
            if (length := length + len(lines[number])) > limits.ROW_BYTES + 2:
                raise BadRow(f'{limits.TOO_LONG}, or a " here is never closed')
            yield lines[number]

    reader = csv.reader(following(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error as error:
        if "end of data" in str(error) and not last:
            return [], 0
        problem = "is never closed, or the file is cut short" if "end of data" in str(error) else "closes mid-cell"
        raise BadRow(
            f'a " in {excerpt(lines[start].rstrip())} {problem}. Inside quotes, write "" for "; '
            "or, if this file's quotes are all just text, add quoted: false to the source"
        ) from None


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
