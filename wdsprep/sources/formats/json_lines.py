"""JSON with one value a line."""

import codecs
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from wdsprep.sources import limits
from wdsprep.sources.formats.json_columns import parse_columns
from wdsprep.sources.formats.lines import read_lines
from wdsprep.sources.formats.sniffed import SniffedFile, encoding_fault
from wdsprep.sources.rows import BadRow, Lines, Locator, Row, RowBatch, excerpt
from wdsprep.sources.types import Part

_OBJECTS = msgspec.json.Decoder(dict)
_REFUSED = (ValueError, RecursionError, msgspec.DecodeError)
_WORTH_ARROW_BYTES = 1 << 15
_MOST_REFUSALS = 3  # In a row. Lines that Arrow refuses are parsed twice, so a file of unlike rows soon goes without.


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[Lines]:
    return read_lines(sniffed, part)


def parse(sniffed: SniffedFile, batches: Iterator[Lines], paths: Sequence[str] | None) -> Iterator[RowBatch]:
    """With `paths`, Arrow parses the lines that are plain enough."""
    refusals = 0
    for text, locate in batches:
        if text is None:
            yield RowBatch.too_long(locate)
            continue
        rows = None
        if paths and len(text) >= _WORTH_ARROW_BYTES and refusals < _MOST_REFUSALS:
            rows = parse_columns(text, paths, locate)
            refusals = 0 if rows else refusals + 1
        yield rows or _parse_rows(text, locate, sniffed.encoding)


def _parse_rows(text: bytes, locate: Locator, encoding: str) -> RowBatch:
    lines = io.BytesIO(text).readlines()  # Several times as fast as `split`.
    with suppress(*_REFUSED):  # Unless each line is exactly one object.
        return RowBatch(list(map(_OBJECTS.decode, lines)), len(lines), locate, len(text))
    # Marks are left where files were joined, and old Windows tools end a file with Ctrl-Z.
    lines = [line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n") for line in lines]
    filled = [index for index, line in enumerate(lines) if line.strip(b" \t\x1a")]
    rows = [_decode(lines[index], encoding) for index in filled]
    return RowBatch.from_rows(rows, replace(locate, places=[locate.places[index] for index in filled]), len(text))


def _decode(line: bytes, encoding: str) -> Row | BadRow:
    try:
        return _OBJECTS.decode(line)
    except _REFUSED:
        if problem := encoding_fault(line, encoding):
            return BadRow(problem)
    try:
        return as_row(parse_json(line.decode()))
    except BadRow as fault:
        return BadRow(str(fault))  # Without its traceback, which would keep all the lines in memory.


def parse_json(text: str) -> Any:
    """Raises BadRow. What msgspec refuses goes to Python's json, which takes NaN and lone surrogates."""
    with suppress(*_REFUSED):
        return msgspec.json.decode(text)
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRow(limits.TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(syntax_fault(error)) from None


def syntax_fault(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number has over 4,300 digits"
    problem = "a second value on the line" if error.msg == "Extra data" else error.msg.removesuffix(" at").lower()
    near = error.doc[max(error.pos - 20, 0) : error.pos + 30]
    return f"this is not valid JSON: {problem.removesuffix(' starting')}, near {near!r}"


def as_row(value: Any) -> Row | BadRow:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    return BadRow(f'a row must be an object, as in {{"text": "..."}}, and this is {excerpt(value)}')
