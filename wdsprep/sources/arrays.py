"""Moving between Arrow, NumPy and Python. `pa.array`, `pa.scalar` and `to_numpy` would each import pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from train_io.ragged import Ragged


def _to_strings(texts: Ragged) -> pa.LargeStringArray:
    buffers = [None, pa.py_buffer(texts.offsets), pa.py_buffer(texts.values)]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def from_bytes(values: Sequence[bytes]) -> pa.LargeStringArray:
    return _to_strings(Ragged.from_bytes(values))


def from_strings(values: Sequence[str]) -> pa.LargeStringArray:
    """Raises TypeError for anything but a string, and UnicodeEncodeError for a lone surrogate."""
    return _to_strings(Ragged.from_texts(values))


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
