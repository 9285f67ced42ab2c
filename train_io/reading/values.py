"""Stored arrays in the types that a model takes."""

from collections.abc import Collection
from typing import Any, cast, get_args

import numpy as np

from train_io.format.bfloat16 import BFLOAT16
from train_io.format.manifest import Tensor, TensorType

_LARGEST_INT64 = np.iinfo(np.int64).max


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.kind in "biufc" or value.dtype == BFLOAT16)


def exceeds_int64(array: np.ndarray) -> bool:
    return array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) > _LARGEST_INT64


def widened(array: np.ndarray) -> np.ndarray:
    """Integers as int64, since embeddings and losses take no narrower ones, and all in this machine's byte order.

    A uint64 array with a value that int64 cannot hold stays as it is.
    """
    if array.dtype.kind in "iu" and not exceeds_int64(array):
        return array.astype(np.int64, copy=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def common_tensor(kinds: Collection[tuple[str, tuple[int, ...]]]) -> Tensor | None:
    """What holds arrays of all these (type, shape), if anything does. "uint64" stands for values beyond int64.

    >>> common_tensor([("uint8", (3,)), ("int16", (3,))])
    Tensor(dtype='int64', shape=(3,))
    """
    dtypes, shapes = {np.dtype(dtype) for dtype, _ in kinds}, {shape for _, shape in kinds}
    if len(shapes) != 1 or any(dtype.kind not in "biufc" for dtype in dtypes):
        return None
    if np.dtype(np.uint64) in dtypes:  # Beside any other kind, NumPy would round it to float64.
        return Tensor("uint64", *shapes) if all(dtype.kind == "u" for dtype in dtypes) else None
    name = np.result_type(*(np.int64 if dtype.kind in "iu" else dtype for dtype in dtypes)).name
    return Tensor(cast(TensorType, name), *shapes) if name in get_args(TensorType) else None


def listed(members: list[Any]) -> list[Any]:
    return [widened(member) if is_numeric(member) else member for member in members]


def stacked(members: list[Any]) -> np.ndarray | list[Any]:
    """One array, where the members are arrays of one shape that fit one type; otherwise a list."""
    if all(map(is_numeric, members)) and len({member.shape for member in members}) == 1:
        if len({member.dtype.kind for member in members}) == 1:
            return widened(np.stack(members))
        members = [widened(member) for member in members]
        if all(member.dtype != np.uint64 for member in members):  # Beside int64, NumPy would round it to float64.
            return np.stack(members)
    return listed(members)
