"""Stored arrays in the types that a model takes."""

from typing import Any

import numpy as np

_LARGEST_INT64 = np.iinfo(np.int64).max


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def widened(array: np.ndarray) -> np.ndarray:
    """Integers as int64, since embeddings and losses take no narrower ones, and all in this machine's byte order.

    A uint64 array with a value that int64 cannot hold stays as it is.
    """
    is_too_large = array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) > _LARGEST_INT64
    if array.dtype.kind in "iu" and not is_too_large:
        return array.astype(np.int64, copy=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def stacked(members: list[Any]) -> np.ndarray | list[Any]:
    """One array, where the members are arrays of one shape that fit one type; otherwise a list."""
    if all(map(is_numeric, members)) and len({member.shape for member in members}) == 1:
        if len({member.dtype.kind for member in members}) == 1:
            return widened(np.stack(members))
        members = [widened(member) for member in members]
        if all(member.dtype != np.uint64 for member in members):  # Beside int64, NumPy would round it to float64.
            return np.stack(members)
    return [widened(member) if is_numeric(member) else member for member in members]
