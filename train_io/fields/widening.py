"""Token fields stay in their narrow stored types until a batch is asked for, and only then become int64.

Widening a whole chunk of batches at once would overflow the processor's cache.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from train_io.ragged import offsets_of

IGNORED = -100
WIDENED_AT_ONCE = 256 << 10  # Values. More would overflow the cache. Each call hands the GIL to the thread that reads.
NOWHERE = np.empty(0, np.int64)


class Narrow(NamedTuple):
    """One field of several batches. It is IGNORED where `ignored` is true, and at the flat indices `ignored_at`."""

    values: np.ndarray
    ignored: np.ndarray | None = None
    ignored_at: np.ndarray = NOWHERE  # Rising.

    def shifted(self) -> "Narrow":
        """Each value one slot earlier, and IGNORED in the last slot of a row."""
        ignored = np.zeros(self.values.shape, bool) if self.ignored is None else np.roll(self.ignored, -1)
        ignored[..., -1:] = True
        return Narrow(np.roll(self.values, -1), ignored, self.ignored_at[self.ignored_at > 0] - 1)

    def batches(self, sizes: list[int]) -> Iterator[np.ndarray]:
        """Cut along the first axis, as int64. Small batches are widened together.

        >>> list(Narrow(np.array([7, 8, 9], np.uint16), ignored_at=np.array([1])).batches([2, 1]))
        [array([   7, -100]), array([9])]
        """
        together = max(1, round(WIDENED_AT_ONCE * len(sizes) / max(1, self.values.size)))
        if together == 1:
            return self._widened(sizes)
        groups = [sizes[first : first + together] for first in range(0, len(sizes), together)]
        widened = self._widened([sum(group) for group in groups])
        return (wide[cut] for wide, group in zip(widened, groups, strict=True) for cut in cuts_of(group))

    def _widened(self, sizes: list[int]) -> Iterator[np.ndarray]:
        row_size = math.prod(self.values.shape[1:])
        edges = self.ignored_at.searchsorted(offsets_of(sizes) * row_size).tolist()
        for cut, (first, stop) in zip(cuts_of(sizes), pairwise(edges), strict=True):
            wide = self.values[cut].astype(np.int64, "C")
            if self.ignored is not None:
                np.putmask(wide, self.ignored[cut], IGNORED)
            if first < stop:
                wide.reshape(-1)[self.ignored_at[first:stop] - cut.start * row_size] = IGNORED
            yield wide


def cuts_of(sizes: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
