"""Which stretches of a batch are compared with the reference, and how one is compared without its whole row."""

import itertools
import random
from collections.abc import Iterator

import numpy as np

from train_io.ragged import Ragged
from wdsprep.tokenizing.seams import Encode

WINDOW_TOKENS = 64
BYTES_A_WINDOW = 2 << 20
# A process compares this many more in its first batches, so that a small write is checked closely too.
EARLY_WINDOWS, EARLY_WINDOWS_A_BATCH = 80, 40
_MARGIN_TOKENS, _MARGIN_GROWTH = 4, 8
_DRAWN_FROM_TOKENS = 4096  # Of a longer row, only the first: a window is found by adding up the tokens before it.


class SpotCheck:
    """`token_bytes` has the size of each id's text."""

    def __init__(self, reference: Encode, token_bytes: np.ndarray) -> None:
        self._reference, self._token_bytes = reference, token_bytes
        self._early_windows = EARLY_WINDOWS
        self._random = random.Random(0)
        # Slips of offset show at the ends of a batch. The kinds take turns from batch to batch.
        self._kinds = itertools.cycle(["drawn", "first", "last", "oddest"])

    def wrong_row(self, texts: Ragged, ids: Ragged, rows: np.ndarray) -> int | None:
        """One of `rows` whose ids are not the reference's, if the sample finds one. Their tokens spell their texts."""
        for row, start in self._windows(texts, ids, rows):
            if not self._agrees(texts.row(row), ids.row(row), start):
                return row
        return None

    def _windows(self, texts: Ragged, ids: Ragged, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """At least one, each as its row and its first token there."""
        if not rows.size:
            return
        early = min(self._early_windows, EARLY_WINDOWS_A_BATCH, len(rows) + len(ids.values) // WINDOW_TOKENS)
        self._early_windows -= early
        regular = max(round(len(texts.values) / BYTES_A_WINDOW), 1)
        for kind in [*itertools.islice(self._kinds, regular), *["drawn"] * early]:
            if kind == "first":
                yield rows[0], 0
            elif kind == "last":
                yield rows[-1], max(len(ids.row(rows[-1])) - WINDOW_TOKENS, 0)
            elif kind == "oddest":  # It has the most tokens a byte.
                yield self._window_in(ids, rows[np.argmax((ids.lengths / (texts.lengths + 20))[rows])])
            else:
                yield self._window_in(ids, rows[self._random.randrange(len(rows))])

    def _window_in(self, ids: Ragged, row: int) -> tuple[int, int]:
        return row, self._random.randrange(0, min(len(ids.row(row)), _DRAWN_FROM_TOKENS), WINDOW_TOKENS)

    def _agrees(self, text: np.ndarray, ids: np.ndarray, start: int) -> bool:
        """Cutting a text changes the tokens near the cut, so the window's text is tokenized with a margin.

        On a difference the margin grows, up to the whole row. So no right row is ever called wrong.
        """
        window, margin = ids[start : start + WINDOW_TOKENS].tobytes(), _MARGIN_TOKENS
        while True:
            first, end = max(start - margin, 0), min(start + WINDOW_TOKENS + margin, len(ids))
            excerpt = self._text_of(text, ids, first, end).tobytes().decode(errors="ignore")
            expected = np.array(self._reference(excerpt), ids.dtype).tobytes()
            if end - first == len(ids):
                return expected == ids.tobytes()
            if start == 0:
                agrees = expected.startswith(window)
            else:
                agrees = expected.endswith(window) if start + WINDOW_TOKENS >= len(ids) else window in expected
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
