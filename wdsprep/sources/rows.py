"""What every format's reader yields."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from wdsprep.errors import WdsprepError
from wdsprep.sources import limits


class BadRow(Exception):
    """One row cannot be used. The message says why; whoever catches it adds the place."""


Row = dict[str, Any]  # Values by column.
# A row or its fault; its place in the file, such as its line; its bytes.
FoundRow = tuple[Row | BadRow, int | str, int]


@dataclass
class RowBatch:
    """Consecutive rows of a file: Arrow columns where the format has them, and otherwise a dict a row."""

    data: dict[str, pa.Array] | list[Row]
    count: int
    locate: Callable[[int], str]  # From a row's index to "file:line".
    nbytes: int = 0  # About what they took in the file, decompressed.
    faults: dict[int, str] = field(default_factory=dict)  # Bad rows. They keep their places, with empty values.
    drop_reasons: dict[int, str] = field(default_factory=dict)  # Rows that the map function dropped, likewise.
    has_unread_columns: bool = False  # The file has more than `data`, which the recipe does not use.
    empty_before_map: set[int] | None = None  # After a map function: the rows that had no value in any column.
    names_files: bool = False  # Finding the rows' blobs sets it, if one gives a path.

    @classmethod
    def header(cls, types: Mapping[str, pa.DataType]) -> "RowBatch":
        """No rows, and all the columns. A table yields this first, so that a check of its columns can stop there."""
        return cls({name: pa.nulls(0, kind) for name, kind in types.items()}, 0, str)

    @classmethod
    def from_rows(cls, rows: Sequence[Row | BadRow], locate: Callable[[int], str], nbytes: int) -> "RowBatch":
        faults = {index: str(row) for index, row in enumerate(rows) if isinstance(row, BadRow)}
        return cls([{} if isinstance(row, BadRow) else row for row in rows], len(rows), locate, nbytes, faults)

    @classmethod
    def too_long(cls, locate: Callable[[int], str], fault: str = limits.TOO_LONG) -> "RowBatch":
        """In place of one row that is over the limit."""
        return cls.from_rows([BadRow(fault)], locate, limits.ROW_BYTES)

    def slice(self, start: int, stop: int) -> "RowBatch":
        stop = min(stop, self.count)
        if stop - start == self.count:
            return self
        data, empty = self.data, self.empty_before_map
        return RowBatch(
            data[start:stop] if isinstance(data, list) else {name: column[start:stop] for name, column in data.items()},
            stop - start,
            functools.partial(_place_after, start, self.locate),
            self.nbytes * (stop - start) // self.count,
            {row - start: fault for row, fault in self.faults.items() if start <= row < stop},
            {row - start: reason for row, reason in self.drop_reasons.items() if start <= row < stop},
            self.has_unread_columns,
            None if empty is None else {row - start for row in empty if start <= row < stop},
            self.names_files,
        )


@dataclass(frozen=True)
class Locator:
    """From a row's index in its batch to its place in the file.

    >>> Locator("a.parquet", range(11, 21), "row ")(2)
    'a.parquet:row 13'
    """

    file_name: str
    places: Sequence[Any]  # Each row's line or number, or a text such as "sample 7".
    label: str = ""
    count_earlier: Callable[[], int] = int  # Lines or rows before the part. Slow, so it waits until a message needs it.

    def __call__(self, row: int) -> str:
        place = self.places[row]
        return f"{self.file_name}:{self.label}{self.count_earlier() + place if isinstance(place, int) else place}"


class Lines(NamedTuple):
    """Consecutive lines of a file that are not parsed yet."""

    text: bytes | None  # UTF-8, where each ends in "\n". None for one line that is over the limit.
    locate: Locator

    @property
    def nbytes(self) -> int:
        return limits.ROW_BYTES if self.text is None else len(self.text)


def _place_after(start: int, locate: Callable[[int], str], row: int) -> str:
    return locate(start + row)


def in_batches(found: Iterable[FoundRow], file_name: str, batch_bytes: int | None = None) -> Iterator[RowBatch]:
    """For a reader that finds one row at a time. The rows before an error still arrive: a trial may need no more."""

    def batch(held: list[FoundRow], nbytes: int) -> RowBatch:
        places = [place for _, place, _ in held]
        return RowBatch.from_rows([row for row, _, _ in held], Locator(file_name, places), nbytes)

    held, nbytes = [], 0
    try:
        for row in found:
            held.append(row)
            nbytes += row[2]
            if nbytes >= (batch_bytes or limits.READ_BYTES):
                yield batch(held, nbytes)
                held, nbytes = [], 0
    except WdsprepError:
        yield batch(held, nbytes)
        raise
    yield batch(held, nbytes)


def excerpt(value: object, width: int = 60) -> str:
    """A value as a message may show it."""
    shown = repr(value[: width + 1] if isinstance(value, str | bytes) else value)
    return shown if len(shown) <= width + 3 else shown[:width] + "..."
