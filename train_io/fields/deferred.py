"""Fields that are described, but not yet made. A description holds only narrow arrays, so it is cheap to send to a GPU.

Each describes one field of several batches. `pieces(cuts)` makes those slices of its first axis with NumPy, each in
memory of its own, and one at a time, so that the work stays in the processor's cache. device.py does it with torch.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from train_io.reading.columns import objects

IGNORED = -100
PIECE_VALUES = 64 << 10  # More would overflow the processor's cache as int64, and fewer would cost more calls.
_LEAST_MEAN_COPIED, _LONGEST_COPIED = 64, 16 << 10  # Tokens of documents whose positions are copied, not computed.


@dataclass(frozen=True)
class Ready:
    """An array that has its final type."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def pieces(self, cuts: list[slice]) -> Iterator[np.ndarray]:
        return (self.array[cut].copy() for cut in cuts)


@dataclass(frozen=True)
class Widened:
    """Ids or a mask, as int64."""

    narrow: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.narrow.shape

    def pieces(self, cuts: list[slice]) -> Iterator[np.ndarray]:
        return (self.narrow[cut].astype(np.int64, "C") for cut in cuts)


@dataclass(frozen=True)
class Labels:
    """`ids` as int64, with IGNORED where `ignored` is true, and at the rising flat indices `ignored_at`."""

    ids: np.ndarray
    ignored: np.ndarray | None
    ignored_at: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    def pieces(self, cuts: list[slice]) -> Iterator[np.ndarray]:
        for cut, indices in zip(cuts, _split_indices(self.ignored_at, cuts, self.ids.shape), strict=True):
            labels = self.ids[cut].astype(np.int64, "C")
            if self.ignored is not None:
                np.putmask(labels, self.ignored[cut], IGNORED)
            if len(indices):
                labels.reshape(-1)[indices] = IGNORED
            yield labels

    def shifted(self) -> "Labels":
        """Each label one slot earlier, and IGNORED in the last slot of a row."""
        ignored = np.zeros(self.ids.shape, bool) if self.ignored is None else np.roll(self.ignored, -1)
        ignored[..., -1:] = True
        return Labels(np.roll(self.ids, -1), ignored, self.ignored_at[self.ignored_at > 0] - 1)


@dataclass(frozen=True)
class DocumentPositions:
    """Counts from 0 at each of the rising flat indices `starts`. Every batch begins with a start.

    >>> next(DocumentPositions(np.array([0, 3]), (5,)).pieces([slice(0, 5)]))
    array([0, 1, 2, 0, 1])
    """

    starts: np.ndarray
    shape: tuple[int, ...]

    def pieces(self, cuts: list[slice]) -> Iterator[np.ndarray]:
        lengths = np.concatenate([self.starts[1:], [math.prod(self.shape)]]) - self.starts
        longest = int(lengths.max(initial=0))
        are_long = len(lengths) * _LEAST_MEAN_COPIED <= math.prod(self.shape)
        make = self._copied if are_long and longest <= _LONGEST_COPIED else self._computed
        for cut, positions in zip(cuts, make(cuts, lengths, longest), strict=True):
            yield positions.reshape(cut.stop - cut.start, *self.shape[1:])

    def _copied(self, cuts: list[slice], lengths: np.ndarray, longest: int) -> Iterator[np.ndarray]:
        """One copy for each document, which is faster than three passes over the tokens unless documents are short."""
        documents = _ranges(longest.bit_length()).take(lengths).tolist()
        for first, stop in pairwise(_index_edges(self.starts, cuts, self.shape)):
            yield np.frombuffer(bytearray().join(documents[first:stop]), np.int64)

    def _computed(self, cuts: list[slice], lengths: np.ndarray, longest: int) -> Iterator[np.ndarray]:
        # A narrow type is several times as fast. Indices wrap round in it, but their differences are still right.
        dtype = np.dtype(np.uint16 if longest <= 1 << 16 else np.uint32)
        first = 0
        for starts in _split_indices(self.starts, cuts, self.shape):
            positions = starts.astype(dtype).repeat(lengths[first : first + len(starts)])
            np.subtract(_indices(len(positions).bit_length(), dtype)[: len(positions)], positions, out=positions)
            first += len(starts)
            yield positions.astype(np.int64)


@dataclass(frozen=True)
class RowPositions:
    """Counts each row's real tokens from 0. Padding repeats the position before it."""

    real: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    def pieces(self, cuts: list[slice]) -> Iterator[np.ndarray]:
        return Widened(np.maximum(np.cumsum(self.real, axis=1, dtype=np.int32) - 1, 0)).pieces(cuts)


Deferred = Ready | Widened | Labels | DocumentPositions | RowPositions


class Joined(NamedTuple):
    """One field of several batches, joined along its first axis."""

    whole: Deferred
    sizes: list[int]  # Of each batch's part.
    is_one_row: bool = False  # A part of n values has the shape [1, n].

    def parts(self) -> Iterator[np.ndarray]:
        """Each batch's part, made on demand, with those of its neighbours that fill PIECE_VALUES."""
        batches = max(1, round(PIECE_VALUES * len(self.sizes) / max(1, math.prod(self.whole.shape))))
        if batches == 1:
            pieces = self.whole.pieces(cuts_of(self.sizes))
            return (piece[None] for piece in pieces) if self.is_one_row else pieces
        return self._parts_of_shared_pieces(batches)

    def _parts_of_shared_pieces(self, batches: int) -> Iterator[np.ndarray]:
        groups = [self.sizes[first : first + batches] for first in range(0, len(self.sizes), batches)]
        pieces = self.whole.pieces(cuts_of([sum(sizes) for sizes in groups]))
        for piece, sizes in zip(pieces, groups, strict=True):
            for cut in cuts_of(sizes):
                yield piece[None, cut] if self.is_one_row else piece[cut]


# The fields of some batches, in a batch's order. A list holds each batch's finished value.
Plan = dict[str, Joined | list[Any]]


def cuts_of(sizes: list[int]) -> list[slice]:
    """Consecutive slices of these sizes, from 0."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _split_indices(indices: np.ndarray, cuts: list[slice], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Given rising flat indices into an array of `shape`, those into each of the `cuts` that cover it."""
    if len(cuts) == 1 or not len(indices):
        return [indices] * len(cuts)
    row_size, spans = math.prod(shape[1:]), pairwise(_index_edges(indices, cuts, shape))
    return [indices[first:stop] - cut.start * row_size for (first, stop), cut in zip(spans, cuts, strict=True)]


def _index_edges(indices: np.ndarray, cuts: list[slice], shape: tuple[int, ...]) -> list[int]:
    """Where each cut's flat indices begin among `indices`, and where the last one's end."""
    row_size = math.prod(shape[1:])
    return [*indices.searchsorted([cut.start * row_size for cut in cuts]).tolist(), len(indices)]


@functools.cache
def _ranges(bits: int) -> np.ndarray:
    """Item n is the memory of range(n) as int64, for each n of at most `bits` bits."""
    numbers = np.arange(1 << bits, dtype=np.int64).data
    return objects([numbers[:length] for length in range(1 << bits)])


@functools.lru_cache(maxsize=8)
def _indices(bits: int, dtype: np.dtype) -> np.ndarray:
    return np.arange(1 << bits, dtype=np.uint32).astype(dtype)
