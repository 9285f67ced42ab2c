"""gigatoken, checked against the reference on every call.

1. Only the pipelines of allow_list.py take the fast path.
2. Rows with the characters of recent_unicode.py go to the reference.
3. Every row's tokens must add up to a checksum of its text, which catches a wrong, lost or added token. A row whose sum
   is off, as after normalising, is compared whole.
4. Some windows of every batch must equal the reference's ids. checks.py has both of these.

`tokenizers` 1.x is about as fast as gigatoken, but transformers 5.27 does not admit it. It would need the same checks.
"""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import emptied, replaced, rows_holding, take
from wdsprep.tokenizing import allow_list
from wdsprep.tokenizing.backend import Backend, BackendError, Reference
from wdsprep.tokenizing.checks import SpotCheck, checksums_for, difference
from wdsprep.tokenizing.gigatoken import Gigatoken
from wdsprep.tokenizing.pipeline_json import outline
from wdsprep.tokenizing.recent_unicode import rows_with_recent_characters
from wdsprep.tokenizing.resolve import ResolvedTokenizer
from wdsprep.tokenizing.seams import in_bounded_memory
from wdsprep.tokenizing.vocabulary import Vocabulary


class GuardedGigatoken(Backend):
    """Every row's tokens must add up to the checksum of its text, and a sample's ids must equal the reference's."""

    name = "gigatoken"

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        super().__init__(tokenizer, parse_specials)
        self._vocabulary = vocabulary = Vocabulary(tokenizer, parse_specials)
        self._fast, self._checksums = Gigatoken(vocabulary), checksums_for(vocabulary)
        self._reference = Reference.load(tokenizer, parse_specials)
        self._sample = SpotCheck(self._reference.encode_text, vocabulary.by_id(vocabulary.spellings.lengths))

    @staticmethod
    def objection(tokenizer: ResolvedTokenizer) -> str | None:
        if not importlib.util.find_spec("gigatoken"):
            return "gigatoken is not installed"
        return allow_list.objection(outline(tokenizer.json)) if tokenizer.json else "it is written in Python"

    def encode(self, texts: Ragged) -> Ragged:
        return in_bounded_memory(self._encode, self.probe, texts)

    def probe(self, text: str) -> Sequence[int]:
        if text.isascii() or not rows_with_recent_characters(Ragged.from_texts([text]))[0]:
            with _as_backend_error():
                ids = self._fast.encode_text(text).tolist()
            if max(ids, default=0) <= self.tokenizer.highest_id:
                return ids
        return self._reference.encode_text(text)

    def _encode(self, texts: Ragged) -> Ragged:
        if not len(texts.values):
            return self._reference.encode(texts)
        ids, unsure = self._fast_ids(texts)
        misspelled, could_be_recent = self._checksums.check(texts, ids)
        if texts.lengths[could_be_recent].sum() > len(texts.values) / 2:  # Picking those rows would save nothing.
            unsure |= rows_with_recent_characters(texts) & could_be_recent
        elif could_be_recent.any():
            unsure[could_be_recent] |= rows_with_recent_characters(take(texts, could_be_recent))
        if misspelled.any():
            unsure |= misspelled & rows_holding(ids, self._vocabulary.stripping_ids)

        # Normalising changes the checksum too, so another one is only a reason to compare.
        for row in np.flatnonzero(misspelled & ~unsure).tolist():
            if ids.row(row).tolist() != self._reference.encode_text(texts.row(row).tobytes().decode()):
                raise difference(self.name, texts.row(row))
        wrong = self._sample.wrong_row(texts, ids, np.flatnonzero(~unsure & ~misspelled & (ids.lengths > 0)))
        if wrong is not None:
            raise difference(self.name, texts.row(wrong))
        return replaced(ids, unsure, self._reference.encode(take(texts, unsure))) if unsure.any() else ids

    def _fast_ids(self, texts: Ragged) -> tuple[Ragged, np.ndarray]:
        """And for each row, whether it has a stand-in, and so is the reference's to encode."""
        with _as_backend_error():
            ids = self._fast.encode(texts)
            if len(ids) > len(texts):  # A text holds the separator, which is recent.
                ids = self._fast.encode(emptied(texts, rows_with_recent_characters(texts)))
        if len(ids) != len(texts):
            raise BackendError(f"gigatoken gave {len(ids)} rows for {len(texts)} texts")
        highest = ids.values.max(initial=0)
        if highest >= self._vocabulary.size:
            raise BackendError(f"gigatoken gave the id {highest}, which is not in the vocabulary")
        if highest > self.tokenizer.highest_id:
            return ids, ids.sums(ids.values > self.tokenizer.highest_id) > 0
        return ids, np.zeros(len(ids), bool)


@contextlib.contextmanager
def _as_backend_error() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # A Rust panic is no Exception.
        raise BackendError(f"gigatoken failed ({error})") from None
