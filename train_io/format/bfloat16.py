"""bfloat16, which NumPy lacks. Its bits are stored as uint16, and in memory have a record type of their own."""

from typing import Any

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", "<u2")])


def numpy_type(name: str) -> np.dtype:
    """For the `dtype` of a field that is an array."""
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def type_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def without_bfloat16(value: Any) -> Any:
    """An array of bfloat16 as float32, which holds it exactly. Anything else stays as it is.

    >>> without_bfloat16(np.array([0x3FC0], np.uint16).view(BFLOAT16))
    array([1.5], dtype=float32)
    """
    if not isinstance(value, np.ndarray) or value.dtype != BFLOAT16:
        return value
    bits = value["bfloat16"].astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def rounded_to_bfloat16(number: float) -> np.float32:
    """As torch rounds it.

    >>> float(rounded_to_bfloat16(0.3))
    0.30078125
    """
    bits = int(np.float32(number).view(np.uint32))
    return np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
