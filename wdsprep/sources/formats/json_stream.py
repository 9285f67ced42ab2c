"""JSON that is not one value a line: an array of rows, bare or in an object, or objects spread over lines.

It is never held whole.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from wdsprep.errors import WdsprepError
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.sources import limits
from wdsprep.sources.column_paths import match_column
from wdsprep.sources.formats.json_lines import as_row, syntax_fault
from wdsprep.sources.formats.lines import unix_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile, encoding_fault
from wdsprep.sources.rows import BadRow, FoundRow, Row, RowBatch, in_batches
from wdsprep.sources.types import Part

_SPACE = re.compile("[ \t\n\ufeff\x1a]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_ITEMS_IN_OUTLINE = 16
_LONGEST_TOKEN = 16  # An error this near the end of what is held may only mean that more must be read.


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    key = _key_of_rows(sniffed, paths) if paths else None
    scanner = _Scanner(sniffed)
    return in_batches(scanner.rows() if key is None else scanner.rows_under(key), sniffed.name)


def _key_of_rows(sniffed: SniffedFile, paths: Sequence[str]) -> str | None:
    """If the file is one object around one list of rows, which have more of the recipe's columns than it has itself."""
    outline = _Scanner(sniffed).outline()
    lists = {key: value for key, value in outline.items() if isinstance(value, list)}
    rows_by_key = {key: rows for key, rows in lists.items() if rows and isinstance(rows[0], dict)}
    if len(rows_by_key) != 1:
        return None

    def columns_in(row: Any) -> int:
        with suppress(BadRow):
            return sum(match_column(path, row) is not None for path in paths) if isinstance(row, dict) else 0
        return 0

    ((key, rows),) = rows_by_key.items()
    in_rows, in_object = max(map(columns_in, rows)), columns_in(outline)
    if in_rows == in_object > 0:
        problem = (
            f"{sniffed.name} is read as one row, but the items of its list {key!r} have the recipe's columns too. "
            "If those are the rows, save that list alone."
        )
        stop_unless_allowed(sniffed.source.allow, ("one_row", problem))
    return key if in_rows > in_object else None


class _Scanner:
    """Moves through the text, of which it holds little more than the current row."""

    def __init__(self, sniffed: SniffedFile) -> None:
        self._name, self._encoding = sniffed.name, sniffed.encoding
        self._reads = codecs.iterdecode(unix_line_ends(sniffed.utf8()), "utf-8", "surrogateescape")
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._position, self._line = "", 0, 1

    def rows(self) -> Iterator[FoundRow]:
        while mark := self._peek():
            if mark == "[":
                yield from (self._next_row() for _ in self._items("]"))
            else:
                yield self._next_row()

    def rows_under(self, wanted: str) -> Iterator[FoundRow]:
        for key in self._keys():
            if key == wanted and self._peek() == "[":
                yield from (self._next_row() for _ in self._items("]"))
            else:
                self._shortened_value()

    def outline(self) -> Row:
        """The file's one object, with only the first few items of each list. Empty if the file is anything else."""
        if self._peek() != "{":
            return {}
        outline = {key: self._shortened_value() for key in self._keys()}
        return {} if self._peek() else outline

    def _shortened_value(self) -> Any:
        if self._peek() != "[":
            return self._next_value()[0]
        first: list[Any] = []
        for _ in self._items("]"):
            item = self._next_value()[0]
            if len(first) < _ITEMS_IN_OUTLINE:
                first.append(item)
        return first

    def _keys(self) -> Iterator[str]:
        """Of the object that starts here. The caller takes each one's value."""
        self._peek()
        for _ in self._items("}"):
            key = self._next_value()[0]
            if not isinstance(key, str) or self._peek() != ":":
                raise self._error("this is not valid JSON: a key in double quotes and a colon must come here")
            self._position += 1
            self._peek()
            yield key

    def _items(self, closing: str) -> Iterator[None]:
        """Stops at each item of the array or object that starts here, for the caller to take."""
        self._position += 1
        while self._peek() != closing:
            if not self._peek():
                kind = "array" if closing == "]" else "object"
                raise self._error(
                    f"the file ends before the {kind}'s closing {closing}. It is cut short; copy it again"
                )
            yield
            if self._peek() == ",":
                self._position += 1
            elif self._peek() not in (closing, ""):
                raise self._error(f"this is not valid JSON: {self._peek()!r} follows a row, in place of , or {closing}")
        self._position += 1

    def _peek(self) -> str:
        """Go to the next character that is not a space. It is "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _next_row(self) -> FoundRow:
        line = self._line
        value, text = self._next_value()
        if not text.isascii() and _UNDECODED.search(text):
            return BadRow(encoding_fault(text.encode(errors="surrogateescape"), self._encoding)), line, len(text)
        return as_row(value), line, len(text)

    def _next_value(self) -> tuple[Any, str]:
        """With its text."""
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except RecursionError:
                raise self._error(limits.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if unfinished and self._read_more():
                    continue
                self._advance(error.pos)
                fix = "The file is cut short; copy it again" if unfinished else "Mend it"
                raise self._error(f"{syntax_fault(error)}. {fix}") from None
            except ValueError as error:
                raise self._error(syntax_fault(error)) from None
            if end - self._position > limits.ROW_BYTES:
                raise self._too_long()
            if end <= len(self._text) - _LONGEST_TOKEN or not self._read_more():  # A number may go on.
                break
        text = self._text[self._position : end]
        self._advance(end)
        return value, text

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least double what is held, so that a long row is parsed only a few times."""
        held, more, length = len(self._text) - self._position, [], 0
        if held > limits.ROW_BYTES + _LONGEST_TOKEN:
            raise self._too_long()
        for text in self._reads:
            more.append(text)
            length += len(text)
            if length >= min(held, limits.ROW_BYTES - held):
                break
        if more:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)

    def _too_long(self) -> WdsprepError:
        return self._error(f"{limits.TOO_LONG}. If one object wraps all the rows, save them as an array or as JSONL")

    def _error(self, problem: str) -> WdsprepError:
        return WdsprepError(f"{self._name}:{self._line}: {problem}")
