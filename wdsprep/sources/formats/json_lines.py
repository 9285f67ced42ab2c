"""JSON with one value a line."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from wdsprep.sources import limits
from wdsprep.sources.formats.encodings import encoding_fault
from wdsprep.sources.formats.lines import Stretch, line_blocks, unix_line_ends
from wdsprep.sources.formats.sniffing import Content
from wdsprep.sources.rows import BadRow, Record, Rows, excerpt
from wdsprep.sources.types import Part

# Arrow's reader is quicker, but it fixes one type for each column and differs from Python's json on what is valid.
_OBJECTS = msgspec.json.Decoder(dict)
_REFUSED = (ValueError, RecursionError, msgspec.DecodeError)


def read(content: Content, part: Part) -> Iterator[Rows]:
    stretch, first = Stretch(content, part), 0
    for block in line_blocks(unix_line_ends(stretch.chunks())):
        if block is None:
            yield Rows([{}], 1, stretch.locator(first, [0]), limits.ROW_BYTES, {0: limits.TOO_LONG})
            first += 1
            continue
        if records := _all_at_once(block):
            yield Rows(records, len(records), stretch.locator(first, range(len(records))), len(block))
            first += len(records)
        else:
            lines = block.removesuffix(b"\n").split(b"\n")
            records, numbers, faults = _one_by_one(lines, content.encoding)
            yield Rows(records, len(records), stretch.locator(first, numbers), len(block), faults)
            first += len(lines)


def _all_at_once(block: bytes) -> list[Record] | None:
    """None unless each line is exactly one object."""
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data[:-1] == ord("\n"))
    # Outside a string, no value holds "}{", so none spans such a line end; and the count shows that no line has two.
    if not ((data[ends - 1] == ord("}")) & (data[ends + 1] == ord("{"))).all() or data[0] != ord("{"):
        return None
    try:
        records = _OBJECTS.decode_lines(block)
    except _REFUSED:
        return None
    return records if len(records) == len(ends) + 1 else None


def _one_by_one(lines: list[bytes], encoding: str) -> tuple[list[Record], list[int], dict[int, str]]:
    records: list[Record] = []
    numbers, faults = [], {}
    for number, line in enumerate(lines):
        line = line.removeprefix(codecs.BOM_UTF8)  # Left where files were joined.
        if line.strip(b" \t\x1a"):  # Old Windows tools end a file with Ctrl-Z.
            numbers.append(number)
            try:
                records.append(_decode(line, encoding))
            except BadRow as fault:
                faults[len(records)] = str(fault)
                records.append({})
    return records, numbers, faults


def _decode(line: bytes, encoding: str) -> Record:
    try:
        return _OBJECTS.decode(line)
    except _REFUSED:
        if fault := encoding_fault(line, encoding):
            raise BadRow(fault) from None
    try:
        return as_record(json.loads(line.decode()))  # It also takes NaN, which Python writes, and lone surrogates.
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


def as_record(value: Any) -> Record:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    raise BadRow(f'a row must be an object, as in {{"text": "..."}}, and this is {excerpt(value)}')
