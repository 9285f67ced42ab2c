"""The special tokens that a text brings along, which must not be added a second time."""

from typing import NamedTuple

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import truncate


class OwnSpecials(NamedTuple):
    """For each row, how many ids at its start and at its end are special tokens that will be added anyway."""

    at_start: np.ndarray
    at_end: np.ndarray

    @classmethod
    def find(cls, ids: Ragged, prefix: list[int], suffix: list[int]) -> "OwnSpecials":
        at_start, at_end = np.zeros(len(ids), np.int64), np.zeros(len(ids), np.int64)
        for id_ in prefix:
            at_start += has_id_at(ids, at_start, id_)
        for id_ in reversed(suffix):
            last = ids.lengths - 1 - at_end
            at_end += has_id_at(ids, last, id_) & (last >= at_start)
        return cls(at_start, at_end)

    def removed_from(self, rows: Ragged) -> Ragged:
        """`rows` are the ids, or have a value for each."""
        rows = truncate(rows, rows.lengths - self.at_start, "left")
        return truncate(rows, rows.lengths - self.at_end, "right")


def without_specials(ids: Ragged, prefix: list[int], suffix: list[int]) -> Ragged:
    return OwnSpecials.find(ids, prefix, suffix).removed_from(ids) if prefix or suffix else ids


def has_id_at(ids: Ragged, positions: np.ndarray, id_: int) -> np.ndarray:
    """For each row. A position outside it holds no id."""
    matches = (positions >= 0) & (positions < ids.lengths)
    matches[matches] = ids.values[(ids.offsets[:-1] + positions)[matches]] == id_
    return matches
