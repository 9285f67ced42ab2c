"""Splitting a table's rows into cells with Python's csv module, one row at a time."""

import csv
from collections.abc import Iterator

from wdsprep.sources import limits
from wdsprep.sources.formats.dialect import Dialect
from wdsprep.sources.formats.lines import line_end
from wdsprep.sources.rows import BadRow, excerpt


class Unfinished(Exception):
    """The row goes on in the next block."""


def split_row(data: bytes, start: int, dialect: Dialect, *, is_last_block: bool) -> tuple[list[str], int, str | None]:
    """The cells of the row at `start`, where it ends, and its fault. An empty line has no cells.

    After a faulty quote the row ends with its first line, so that the quote cannot swallow good rows.
    """
    end = line_end(data, start)
    line = data[start:end].decode(errors="surrogateescape").rstrip("\r\n")
    if line in ("", "\x1a"):  # Old Windows tools end a file with Ctrl-Z.
        return [], end, None
    cells = line.split(dialect.delimiter)
    if dialect.spaced:
        cells = [cell.lstrip(" ") for cell in cells]
    try:
        if dialect.quoted is not False and '"' in line:
            may_be_text = dialect.quoted is None and len(cells) == dialect.width
            try:
                unquoted, row_end = _unquote(data, start, dialect, is_last_block)
                if not may_be_text or len(unquoted) == dialect.width:
                    cells, end = unquoted, row_end
            except BadRow:
                if not may_be_text:
                    raise
            if may_be_text:
                _refuse_ambiguity(data[start:end].splitlines(), dialect.width)
        return _fitted(cells, dialect), end, None
    except BadRow as fault:
        return [], end, str(fault)


def _unquote(data: bytes, start: int, dialect: Dialect, is_last_block: bool) -> tuple[list[str], int]:
    end = start

    def pieces() -> Iterator[str]:
        """The reader asks for more only inside a quoted cell, which goes on at least to the next quote."""
        nonlocal end
        while True:
            quote = data.find(b'"', end)
            begin, end = end, line_end(data, quote) if quote >= 0 else len(data)
            if end - start > limits.ROW_BYTES + 2:
                raise BadRow(f'{limits.TOO_LONG}, or a " here is never closed')
            if quote < 0:
                raise refuse("is never closed, or the file is cut short") if is_last_block else Unfinished
            yield data[begin:end].decode(errors="surrogateescape")

    def refuse(problem: str) -> BadRow:
        line = data[start : line_end(data, start)].decode(errors="replace").rstrip()
        return BadRow(
            f'a " in {excerpt(line)} {problem}. Inside quotes, write "" for "; '
            "or, if this file's quotes are all just text, add quoted: false to the source"
        )

    try:
        cells = next(csv.reader(pieces(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True))
    except csv.Error:
        raise refuse("closes mid-cell") from None
    return cells, end


def _refuse_ambiguity(lines: list[bytes], width: int) -> None:
    if len(lines) > 1 and width > 1 and all(line.count(b"\t") + 1 == width for line in lines):
        raise BadRow(
            f'a " here and one {len(lines) - 1} lines on could wrap one cell, or be text in separate rows. '
            "Add quoted: true or quoted: false to the source"
        )


def _fitted(cells: list[str], dialect: Dialect) -> list[str]:
    named = len(dialect.names)
    if len(cells) >= named and not "".join(cells[named:]).strip():
        return cells
    if not "".join(cells).strip():
        return []
    raise BadRow(
        f"the header has {named} columns and this row has {len(cells)}: {excerpt(dialect.delimiter.join(cells))}. "
        f'A cell that holds {dialect.delimiter!r} or a line break needs " around it'
    )
