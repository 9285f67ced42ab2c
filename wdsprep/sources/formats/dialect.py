"""Working out a table's delimiter, header and quoting from its start."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources.column_paths import fold, match
from wdsprep.sources.formats.encodings import encoding_fault
from wdsprep.sources.formats.sniffing import Content
from wdsprep.sources.rows import BadRow

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NO_DELIMITER = "\x1f"  # The parsers insist on one.
_SAMPLE_ROWS, _MAX_TITLE_ROWS = 200, 20
_QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: list[str]  # Unique; a trailing column with no name is left out.
    width: int  # Cells in the header.
    skip: int  # Lines up to the end of the header.
    quoted: bool | None  # None: a TSV file whose start does not show it.
    spaced: bool  # Typed with a space after every delimiter.


@dataclass(frozen=True)
class _Reading:
    """The start of a file, as one delimiter splits it."""

    delimiter: str
    rows: list[tuple[list[str], int]]  # Cells, and the lines read so far.
    header: int = 0

    def agreement(self) -> float:
        """The share of the rows below that are as wide as the header."""
        widths = [len(cells) for cells, _ in self.rows[self.header + 1 :] if _filled(cells)]
        return widths.count(len(self.rows[self.header][0])) / len(widths) if widths else 1


def find_dialect(content: Content, lines: list[str], fields: Sequence[str] | None) -> Dialect | None:
    """None for a file with no header. `fields` are the columns that the header should have, where they are known."""
    source = content.source
    declared = _DELIMITERS.get(given := source.delimiter or content.file.delimiter or "", given.replace("\\t", "\t"))
    if declared and (len(declared) > 1 or not declared.isascii() or declared in '"\r\n\0'):
        raise RecipeError(f'delimiter is {declared!r}. Give one ASCII character, such as ";" or "\\t"')
    skip = 0
    if lines and (stated := _SEP_LINE.fullmatch(lines[0])) and stated[1].isascii() and stated[1] not in '"\r\0':
        declared, skip = declared or stated[1], 1
    # On a tie the first wins.
    delimiters = declared or ("\t,;|" if content.format == "tsv" else ",;\t|")
    readings = [_read(lines[skip:], delimiter, source.quoted) for delimiter in delimiters]
    if not (readings := [reading for reading in readings if any(_filled(cells) for cells, _ in reading.rows)]):
        return None
    reading = _by_names(readings, fields) or _by_shape(readings)
    cells, end = reading.rows[reading.header]
    if fault := encoding_fault("".join(cells).encode(errors="surrogateescape"), content.encoding):
        raise WdsprepError(f"{content.name}:{skip + end}: {fault}")
    delimiter = reading.delimiter
    if len(cells) == 1 and not declared:  # Nothing shows which marks its writer would have quoted.
        delimiter = "\t" if content.format == "tsv" else _NO_DELIMITER
    quoted = source.quoted
    if quoted is None:
        quoted = _tsv_is_quoted(lines[skip + end - 1 :], len(cells)) if delimiter == "\t" else True
    seconds = [row[1] for row, _ in reading.rows[reading.header + 1 :] if len(row) > 1 and row[1]]
    spaced = delimiter in ",;|" and bool(seconds) and all(cell.startswith(" ") for cell in cells[1:] + seconds)
    return Dialect(delimiter, _names(content, cells, fields), len(cells), skip + end, quoted, spaced)


def _read(lines: list[str], delimiter: str, quoted: bool | None) -> _Reading:
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL)
    rows = []
    with suppress(csv.Error):
        for cells in islice(reader, _SAMPLE_ROWS):
            rows.append((cells, reader.line_num))
    return _Reading(delimiter, rows)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_fields(cells: list[str], fields: Sequence[str]) -> bool:
    try:
        return all((found := match(field, cells)) and found[1] is None for field in fields)
    except BadRow:
        return True


def _only_titles_above(reading: _Reading) -> bool:
    """Otherwise the supposed header is a row of data that happens to hold the name."""
    *above, header = [cells for cells, _ in reading.rows[: reading.header + 1]]
    titles = [_filled(cells) for cells in above if _filled(cells) and not cells[0].startswith("#")]
    set_apart = bool(above) and not _filled(above[-1]) and len(titles) <= 5
    return set_apart or titles == [1] or all(filled < _filled(header) for filled in titles)


def _by_names(readings: list[_Reading], fields: Sequence[str] | None) -> _Reading | None:
    for index in range(_MAX_TITLE_ROWS + 1 if fields else 0):
        found = [
            replace(reading, header=index)
            for reading in readings
            if index < len(reading.rows) and _has_fields(reading.rows[index][0], fields or [])
        ]
        if found := list(filter(_only_titles_above, found)):
            return max(found, key=_Reading.agreement)
    return None


def _by_shape(readings: list[_Reading]) -> _Reading:
    """The header is the first row that is as wide as most rows and is not mostly empty."""
    firsts, tables = [], []
    for reading in readings:
        filled = [index for index, (cells, _) in enumerate(reading.rows) if _filled(cells)]
        while len(filled) > 1 and (cells := reading.rows[filled[0]][0])[0].startswith("#") and _filled(cells) == 1:
            del filled[0]  # A comment.
        firsts.append(replace(reading, header=filled[0]))
        width = Counter(len(reading.rows[index][0]) for index in filled).most_common(1)[0][0]
        for index in filled[:_MAX_TITLE_ROWS]:
            cells = reading.rows[index][0]
            # pandas leaves the first name empty.
            is_full = _filled(cells) > 1 or (_filled(cells) == 1 and not cells[0].strip() and len(cells) == 2)
            if is_full and (len(cells) == width or index == filled[0]):
                candidate = replace(reading, header=index)
                looks_like_names = all(len(cell) <= 40 and not cell.rstrip().endswith(".") for cell in cells)
                if index == filled[0] or (looks_like_names and candidate.agreement() > 0.9):
                    tables.append(candidate)
    tables = [table for table in tables if _only_titles_above(table)]
    if re.fullmatch(r"[a-z_]+", "|".join(firsts[0].rows[firsts[0].header][0])):  # One column's name, not a title.
        return firsts[0]
    return max(tables or firsts, key=lambda reading: (reading.agreement() > 0.5, -reading.header, reading.agreement()))


def _names(content: Content, cells: list[str], fields: Sequence[str] | None) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while not names[-1] and len(names) > 1:
        names.pop()
    used = {fold(field) for field in fields or []}
    unique: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        if name in unique and fold(name) in used:
            raise RecipeError(f"{content.name} has two columns named {name!r}. Rename one in its header")
        while name in unique:
            name = f"{name}_{number}"
        unique[name] = None
    return list(unique)


def _tsv_is_quoted(lines: list[str], width: int) -> bool | None:
    """Spreadsheets and Python quote a TSV cell as in CSV. Most other programs write " as it is."""
    text = "".join(lines)
    if '"' not in text:
        return None
    if text.startswith('"'):  # The header is quoted.
        return True
    # The sample can end inside a quoted cell.
    outside = re.sub(rf"(?<![^\t\r\n])(?:{_QUOTED_CELL}(?![^\t\r\n])|{_QUOTED_CELL[:-1]}\Z)", "", text)
    rows = [line.rstrip("\r\n").split("\t") for line in lines[1:] if line.strip()]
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
