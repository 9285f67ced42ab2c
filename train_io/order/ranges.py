"""Long lists of numbers that are mostly consecutive, such as the rows that a pass has yet to deliver."""

from functools import cached_property
from typing import Any

import numpy as np

from train_io.ragged import offsets_of


class Ranges:
    """The list range(starts[0], stops[0]) + range(starts[1], stops[1]) + ... Its cost follows the count of ranges.

    >>> Ranges([7, 2], [9, 5]).at(np.arange(5))
    array([7, 8, 2, 3, 4])
    """

    def __init__(self, starts: Any, stops: Any) -> None:
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        has_numbers = starts < stops
        self.starts, self.stops = starts[has_numbers], stops[has_numbers]

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Ranges":
        return cls(numbers, numbers + 1)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return offsets_of(self.stops - self.starts)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __add__(self, other: "Ranges") -> "Ranges":
        return Ranges(np.append(self.starts, other.starts), np.append(self.stops, other.stops))

    def at(self, indices: np.ndarray) -> np.ndarray:
        own = self._range_of(indices)
        return self.starts[own] + indices - self._offsets[own]

    def select(self, indices: "Ranges") -> "Ranges":
        """The same as `at`, for indices that are ranges themselves."""
        first = self._range_of(indices.starts)
        counts = self._range_of(indices.stops - 1) - first + 1
        # There is a piece for each pair of one of their ranges and one of ours that it overlaps.
        theirs = np.repeat(np.arange(len(counts)), counts)
        ours = first[theirs] + np.arange(len(theirs)) - offsets_of(counts)[theirs]
        shifts = self.starts[ours] - self._offsets[ours]
        starts = np.maximum(indices.starts[theirs], self._offsets[ours])
        stops = np.minimum(indices.stops[theirs], self._offsets[ours + 1])
        return Ranges(starts + shifts, stops + shifts)

    def within(self, start: int, stop: int) -> "Ranges":
        """Those of its numbers that lie in range(start, stop), counted from `start`."""
        return Ranges(self.starts.clip(start, stop) - start, self.stops.clip(start, stop) - start)

    def missing(self, start: int, stop: int) -> "Ranges":
        """The rest of range(start, stop), rising. Its own numbers must lie in that range, and be distinct."""
        return Ranges(np.append(start, np.sort(self.stops)), np.append(np.sort(self.starts), stop))

    def _range_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._offsets, indices, "right") - 1
