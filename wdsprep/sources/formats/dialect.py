"""Working out a table's delimiter, header and quoting from its start."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources.column_paths import folded, match_column
from wdsprep.sources.formats.encodings import encoding_fault
from wdsprep.sources.formats.sniffed import SniffedFile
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
    header_lines: int  # Up to the end of the header, with any title above it.
    quoted: bool | None  # None: a TSV file whose start does not show it.
    spaced: bool  # Typed with a space after every delimiter.


@dataclass(frozen=True)
class _Candidate:
    """The start of a file, as one delimiter splits it."""

    delimiter: str
    rows: list[list[str]]
    line_counts: list[int]  # For each row, the lines up to its end.
    header_row: int = 0  # The row that is taken for the header.

    @property
    def header(self) -> list[str]:
        return self.rows[self.header_row]

    def agreement(self) -> float:
        """The share of the rows below that are as wide as the header."""
        widths = [len(cells) for cells in self.rows[self.header_row + 1 :] if _count_filled(cells)]
        return widths.count(len(self.header)) / len(widths) if widths else 1


def find_dialect(sniffed: SniffedFile, lines: list[str], paths: Sequence[str] | None) -> Dialect | None:
    """None for a file with no header. `paths` are the columns that the header should have, where they are known."""
    source = sniffed.source
    declared, sep_lines = _declared_delimiter(sniffed, lines)
    delimiters = declared or ("\t,;|" if sniffed.format == "tsv" else ",;\t|")  # On a tie the first wins.
    candidates = [_split(lines[sep_lines:], delimiter, source.quoted) for delimiter in delimiters]
    candidates = [candidate for candidate in candidates if any(map(_count_filled, candidate.rows))]
    if not candidates:
        return None
    if source.columns:
        return _without_header(sniffed, candidates, lines[sep_lines:], sep_lines, bool(declared))
    table = (paths and _by_names(candidates, paths)) or _by_shape(candidates)
    header, header_lines = table.header, sep_lines + table.line_counts[table.header_row]
    if fault := encoding_fault("".join(header).encode(errors="surrogateescape"), sniffed.encoding):
        raise WdsprepError(f"{sniffed.name}:{header_lines}: {fault}")
    delimiter = table.delimiter
    if len(header) == 1 and not declared:  # Nothing shows which marks its writer would have quoted.
        delimiter = "\t" if sniffed.format == "tsv" else _NO_DELIMITER
    quoted = source.quoted
    if quoted is None:
        quoted = _tsv_is_quoted(lines[header_lines - 1 :], len(header)) if delimiter == "\t" else True
    second_cells = [cells[1] for cells in table.rows[table.header_row + 1 :] if len(cells) > 1 and cells[1]]
    all_spaced = bool(second_cells) and all(cell.startswith(" ") for cell in header[1:] + second_cells)
    spaced = all_spaced and delimiter in ",;|"
    return Dialect(delimiter, _names(sniffed, header, paths), len(header), header_lines, quoted, spaced)


def _without_header(
    sniffed: SniffedFile, candidates: list[_Candidate], lines: list[str], sep_lines: int, is_declared: bool
) -> Dialect:
    """The recipe's `columns` stand for the header. A file that starts with those very names has it after all."""
    names = list(sniffed.source.columns or [])
    if len(names) == 1 and not is_declared:  # As under a header of one column, commas are text.
        candidates = [_split(lines, "\t" if sniffed.format == "tsv" else _NO_DELIMITER, sniffed.source.quoted)]

    def fitting_rows(candidate: _Candidate) -> int:
        return sum(len(cells) >= len(names) and not _count_filled(cells[len(names) :]) for cells in candidate.rows)

    table = max(candidates, key=fitting_rows)
    rows = [cells for cells in table.rows if _count_filled(cells)]
    if not fitting_rows(table):
        widest = max(len(next(filter(_count_filled, candidate.rows))) for candidate in candidates)
        raise RecipeError(
            f"columns lists {len(names)} names, but the rows of {sniffed.name} have {widest} cells. "
            "Name each of them, or set delimiter"
        )
    rivals = [other.delimiter for other in candidates if fitting_rows(other) == fitting_rows(table)]
    if len(rivals) > 1 and (sniffed.format, table.delimiter) != ("tsv", "\t"):
        raise RecipeError(
            f"the rows of {sniffed.name} have {len(names)} cells whether they are split at "
            f"{' or at '.join(map(repr, rivals))}. Set delimiter"
        )
    first_cells, folded_names = [folded(cell) for cell in rows[0]], [folded(name) for name in names]
    has_header = first_cells == folded_names
    if not has_header and sorted(first_cells) == sorted(folded_names):
        raise RecipeError(f"{sniffed.name} has a header, with the names of columns in another order. Remove columns")
    header_lines = table.line_counts[table.rows.index(rows[0])] if has_header else 0
    quoted = sniffed.source.quoted
    if quoted is None:
        quoted = _tsv_is_quoted(["\n", *lines], len(names)) if table.delimiter == "\t" else True
    later_cells = [cell for cells in rows for cell in cells[1:] if cell]
    spaced = table.delimiter in ",;|" and bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    return Dialect(table.delimiter, names, len(names), sep_lines + header_lines, quoted, spaced)


def _declared_delimiter(sniffed: SniffedFile, lines: list[str]) -> tuple[str, int]:
    """The delimiter that the recipe, a card or Excel's `sep=` line gives, or ""; and the number of such lines."""
    given = sniffed.source.delimiter or sniffed.file.delimiter or ""
    declared = _DELIMITERS.get(given, given.replace("\\t", "\t"))
    if declared and (len(declared) > 1 or not declared.isascii() or declared in '"\r\n\0'):
        raise RecipeError(f'delimiter is {declared!r}. Give one ASCII character, such as ";" or "\\t"')
    stated = _SEP_LINE.fullmatch(lines[0]) if lines else None
    if stated and stated[1].isascii() and stated[1] not in '"\r\0':
        return declared or stated[1], 1
    return declared, 0


def _split(lines: list[str], delimiter: str, quoted: bool | None) -> _Candidate:
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL)
    candidate = _Candidate(delimiter, [], [])
    with suppress(csv.Error):
        for cells in islice(reader, _SAMPLE_ROWS):
            candidate.rows.append(cells)
            candidate.line_counts.append(reader.line_num)
    return candidate


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_columns(cells: list[str], paths: Sequence[str]) -> bool:
    try:
        matches = (match_column(path, cells) for path in paths)
        return all(found and found.rest is None for found in matches)
    except BadRow:  # It has a column twice, which reading reports.
        return True


def _only_titles_above(candidate: _Candidate) -> bool:
    """Otherwise the supposed header is a row of data that happens to hold the name."""
    above = candidate.rows[: candidate.header_row]
    titles = [_count_filled(cells) for cells in above if _count_filled(cells) and not cells[0].startswith("#")]
    set_apart = bool(above) and not _count_filled(above[-1]) and len(titles) <= 5
    return set_apart or titles == [1] or all(filled < _count_filled(candidate.header) for filled in titles)


def _by_names(candidates: list[_Candidate], paths: Sequence[str]) -> _Candidate | None:
    """The header is the first row that has the wanted columns."""
    for row in range(_MAX_TITLE_ROWS + 1):
        tables = [replace(candidate, header_row=row) for candidate in candidates if row < len(candidate.rows)]
        tables = [table for table in tables if _has_columns(table.header, paths) and _only_titles_above(table)]
        if tables:
            return max(tables, key=_Candidate.agreement)
    return None


def _by_shape(candidates: list[_Candidate]) -> _Candidate:
    """The header is the first row that is as wide as most rows and is not mostly empty."""
    firsts, tables = [], []  # Each candidate with its first row for the header; and all likely choices.
    for candidate in candidates:
        choices = [replace(candidate, header_row=row) for row in range(len(candidate.rows))]
        filled = [table for table in choices if _count_filled(table.header)]
        while len(filled) > 1 and filled[0].header[0].startswith("#") and _count_filled(filled[0].header) == 1:
            del filled[0]  # A comment.
        firsts.append(filled[0])
        usual_width = Counter(len(table.header) for table in filled).most_common(1)[0][0]
        for table in filled[:_MAX_TITLE_ROWS]:
            cells = table.header
            is_from_pandas = len(cells) == 2 and not cells[0].strip()  # It leaves the first name empty.
            is_full = _count_filled(cells) > 1 or is_from_pandas
            looks_like_names = all(len(cell) <= 40 and not cell.rstrip().endswith(".") for cell in cells)
            fits_the_rest = len(cells) == usual_width and looks_like_names and table.agreement() > 0.9
            if is_full and (table is filled[0] or fits_the_rest) and _only_titles_above(table):
                tables.append(table)
    if re.fullmatch(r"[a-z_]+", "|".join(firsts[0].header)):  # One column's name, not a title.
        return firsts[0]
    return max(tables or firsts, key=lambda table: (table.agreement() > 0.5, -table.header_row, table.agreement()))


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
