"""A choice's file: a bit for each row of a stretch of the base, which is set where the row is kept."""

import numpy as np

from train_io.errors import DamagedError
from train_io.format.checksums import file_checksum
from train_io.format.index import INDEX_FOLDER
from train_io.format.manifest import Choice


def choice_name(checksum: str) -> str:
    return f"{INDEX_FOLDER}/{checksum}.rows"


def encode_choice(base_rows: np.ndarray) -> tuple[Choice, bytes]:
    """For some rising rows of the base. A choice of all rows of its stretch needs no file.

    >>> choice, data = encode_choice(np.array([20, 21, 27]))
    >>> choice.first, choice.span, f"{data[0]:08b}", decode_choice(choice, data).tolist()
    (20, 8, '11000001', [20, 21, 27])
    """
    first = int(base_rows[0])
    is_kept = np.zeros(int(base_rows[-1]) - first + 1, bool)
    is_kept[base_rows - first] = True
    data = b"" if is_kept.all() else np.packbits(is_kept).tobytes()
    return Choice(first, len(is_kept), len(base_rows), file_checksum(data) if data else None), data


def decode_choice(choice: Choice, data: bytes, rows: np.ndarray | None = None) -> np.ndarray:
    """The base's numbers for the rising `rows`, which count within the choice; by default, for all its rows."""
    rows = np.arange(choice.rows) if rows is None else rows
    if choice.checksum is None:
        return choice.first + rows
    bits = np.frombuffer(data, np.uint8)
    # Only the bytes that hold those rows are unpacked, since a window wants few of a shard's.
    rows_through = np.cumsum(np.bitwise_count(bits), dtype=np.int64)
    low, high = np.searchsorted(rows_through, [rows[0], rows[-1]], "right").tolist()
    kept = np.flatnonzero(np.unpackbits(bits[low : high + 1]).view(bool))
    return choice.first + 8 * low + kept[rows - (rows_through[low - 1] if low else 0)]


def check_choice(choice: Choice, data: bytes, place: str) -> None:
    bits = np.frombuffer(data, np.uint8)
    spare_bits = 8 * len(bits) - choice.span
    fits = 0 <= spare_bits < 8 and not bits[-1] & ((1 << spare_bits) - 1)
    if file_checksum(data) != choice.checksum or not fits or np.bitwise_count(bits).sum() != choice.rows:
        raise DamagedError(f"{place}, which says which rows are kept, does not match the manifest. Copy it again.")
