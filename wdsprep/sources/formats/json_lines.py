"""JSON with one value a line."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from wdsprep.sources import limits
from wdsprep.sources.formats.encodings import encoding_fault
from wdsprep.sources.formats.lines import PartText
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import BadRow, Row, RowBatch, excerpt
from wdsprep.sources.types import Part

# Arrow's reader is quicker, but it fixes one type for each column and differs from Python's json on what is valid.
_OBJECTS = msgspec.json.Decoder(dict)
_REFUSED = (ValueError, RecursionError, msgspec.DecodeError)


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    text, first_line = PartText(sniffed, part), 0
    for block in text.blocks():
        if block is None:
            yield RowBatch.too_long(text.locator(first_line, [0]))
            first_line += 1
        elif objects := _all_at_once(block):
            yield RowBatch(objects, len(objects), text.locator(first_line, range(len(objects))), len(block))
            first_line += len(objects)
        else:
            # Marks are left where files were joined, and old Windows tools end a file with Ctrl-Z.
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in block.removesuffix(b"\n").split(b"\n")]
            filled = [number for number, line in enumerate(lines) if line.strip(b" \t\x1a")]
            rows = [_decode(lines[number], sniffed.encoding) for number in filled]
            yield RowBatch.from_rows(rows, text.locator(first_line, filled), len(block))
            first_line += len(lines)


def _all_at_once(block: bytes) -> list[Row] | None:
    """None unless each line is exactly one object."""
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data[:-1] == ord("\n"))
    # Outside a string, no value holds "}{", so none spans such a line end; and the count shows that no line has two.
    if not ((data[ends - 1] == ord("}")) & (data[ends + 1] == ord("{"))).all() or data[0] != ord("{"):
        return None
    try:
        rows = _OBJECTS.decode_lines(block)
    except _REFUSED:
        return None
    return rows if len(rows) == len(ends) + 1 else None


def _decode(line: bytes, encoding: str) -> Row | BadRow:
    try:
        return _OBJECTS.decode(line)
    except _REFUSED:
        if problem := encoding_fault(line, encoding):
            return BadRow(problem)
    try:
        return as_row(parse_json(line.decode()))
    except BadRow as fault:
        return BadRow(str(fault))  # Without its traceback, which would keep the whole block in memory.


def parse_json(text: str) -> Any:
    """Raises BadRow. Unlike msgspec it takes NaN, which Python writes, and lone surrogates."""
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
