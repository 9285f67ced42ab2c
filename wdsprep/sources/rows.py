"""What every format's reader yields."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

Record = dict[str, Any]


class BadRow(Exception):
    """One row cannot be used. The message says why; whoever catches it adds the place."""


@dataclass
class Rows:
    """Consecutive rows of a file: Arrow columns where the format has them, and otherwise a dict a row."""

    data: dict[str, pa.Array] | list[Record]
    count: int
    locate: Callable[[int], str]
    size: int = 0  # About how many bytes they took, decompressed.
    faults: dict[int, str] = field(default_factory=dict)  # Bad rows. They keep their places, with empty values.
    reasons: dict[int, str] = field(default_factory=dict)  # Rows that the map function dropped, likewise.

    def slice(self, start: int, stop: int) -> "Rows":
        stop = min(stop, self.count)
        if stop - start == self.count:
            return self
        return Rows(
            self.data[start:stop]
            if isinstance(self.data, list)
            else {name: column[start:stop] for name, column in self.data.items()},
            stop - start,
            lambda row: self.locate(start + row),
            self.size * (stop - start) // self.count,
            {row - start: fault for row, fault in self.faults.items() if start <= row < stop},
            {row - start: reason for row, reason in self.reasons.items() if start <= row < stop},
        )


def excerpt(value: object, width: int = 60) -> str:
    """A value as a message may show it."""
    shown = repr(value[: width + 1] if isinstance(value, str | bytes) else value)
    return shown if len(shown) <= width + 3 else shown[:width] + "..."
