"""Moving between Arrow, NumPy and Python. `pa.array`, `pa.scalar` and `to_numpy` would each import pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def from_lengths(data: bytes, lengths: np.ndarray) -> pa.LargeStringArray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return pa.Array.from_buffers(pa.large_string(), len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def from_bytes(values: Sequence[bytes]) -> pa.LargeStringArray:
    return from_lengths(b"".join(values), np.fromiter(map(len, values), np.int64, len(values)))


def from_strings(values: Sequence[str]) -> pa.LargeStringArray:
    """Raises TypeError for anything but a string, and UnicodeEncodeError for a lone surrogate."""
    return from_bytes(list(map(str.encode, values)))


def scalar(text: str) -> pa.Scalar:
    return from_strings([text])[0]


def byte_lengths(texts: pa.LargeStringArray) -> np.ndarray:
    return np.diff(np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset))


def to_mask(flags: pa.BooleanArray) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1], np.uint8), bitorder="little")
    return bits[flags.offset : flags.offset + len(flags)].view(bool)


def take(array: pa.Array, rows: np.ndarray) -> pa.Array:
    return array.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))]))


def is_blank(texts: pa.LargeStringArray) -> np.ndarray:
    """Where `str.strip` would leave nothing."""
    return (byte_lengths(texts) == 0) | to_mask(pc.utf8_is_space(texts))
