"""gigatoken, which is some fifty times as fast as the reference. Use it only through the guard."""

import ctypes
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import sparse_places, take, to_binary
from wdsprep.tokenizing.vocabulary import SEPARATOR, Vocabulary

_LONG_ROW_BYTES = 8000  # From here on, a call for each text costs less than joining the texts and splitting the ids.


class Gigatoken:
    # Its word cache has no bound, so it is replaced when the memory in use has grown by this much.
    MAX_GROWTH = 256 << 20
    BYTES_BETWEEN_LOOKS = 24 << 20  # Of text. A look takes milliseconds.

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._memory_at_start: int | None = None
        self._bytes_since_look = 0
        self._load()

    def _load(self) -> None:
        import gigatoken

        self._encode: Any = None  # Freed before its successor is built.
        self._encode = gigatoken.Tokenizer.from_json(self._vocabulary.json).encode

    def encode_text(self, text: str) -> np.ndarray:
        return self._encode(text)

    def encode(self, texts: Ragged) -> Ragged:
        """A text that holds SEPARATOR may give several rows. gigatoken's own batches are slower, and import awkward."""
        self._bound_the_cache(len(texts.values))
        is_long = len(texts.values) >= _LONG_ROW_BYTES * len(texts)
        # Without a separator, the start of each text can be treated specially.
        can_join = self._vocabulary.separator_id is not None
        return self._encode_joined(texts) if can_join and not is_long else self._encode_each(texts)

    def _bound_the_cache(self, new_bytes: int) -> None:
        self._memory_at_start = self._memory_at_start or _bytes_in_use()
        if self._bytes_since_look > self.BYTES_BETWEEN_LOOKS:
            self._bytes_since_look = 0
            if _bytes_in_use() - self._memory_at_start > self.MAX_GROWTH:
                self._load()
        self._bytes_since_look += new_bytes

    def _encode_each(self, texts: Ragged) -> Ragged:
        rows = list(map(self._encode, to_binary(texts).to_pylist()))
        return Ragged(np.concatenate(rows), offsets_of(list(map(len, rows))))

    def _encode_joined(self, texts: Ragged) -> Ragged:
        bounds = pa.py_buffer(offsets_of([len(texts)]))
        listed = pa.Array.from_buffers(pa.large_list(pa.large_binary()), 1, [None, bounds], children=[to_binary(texts)])
        stream = self._encode(pc.binary_join(listed, to_binary(Ragged.from_texts([SEPARATOR]))[0])[0].as_py())
        # The stream is seen as rows that are a text's ids and a separator in turn.
        separators = sparse_places(stream == self._vocabulary.separator_id)
        offsets = np.concatenate([[0], np.column_stack([separators, separators + 1]).ravel(), [len(stream)]])
        return take(Ragged(stream, offsets), np.arange(0, len(offsets), 2))


class _MallocInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("heap_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def _bytes_in_use() -> int:
    """As malloc counts them, where it tells.

    Resident memory also counts freed pages and Arrow's, so by that measure a small cache can be thrown away.
    """
    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        return psutil.Process().memory_info().rss
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.mapped_bytes + info.heap_bytes
