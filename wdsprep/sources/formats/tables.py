"""CSV and TSV, read by Python's csv module in its strict mode."""

import csv
import io
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import cast

import numpy as np
import pyarrow as pa

from wdsprep.sources import limits, strings
from wdsprep.sources.formats.columnar import needed_columns
from wdsprep.sources.formats.lines import whole_lines, with_whole_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile, encoding_fault
from wdsprep.sources.formats.table_layout import Layout, find_layout
from wdsprep.sources.rows import BadRow, Locator, RowBatch, excerpt
from wdsprep.sources.types import Part

_HEAD_CHARS = 1 << 18  # The layout is found in so many.
_LONG_LINE = "\udc80\udc80 too long\n"  # Stands for a line over the limit. It is no UTF-8, so its row is a bad one.
Cells = list[str]


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.ROW_BYTES))
    reads = map(_decoded_lines, whole_lines(with_whole_line_ends(sniffed.utf8())))
    lines = _next_lines(reads, _HEAD_CHARS)
    if lines == [_LONG_LINE]:
        yield RowBatch.too_long(Locator(sniffed.name, [1]))
        return
    if (layout := find_layout(sniffed, lines, paths)) is None:
        return
    yield RowBatch.header(dict.fromkeys(layout.names, pa.large_string()))
    needed = needed_columns(sniffed.source, layout.names, paths)
    first_line, lines, has_ended = layout.header_lines + 1, lines[layout.header_lines :], False
    while True:
        rows, edges = _split_rows(lines, layout, has_ended)
        if rows:
            yield _batch(sniffed, layout, needed, lines, rows, edges, first_line)
        first_line, lines = first_line + edges[-1], lines[edges[-1] :]
        if has_ended:
            return
        more = _next_lines(reads, _count_chars(lines))  # At least as many again, so a long row is parsed seldom.
        lines, has_ended = lines + more, not more


def _decoded_lines(text: bytes | None) -> list[str]:
    if text is None:
        return [_LONG_LINE]
    decoded = text.decode(errors="surrogateescape").removesuffix("\x1a")  # Old Windows tools end a file with Ctrl-Z.
    return io.StringIO(decoded, newline="").readlines()  # `splitlines` would also split at form feeds and the like.


def _next_lines(reads: Iterator[list[str]], least_chars: int) -> list[str]:
    """Fewer, or none, only at the end of the file."""
    lines: list[str] = []
    for more in reads:
        lines += more
        least_chars -= _count_chars(more)
        if least_chars < 0:
            break
    return lines


def _count_chars(lines: list[str]) -> int:
    return sum(map(len, lines))


def _split_rows(lines: list[str], layout: Layout, has_ended: bool) -> tuple[list[Cells | BadRow], list[int]]:
    """The whole rows, and the index of the line at which each starts and the last one ends.

    After a faulty quote the row ends with its first line, so that the quote cannot swallow good rows.
    """
    rows: list[Cells | BadRow] = []
    edges = [0]
    while (start := edges[-1]) < len(lines):
        reader = csv.reader(
            map(lines.__getitem__, range(start, len(lines))),
            delimiter=layout.delimiter,
            quoting=csv.QUOTE_NONE if layout.quoted is False else csv.QUOTE_MINIMAL,
            skipinitialspace=layout.spaced,
            strict=True,
        )
        try:
            for cells in reader:
                end = start + reader.line_num
                if layout.quoted is None and '"' in lines[edges[-1]]:
                    rows.append(_unless_ambiguous(cells, lines[edges[-1] : end], layout))
                else:
                    rows.append(cells)
                edges.append(end)
        except csv.Error as error:
            if "end of data" not in str(error):
                problem = "closes mid-cell"
            elif _count_chars(lines[edges[-1] :]) > limits.ROW_BYTES:
                problem = f"is never closed, or {limits.TOO_LONG}"
            elif has_ended:
                problem = "is never closed, or the file is cut short"
            else:  # The row goes on in lines that are yet to be read.
                break
            rows.append(_with_faulty_quote(lines[edges[-1]], problem, layout))
            edges.append(edges[-1] + 1)
    return rows, edges


def _unless_ambiguous(cells: Cells, own_lines: list[str], layout: Layout) -> Cells | BadRow:
    """For a TSV file whose quotes may wrap cells, or be text."""
    if len(cells) != layout.width and own_lines[0].count("\t") + 1 == layout.width > 1:
        raise csv.Error("the quotes must be text")
    if len(own_lines) > 1 and all(line.count("\t") + 1 == layout.width > 1 for line in own_lines):
        return BadRow(
            f'a " here and one {len(own_lines) - 1} lines on could wrap one cell, or be text in separate rows. '
            "Add quoted: true or quoted: false to the source"
        )
    return cells


def _with_faulty_quote(line: str, problem: str, layout: Layout) -> Cells | BadRow:
    line = line.rstrip("\r\n")
    if layout.quoted is None and len(cells := line.split("\t")) == layout.width:
        return cells
    return BadRow(
        f'a " in {excerpt(line)} {problem}. Inside quotes, write "" for "; '
        "or, if this file's quotes are all just text, add quoted: false to the source"
    )


def _batch(
    sniffed: SniffedFile,
    layout: Layout,
    needed: list[str],
    lines: list[str],
    found: list[Cells | BadRow],
    edges: list[int],
    first_line: int,
) -> RowBatch:
    def column(name: str) -> pa.Array:
        return strings.from_strings(list(map(itemgetter(layout.names.index(name)), rows)))

    rows, starts, faults = _checked_rows(found, lines, edges, layout, sniffed.encoding)
    columns = {name: column(name) for name in needed}
    # Spreadsheets save rows without any value. Only with all its columns can such a row be counted as empty.
    maybe_empty = np.flatnonzero(strings.is_blank(columns[needed[0]])).tolist() if rows else []
    if any(not "".join(rows[row]).strip() for row in maybe_empty):
        columns = {name: column(name) for name in layout.names}
    locate = Locator(sniffed.name, starts, count_earlier=lambda: first_line)
    nbytes = _count_chars(lines[: edges[-1]])
    return RowBatch(columns, len(rows), locate, nbytes, faults, has_unread_columns=len(columns) < len(layout.names))


def _checked_rows(
    found: list[Cells | BadRow], lines: list[str], edges: list[int], layout: Layout, encoding: str
) -> tuple[list[Cells], list[int], dict[int, str]]:
    """The rows without the empty lines, the index of each one's first line, and the faults. A bad row is left blank."""
    has_bad_bytes = _bytes_fault(lines, encoding) is not None
    if not has_bad_bytes and BadRow not in map(type, found):
        rows = cast(list[Cells], found)
        if set(map(len, rows)) == {len(layout.names)}:  # The usual case is spared the loop below.
            return rows, edges[:-1], {}
    rows, starts, faults = [], [], {}
    for cells, start, end in zip(found, edges, edges[1:], strict=False):
        if has_bad_bytes and (fault := _bytes_fault(lines[start:end], encoding)):
            cells = BadRow(fault)
        if isinstance(cells, list) and len(cells) != len(layout.names):
            cells = _fitted(cells, layout)
        if isinstance(cells, BadRow):
            faults[len(rows)] = str(cells)
            cells = [""] * layout.width
        if cells:
            rows.append(cells)
            starts.append(start)
    return rows, starts, faults


def _bytes_fault(lines: list[str], encoding: str) -> str | None:
    if all(map(str.isascii, lines)):
        return None
    if _LONG_LINE in lines:
        return limits.TOO_LONG
    return encoding_fault("".join(lines).encode(errors="surrogateescape"), encoding)


def _fitted(cells: Cells, layout: Layout) -> Cells | BadRow:
    """A row may have empty cells beyond the named ones. An empty line gives no cells."""
    named = len(layout.names)
    if len(cells) >= named and not "".join(cells[named:]).strip():
        return cells
    if not "".join(cells).strip():
        return []
    fix = f'A cell that holds {layout.delimiter!r} or a line break needs " around it'
    if len(cells) == layout.width:
        fix = "Give each column a name; or, if the real header lies lower, list its names in the source's columns"
    row = excerpt(layout.delimiter.join(cells))
    return BadRow(f"the header has {named} columns and this row has {len(cells)}: {row}. {fix}")
