"""A table's delimiter, header and quoting, from its first lines and the columns that the recipe names."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources.column_paths import folded, match_column
from wdsprep.sources.formats.sniffed import SniffedFile, encoding_fault
from wdsprep.sources.rows import BadRow

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
_SEP_LINE = re.compile(r'"?sep=([^"\r\0])"?[,;\t]*\s*', re.IGNORECASE)  # Excel's way to name the delimiter.
_NO_DELIMITER = "\x1f"  # csv insists on one.
_SAMPLE_ROWS, _MAX_TITLE_ROWS = 200, 20
_QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # Unique; a trailing column with no name is left out.
    width: int  # Cells in the header.
    header_lines: int  # Up to the end of the header, with any title above it.
    quoted: bool | None  # None: a TSV file whose start does not show it.
    spaced: bool  # Typed with a space after every delimiter.


class _Reading(NamedTuple):
    """The start of a file as one delimiter splits it, with one row taken for the header."""

    delimiter: str
    above: list[list[str]]
    header: list[str]
    below: list[list[str]]
    header_lines: int

    def agreement(self) -> float:
        """The share of the rows below that are as wide as the header."""
        widths = [len(cells) for cells in self.below if _count_filled(cells)]
        return widths.count(len(self.header)) / len(widths) if widths else 1

    def is_likely(self) -> bool:
        """Below titles, only if more rows agree with it than could be a table of one column above it."""
        titles = [cells for cells in self.above if _count_filled(cells) and not cells[0].startswith("#")]
        return not titles or (self.agreement() > 0.9 and len(self.below) >= len(titles))


def find_layout(sniffed: SniffedFile, lines: list[str], paths: Sequence[str] | None) -> Layout | None:
    """None for a file without a cell. `paths` are the columns that the header should have, where they are known."""
    source, declared = sniffed.source, _declared_delimiter(sniffed, lines)
    if lines and _SEP_LINE.fullmatch(lines[0]):
        lines = ["\n", *lines[1:]]
    delimiters = declared or ("\t,;|" if sniffed.format == "tsv" else ",;\t|")  # On a tie the first wins.
    readings = [each for delimiter in delimiters for each in _readings(lines, delimiter, source.quoted)]
    if not readings:
        return None
    if source.columns:
        table = _by_columns(sniffed, readings) or _without_header(sniffed, readings, bool(declared))
    else:
        table = _by_names(readings, paths or []) or _by_shape(readings)
    if fault := encoding_fault("".join(table.header).encode(errors="surrogateescape"), sniffed.encoding):
        raise WdsprepError(f"{sniffed.name}:{table.header_lines}: {fault}")
    delimiter, width, quoted = table.delimiter, len(table.header), source.quoted
    if width == 1 and not declared:  # Nothing shows which marks its writer would have quoted.
        delimiter = "\t" if sniffed.format == "tsv" else _NO_DELIMITER
    if quoted is None:
        has_quoted_header = table.header_lines and lines[table.header_lines - 1].startswith('"')
        quoted = delimiter != "\t" or bool(has_quoted_header) or _tsv_is_quoted(lines[table.header_lines :], width)
    spaced = delimiter in ",;|" and _is_spaced(table, has_own_header=not source.columns)
    return Layout(delimiter, _names(sniffed, table.header, paths), width, table.header_lines, quoted, spaced)


def _declared_delimiter(sniffed: SniffedFile, lines: list[str]) -> str:
    """That of the recipe, a dataset's card or a `sep=` line, or ""."""
    given = sniffed.source.delimiter or sniffed.file.delimiter or ""
    declared = _DELIMITERS.get(given, given.replace("\\t", "\t"))
    if declared and (len(declared) > 1 or not declared.isascii() or declared in '"\r\n\0'):
        raise RecipeError(f'delimiter is {declared!r}. Give one ASCII character, such as ";" or "\\t"')
    stated = _SEP_LINE.fullmatch(lines[0]) if lines else None
    return declared or (stated[1] if stated else "")


def _readings(lines: list[str], delimiter: str, quoted: bool | None) -> Iterator[_Reading]:
    """One for each row that has only titles and comments above it, and so may be the header."""
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL)
    rows: list[list[str]] = []
    line_counts, filled_rows = [], 0
    with suppress(csv.Error):
        for cells in reader:
            rows.append(cells)
            line_counts.append(reader.line_num)
            filled_rows += any(map(str.strip, cells))
            if filled_rows == _SAMPLE_ROWS:
                break
    titles: list[int] = []  # How many cells each fills.
    is_set_apart = False
    for number, cells in enumerate(rows):
        if len(titles) > _MAX_TITLE_ROWS:
            return
        filled = _count_filled(cells)
        if filled and (is_set_apart or titles == [1] or filled > max(titles, default=0)):
            yield _Reading(delimiter, rows[:number], cells, rows[number + 1 :], line_counts[number])
        if filled and not cells[0].startswith("#"):
            titles.append(filled)
        is_set_apart = not filled and len(titles) <= 5


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _by_names(readings: list[_Reading], names: Sequence[str]) -> _Reading | None:
    """The header is the first row that holds all the names."""
    holding = [each for each in readings if names and _holds(each.header, names)]
    return min(holding, key=lambda each: (len(each.above), -each.agreement()), default=None)


def _holds(cells: list[str], names: Sequence[str]) -> bool:
    try:
        matches = (match_column(name, cells) for name in names)
        return all(found and found.rest is None for found in matches)
    except BadRow:  # It has a column twice, which reading reports.
        return True


def _by_shape(readings: list[_Reading]) -> _Reading:
    """For a map, which names no column: the first row of several cells that the rows below it agree with."""
    uncommented = [each for each in readings if _count_filled(each.header) > 1 or not each.header[0].startswith("#")]
    first = (uncommented or readings)[0]
    if re.fullmatch(r"[a-z_]+", ",".join(first.header)):  # One column's name, and no title.
        return first
    tables = [each for each in uncommented if _names_several(each.header) and each.is_likely()]
    return min(tables, key=lambda each: (each.agreement() <= 0.5, len(each.above), -each.agreement()), default=first)


def _names_several(cells: list[str]) -> bool:
    is_from_pandas = len(cells) == 2 and not cells[0].strip()  # It leaves the first name empty.
    return _count_filled(cells) > 1 or is_from_pandas


def _without_header(sniffed: SniffedFile, readings: list[_Reading], is_declared: bool) -> _Reading:
    """All rows are data, and the delimiter is the one that gives most of them a cell for each of `columns`."""
    names = sniffed.source.columns or []
    firsts = {each.delimiter: each for each in reversed(readings)}
    tables = [
        _Reading(each.delimiter, [], names, [each.header, *each.below], len(each.above))
        for each in reversed(firsts.values())
    ]
    if len(names) == 1 and not is_declared:
        return tables[0]

    def fitting_rows(table: _Reading) -> int:
        return sum(len(cells) >= len(names) and not _count_filled(cells[len(names) :]) for cells in table.below)

    best = max(tables, key=fitting_rows)
    if not fitting_rows(best):
        raise _wrong_count(sniffed, max(len(table.below[0]) for table in tables))
    rivals = [table.delimiter for table in tables if fitting_rows(table) == fitting_rows(best)]
    if len(rivals) > 1 and (sniffed.format, best.delimiter) != ("tsv", "\t"):
        raise RecipeError(
            f"the rows of {sniffed.name} have {len(names)} cells whether they are split at "
            f"{' or at '.join(map(repr, rivals))}. Set delimiter"
        )
    return best


def _by_columns(sniffed: SniffedFile, readings: list[_Reading]) -> _Reading | None:
    """A row that holds the names in `columns` is the header, and must have just those, in that order."""
    names = sniffed.source.columns or []
    if len(names) == 1:  # Then what looks like a title is a row of data.
        readings = [each for each in readings if not any(map(_count_filled, each.above))]
    if (table := _by_names(readings, names)) is None:
        return None
    if _count_filled(table.header) != len(names):
        raise _wrong_count(sniffed, len(table.header))
    if list(map(folded, table.header[: len(names)])) != list(map(folded, names)):
        raise RecipeError(f"{sniffed.name} has a header, with the names of columns in another order. Remove columns")
    return table._replace(header=names)


def _wrong_count(sniffed: SniffedFile, width: int) -> RecipeError:
    return RecipeError(
        f"columns lists {len(sniffed.source.columns or [])} names, but the rows of {sniffed.name} have {width} cells. "
        "Name each of them, or set delimiter"
    )


def _is_spaced(table: _Reading, has_own_header: bool) -> bool:
    """Whether the header and the rows have a space after each delimiter. A cell that needed quotes may go without."""
    names = table.header[1:] if has_own_header else []
    needs_quotes = re.compile(f'["\r\n{table.delimiter}]').search
    cells = []
    for row in table.below:
        # After a space csv sees no quote, so of a row that has one only the second cell is sure to be a cell.
        cells += row[1:2] if has_own_header or '"' in "".join(row) else row[1:]
    telling = [cell for cell in cells if cell.startswith(" ") or (cell and not needs_quotes(cell))]
    return bool(telling) and all(cell.startswith(" ") for cell in names + telling)


def _names(sniffed: SniffedFile, cells: list[str], paths: Sequence[str] | None) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while not names[-1] and len(names) > 1:
        names.pop()
    used = {folded(path) for path in paths or []}
    unique: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        if name in unique and folded(name) in used:
            raise RecipeError(f"{sniffed.name} has two columns named {name!r}. Rename one in its header")
        while name in unique:
            name = f"{name}_{number}"
        unique[name] = None
    return list(unique)


def _tsv_is_quoted(lines: list[str], width: int) -> bool | None:
    """Spreadsheets and Python quote a TSV cell as in CSV. Most other programs write " as it is."""
    text = "".join(lines)
    if '"' not in text:
        return None
    # The sample can end inside a quoted cell.
    outside = re.sub(rf"(?<![^\t\r\n])(?:{_QUOTED_CELL}(?![^\t\r\n])|{_QUOTED_CELL[:-1]}\Z)", "", text)
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    if any(len(cells) != width for cells in rows):
        return None if '"' in outside else True
    if '"' in outside:
        return False
    with_quotes = [cell for cells in rows for cell in cells if '"' in cell]
    if any('""' in cell for cell in with_quotes):
        return True
    if not all(re.fullmatch(_QUOTED_CELL, cell) for cell in with_quotes):
        return True if width == 1 else None
    # Each is like "this". A writer that quotes does so for a reason, such as Excel's comma, or does so throughout.
    throughout = any(all(cell.startswith('"') for cell in column) for column in zip(*rows, strict=True))
    return throughout or all("," in cell or ";" in cell for cell in with_quotes)
