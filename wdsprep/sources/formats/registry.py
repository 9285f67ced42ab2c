"""The list of file formats."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from wdsprep.sources.formats import columnar, delimited, json_lines, json_stream, lines, tars, text
from wdsprep.sources.formats.json_columns import JsonColumns
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import Block
from wdsprep.sources.types import Part


class ColumnParser(Protocol):
    def columns(self, lines: bytes) -> tuple[dict[str, pa.Array], bool] | None:
        """What the format's reader would give, with a row for each line, and whether the lines have more columns.

        None leaves the lines to that reader.
        """


@dataclass(frozen=True)
class Format:
    # The rows of a part, with at least the columns that the given column paths need, or with all for None.
    read: Callable[[SniffedFile, Part, Sequence[str] | None], Iterator[Block]]
    suffixes: tuple[str, ...] = ()
    # Offsets at which parts of about the given size can start. Without it, a file is one part.
    part_starts: Callable[[SniffedFile, int], Iterable[int]] | None = None
    # How a binary file begins, whatever its name. It is neither decompressed nor checked as text.
    magic: tuple[bytes, ...] = ()
    # Whether its blocks may be pickled for other processes. A slice of an Arrow file would take its whole batch along.
    blocks_travel: bool = True
    # A quicker way for many lines at once, made from the column paths that are needed.
    column_parser: Callable[[Sequence[str]], ColumnParser] | None = None


MARKDOWN_SUFFIXES = (".md", ".markdown")
# Where a Hub dataset has equally many files of two formats, the later is read.
FORMATS = {
    "text": Format(text.read, (".txt", ".text", *MARKDOWN_SUFFIXES), text.part_starts),
    "csv": Format(delimited.read, (".csv", ".psv")),
    "tsv": Format(delimited.read, (".tsv", ".tab")),
    "jsonl": Format(
        json_lines.read,
        (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".json"),
        lines.part_starts,
        column_parser=JsonColumns,
    ),
    "json": Format(json_stream.read),  # Chosen in place of jsonl by the content.
    "tar": Format(tars.read),  # Chosen by the source's kind.
    "arrow": Format(
        columnar.read_arrow, (".arrow", ".feather"), columnar.arrow_starts, columnar.ARROW_MAGIC, blocks_travel=False
    ),
    "parquet": Format(columnar.read_parquet, (".parquet", ".pq", ".parq"), columnar.parquet_starts, (b"PAR1\x15",)),
}
FORMAT_OF_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
