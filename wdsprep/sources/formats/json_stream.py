"""JSON that is not one value a line: an array of rows, or objects spread over lines. It is never held whole."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence

from wdsprep.errors import WdsprepError
from wdsprep.sources import limits
from wdsprep.sources.formats.encodings import encoding_fault
from wdsprep.sources.formats.json_lines import as_row, syntax_fault
from wdsprep.sources.formats.lines import unix_line_ends
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import BadRow, FoundRow, RowBatch, in_batches
from wdsprep.sources.types import Part

_SPACE = re.compile("[ \t\n\ufeff\x1a]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_LONGEST_TOKEN = 16  # An error this near the end of what is held may only mean that more must be read.


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    return in_batches(_Scanner(sniffed).rows(), sniffed.name)


class _Scanner:
    """Moves through the text, of which it holds little more than the current row."""

    def __init__(self, sniffed: SniffedFile) -> None:
        self._name, self._encoding = sniffed.name, sniffed.encoding
        self._chunks = codecs.iterdecode(unix_line_ends(sniffed.chunks()), "utf-8", "surrogateescape")
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._position, self._line = "", 0, 1

    def rows(self) -> Iterator[FoundRow]:
        while mark := self._peek():
            if mark != "[":
                yield self._next_row()
                continue
            self._position += 1
            while self._peek() != "]":
                if not self._peek():
                    raise self._error("the file ends before the array's closing ]. It is cut short; copy it again")
                yield self._next_row()
                if self._peek() == ",":
                    self._position += 1
                elif self._peek() not in ("]", ""):
                    raise self._error(f"this is not valid JSON: {self._peek()!r} follows a row, in place of , or ]")
            self._position += 1

    def _peek(self) -> str:
        """Go to the next character that is not a space. It is "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _next_row(self) -> FoundRow:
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
        text, line = self._text[self._position : end], self._line
        self._advance(end)
        if not text.isascii() and _UNDECODED.search(text):
            return BadRow(encoding_fault(text.encode(errors="surrogateescape"), self._encoding)), line, len(text)
        return as_row(value), line, len(text)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least double what is held, so that a long row is parsed only a few times."""
        held, more, length = len(self._text) - self._position, [], 0
        if held > limits.ROW_BYTES + _LONGEST_TOKEN:
            raise self._too_long()
        for chunk in self._chunks:
            more.append(chunk)
            length += len(chunk)
            if length >= min(held, limits.ROW_BYTES - held):
                break
        if more:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)

    def _too_long(self) -> WdsprepError:
        return self._error(f"{limits.TOO_LONG}. If one object wraps all the rows, save them as an array or as JSONL")

    def _error(self, problem: str) -> WdsprepError:
        return WdsprepError(f"{self._name}:{self._line}: {problem}")
