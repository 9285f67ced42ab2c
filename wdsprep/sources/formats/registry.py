"""The list of file formats."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from wdsprep.sources.formats import columnar, files, json_lines, json_stream, lines, tables, tars, text
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import Lines, RowBatch
from wdsprep.sources.types import Part


@dataclass(frozen=True)
class Format:
    # The rows of a part, with at least the columns that the given column paths need, or with all for None.
    read: Callable[[SniffedFile, Part, Sequence[str] | None], Iterator[RowBatch | Lines]]
    suffixes: tuple[str, ...] = ()
    # Offsets at which parts of about the given size can start. Without it, a file is one part.
    part_starts: Callable[[SniffedFile, int], Iterable[int]] | None = None
    # How a binary file begins, whatever its name. It is neither decompressed nor checked as text.
    magic: tuple[bytes, ...] = ()
    # For a `read` that yields Lines. A large file is read by one task, and parsed by many.
    parse: Callable[[SniffedFile, Iterator[Lines], Sequence[str] | None], Iterator[RowBatch]] | None = None


MARKDOWN_SUFFIXES = (".md", ".markdown")
# Where a Hub dataset has equally many files of two formats, the later is read.
FORMATS = {
    "text": Format(text.read, (".txt", ".text", *MARKDOWN_SUFFIXES), text.part_starts),
    "csv": Format(tables.read, (".csv", ".psv")),
    "tsv": Format(tables.read, (".tsv", ".tab")),
    "jsonl": Format(
        json_lines.read,
        (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".json"),
        lines.part_starts,
        parse=json_lines.parse,
    ),
    "json": Format(json_stream.read),  # Chosen in place of jsonl by the content.
    "tar": Format(tars.read),  # Chosen by the source's kind.
    "file": Format(files.read),  # Only ever by name.
    "arrow": Format(columnar.read_arrow, (".arrow", ".feather"), columnar.arrow_starts, columnar.ARROW_MAGIC),
    "parquet": Format(columnar.read_parquet, (".parquet", ".pq", ".parq"), columnar.parquet_starts, (b"PAR1\x15",)),
}
FORMAT_OF_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
