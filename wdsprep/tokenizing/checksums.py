"""Whether each row's tokens spell its text. A text's checksum is the sum of its tokens', so no decoding is needed."""

from typing import Protocol

import numpy as np
import pyarrow.compute as pc

from train_io.ragged import Ragged
from wdsprep.arrays import to_numbers
from wdsprep.tokenizing.recent_unicode import tokens_with_recent_characters
from wdsprep.tokenizing.vocabulary import Vocabulary

_SPREAD = np.uint32(0x9E3779B1)  # An odd factor loses nothing, and this one makes a small error a large one.


def _checksums(texts: Ragged) -> np.ndarray:
    """Each row's size and the sum of its bytes, in 32 bits."""
    byte_sums = texts.sums(texts.values, np.uint8).astype(np.uint32)
    return (texts.lengths.astype(np.uint32) + (byte_sums << 24)) * _SPREAD


def _sums(table: np.ndarray, ids: Ragged) -> np.ndarray:
    """For each row, the sum of its ids' entries. Arrow looks them up in half of NumPy's time."""
    entries = pc.array_take(to_numbers(table, np.uint32), to_numbers(ids.values, np.uint32), boundscheck=False)
    return ids.sums(np.frombuffer(entries.buffers()[1] or b"", np.uint32, len(entries)), np.uint32)


class RowChecksums(Protocol):
    def check(self, texts: Ragged, ids: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """For each row, whether its sum is off, and whether it must be searched for a recent character.

        Every id must be below the vocabulary's size.
        """


class ByteLevelChecksums:
    """A token that could hold a recent character adds 1 more, so the same pass finds the few rows to search."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        could_be_recent = tokens_with_recent_characters(vocabulary.spellings).astype(np.uint32)
        self._table = vocabulary.by_id(_checksums(vocabulary.spellings) + could_be_recent)

    def check(self, texts: Ragged, ids: Ragged) -> tuple[np.ndarray, np.ndarray]:
        excess = _sums(self._table, ids) - _checksums(texts)
        return excess > ids.lengths, excess > 0


class ByteFallbackChecksums:
    """Its tokens spell the text, and any spaces that the tokenizer puts in front. It needs no Unicode tables."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._table, self._added_ids = vocabulary.by_id(_checksums(vocabulary.spellings)), vocabulary.added_ids
        normalizer, pre_tokenizer = (vocabulary.pipeline[step] or {} for step in ("normalizer", "pre_tokenizer"))
        self._leads_every_stretch = any(step["type"] == "Prepend" for step in normalizer.get("normalizers", []))
        self._scheme = pre_tokenizer.get("prepend_scheme")  # These lead only what does not start with a space.
        # Multiplying by this divides by a space's checksum.
        self._per_space = np.uint32(pow(int(_checksums(Ragged.from_texts([" "]))[0]), -1, 1 << 32))

    def check(self, texts: Ragged, ids: Ragged) -> tuple[np.ndarray, np.ndarray]:
        extra_spaces = (_sums(self._table, ids) - _checksums(texts)) * self._per_space
        misspelled = extra_spaces != self._gets_a_space(texts)
        if misspelled.any() and (self._scheme or self._leads_every_stretch):
            # Added tokens cut a text into stretches. The ids do not tell which of those began with a space.
            added = ids.sums(np.isin(ids.values, self._added_ids))
            most_spaces = 1 if self._scheme == "first" else added + 1
            misspelled &= (added == 0) | (extra_spaces > most_spaces)
        return misspelled, np.zeros(len(texts), bool)

    def _gets_a_space(self, texts: Ragged) -> np.ndarray:
        if self._scheme:
            return (texts.lengths > 0) & (texts.values.take(texts.offsets[:-1], mode="clip") != ord(" "))
        return (texts.lengths > 0) & self._leads_every_stretch


def checksums_for(vocabulary: Vocabulary) -> RowChecksums:
    return ByteLevelChecksums(vocabulary) if vocabulary.is_byte_level else ByteFallbackChecksums(vocabulary)
