"""The guard's two checks of a fast tokenizer's ids.

- `RowChecksums`: every row's tokens must spell its text. A text's checksum is the sum of its tokens', so nothing is
  decoded.
- `SpotCheck`: a few windows of tokens must equal the reference's, since a text can be spelled in other tokens too.
"""

import itertools
import random
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow.compute as pc

from train_io.ragged import Ragged
from wdsprep.arrays import to_numbers
from wdsprep.tokenizing.backend import BackendError
from wdsprep.tokenizing.recent_unicode import tokens_with_recent_characters
from wdsprep.tokenizing.seams import Encode
from wdsprep.tokenizing.vocabulary import Vocabulary

WINDOW_LENGTH = 64
BYTES_A_WINDOW = 2 << 20
# A process compares this many more in its first batches, so that a small write is checked closely too.
EARLY_WINDOWS, EARLY_WINDOWS_A_BATCH = 80, 40
_MARGIN_TOKENS, _MARGIN_GROWTH = 4, 8
_DRAWN_FROM = 4096  # Of a longer row, only the first: a window is found by adding up the tokens before it.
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


class Windows:
    """Chooses the stretches of each batch that are compared with the reference. They are counted in tokens or words."""

    def __init__(self) -> None:
        self._early_windows = EARLY_WINDOWS
        self._random = random.Random(0)
        # Slips of offset show at the ends of a batch. The kinds take turns from batch to batch.
        self._kinds = itertools.cycle(["drawn", "first", "last", "oddest"])

    def draw(self, texts: Ragged, lengths: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """At least one from `rows`, each as its row and its start there. `lengths` are those of all rows."""
        if not rows.size:
            return
        early = min(self._early_windows, EARLY_WINDOWS_A_BATCH, len(rows) + int(lengths.sum()) // WINDOW_LENGTH)
        self._early_windows -= early
        regular = max(round(len(texts.values) / BYTES_A_WINDOW), 1)
        for kind in [*itertools.islice(self._kinds, regular), *["drawn"] * early]:
            if kind == "first":
                yield rows[0], 0
            elif kind == "last":
                yield rows[-1], max(lengths[rows[-1]] - WINDOW_LENGTH, 0)
            elif kind == "oddest":  # It has the most tokens or words a byte.
                yield self._window_in(lengths, rows[np.argmax((lengths / (texts.lengths + 20))[rows])])
            else:
                yield self._window_in(lengths, rows[self._random.randrange(len(rows))])

    def _window_in(self, lengths: np.ndarray, row: int) -> tuple[int, int]:
        return row, self._random.randrange(0, min(lengths[row], _DRAWN_FROM), WINDOW_LENGTH)


class SpotCheck:
    """`token_bytes` has the size of each id's text."""

    def __init__(self, reference: Encode, token_bytes: np.ndarray) -> None:
        self._reference, self._token_bytes, self._windows = reference, token_bytes, Windows()

    def wrong_row(self, texts: Ragged, ids: Ragged, rows: np.ndarray) -> int | None:
        """One of `rows` whose ids are not the reference's, if the sample finds one. Their tokens spell their texts."""
        for row, start in self._windows.draw(texts, ids.lengths, rows):
            if not self._agrees(texts.row(row), ids.row(row), start):
                return row
        return None

    def _agrees(self, text: np.ndarray, ids: np.ndarray, start: int) -> bool:
        """Cutting a text changes the tokens near the cut, so the window's text is tokenized with a margin.

        On a difference the margin grows, up to the whole row. So no right row is ever called wrong.
        """
        window, margin = ids[start : start + WINDOW_LENGTH].tobytes(), _MARGIN_TOKENS
        while True:
            first, end = max(start - margin, 0), min(start + WINDOW_LENGTH + margin, len(ids))
            excerpt = self._text_of(text, ids, first, end).tobytes().decode(errors="ignore")
            expected = np.array(self._reference(excerpt), ids.dtype).tobytes()
            if end - first == len(ids):
                return expected == ids.tobytes()
            if start == 0:
                agrees = expected.startswith(window)
            else:
                agrees = expected.endswith(window) if start + WINDOW_LENGTH >= len(ids) else window in expected
            if agrees:
                return True
            margin *= _MARGIN_GROWTH

    def _text_of(self, text: np.ndarray, ids: np.ndarray, first: int, end: int) -> np.ndarray:
        if end - first == len(ids):
            return text
        size = self._token_bytes.take(ids[first:end]).sum()
        if end == len(ids):
            return text[-size:]
        return text[self._token_bytes.take(ids[:first]).sum() :][:size]


def difference(backend_name: str, text: np.ndarray) -> BackendError:
    start = text[:60].tobytes().decode(errors="ignore")
    return BackendError(f"{backend_name}'s ids differ from the reference's for the text that starts {start!r}")
