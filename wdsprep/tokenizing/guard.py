"""The fast tokenizer, checked against the reference on every call."""

import importlib.util

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import emptied, replaced, seeded_hash, take
from wdsprep.tokenizing.allow_list import rows_with_young_characters
from wdsprep.tokenizing.backend import Backend, BackendError, Reference
from wdsprep.tokenizing.gigatoken import Gigatoken, additive_checksums
from wdsprep.tokenizing.resolve import ResolvedTokenizer
from wdsprep.tokenizing.seams import find_seam, in_bounded_memory

SAMPLE_SHARE = 1 / 1000  # Checking it takes about a tenth of the time that the fast tokenizer does.
SMALL_BATCH_BYTES, SMALL_BATCH_SAMPLE_BYTES = 1 << 20, 6000
SAMPLE_ROW_BYTES = 3000  # Of a longer row, the start is compared.


class GuardedGigatoken(Backend):
    """Every row's tokens must add up to the checksum of its text, and a sample's ids must equal the reference's."""

    name = "gigatoken"

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        super().__init__(tokenizer, parse_specials)
        self._fast, self._reference = Gigatoken(tokenizer, parse_specials), Reference.load(tokenizer, parse_specials)

    @staticmethod
    def objection(tokenizer: ResolvedTokenizer) -> str | None:
        return tokenizer.slow_because if importlib.util.find_spec("gigatoken") else "gigatoken is not installed"

    def encode(self, texts: Ragged) -> Ragged:
        return in_bounded_memory(self._encode, self._reference.encode_text, texts)

    def _encode(self, texts: Ragged) -> Ragged:
        if not len(texts.values):
            return self._reference.encode(texts)
        unsure = np.zeros(len(texts), bool)
        unsure[rows_with_young_characters(texts)] = True
        try:
            ids = self._fast.encode(emptied(texts, unsure))
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            raise BackendError(f"gigatoken failed ({error})") from None
        if len(ids) != len(texts):
            raise BackendError(f"gigatoken gave {len(ids)} rows for {len(texts)} texts")

        if self._fast.unsure_ids:
            unsure |= ids.sums(np.isin(ids.values, self._fast.unsure_ids)) > 0
        # Normalising changes the checksum too, so another one is only a reason to compare.
        changed = ids.sums(self._fast.checksums.take(ids.values, mode="clip"), np.uint32) != additive_checksums(texts)
        compared = np.flatnonzero(changed & ~unsure)
        if compared.size:
            expected = self._reference.encode(take(texts, compared))
            for at, row in enumerate(compared.tolist()):
                _require_equal(ids.row(row), expected.row(at), texts.row(row))
        self._check_sample(texts, ids, np.flatnonzero(~changed & ~unsure & (texts.lengths > 0)))
        return replaced(ids, unsure, self._reference.encode(take(texts, unsure))) if unsure.any() else ids

    def _check_sample(self, texts: Ragged, ids: Ragged, rows: np.ndarray) -> None:
        if not rows.size:
            return
        # The most tokens a byte marks the oddest text, and the ends of a batch are where slips of offset show.
        oddest = rows[np.argmax(ids.lengths[rows] / (texts.lengths[rows] + 20))]
        drawn = rows[np.argsort(seeded_hash(rows, len(texts.values)))]
        size = len(texts.values)
        budget = SMALL_BATCH_SAMPLE_BYTES if size < SMALL_BATCH_BYTES else size * SAMPLE_SHARE
        for count, row in enumerate([rows[0], rows[-1], oddest, *drawn[: int(budget)].tolist()]):
            if budget <= 0 and count > 3:
                return
            text = texts.row(row)
            if len(text) <= SAMPLE_ROW_BYTES:
                _require_equal(ids.row(row), self._reference.encode_text(text.tobytes().decode()), text)
            else:
                self._check_start(text, ids.row(row))
            budget -= min(len(text), SAMPLE_ROW_BYTES) + 20

    def _check_start(self, text: np.ndarray, found: np.ndarray) -> None:
        start = text[: 4 * SAMPLE_ROW_BYTES].tobytes().decode(errors="ignore")
        if seam := find_seam(self._reference.encode_text, start, SAMPLE_ROW_BYTES // 2, len(start)):
            expected = self._reference.encode_text(start[:seam])
            _require_equal(found[: len(expected)], expected, text)
        else:
            _require_equal(found, self._reference.encode(Ragged.single(text)).values, text)


def _require_equal(found: np.ndarray, expected: np.ndarray | list[int], text: np.ndarray) -> None:
    if not np.array_equal(found, expected):
        start = text[:60].tobytes().decode(errors="ignore")
        raise BackendError(f"gigatoken's ids differ from the reference tokenizer's for the text that starts {start!r}")
