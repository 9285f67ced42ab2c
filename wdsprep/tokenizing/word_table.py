"""A back end for tokenizers that work word by word: the reference encodes each distinct word once.

A *word* here runs from one cut to the next, and a text is cut where white space begins. So a word keeps the white space
before it, with which an accent at its start forms a grapheme.
"""

import array
import functools
from collections.abc import Sequence

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import replaced, rows_holding, take, to_binary
from wdsprep.tokenizing import independent_words
from wdsprep.tokenizing.backend import Backend, Reference
from wdsprep.tokenizing.checks import WINDOW_LENGTH, Windows, difference
from wdsprep.tokenizing.pipeline_json import matched_tokens, outline, stripping_ids
from wdsprep.tokenizing.resolve import ResolvedTokenizer
from wdsprep.tokenizing.seams import Encode, in_bounded_memory

MAX_TABLE_BYTES = 256 << 20
_ID_BYTES = np.dtype(np.uint32).itemsize
_ENTRY_BYTES = 130  # What Python needs for an entry of the table, beside the word and its ids.


class WordTable(Backend):
    """A sample of every batch must equal what the reference gives for the words together."""

    name = "word-table"

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        super().__init__(tokenizer, parse_specials)
        self._reference, self._windows = Reference.load(tokenizer, parse_specials), Windows()
        self._stripping_ids = stripping_ids(matched_tokens(outline(tokenizer.json or ""), parse_specials))
        self._table = _Table(self._reference.encode_text)

    @staticmethod
    def objection(tokenizer: ResolvedTokenizer) -> str | None:
        return independent_words.objection(outline(tokenizer.json)) if tokenizer.json else "it is written in Python"

    def probe(self, text: str) -> Sequence[int]:
        return self._reference.encode_text(text)

    def encode(self, texts: Ragged) -> Ragged:
        return in_bounded_memory(self._encode, self.probe, texts)

    def _encode(self, texts: Ragged) -> Ragged:
        words = _words_of(texts)
        word_ids = self._ids_of(words)
        first_words = np.searchsorted(words.offsets, texts.offsets)
        ids = Ragged(word_ids.values, word_ids.offsets[first_words])
        unsure = rows_holding(ids, self._stripping_ids)  # Such a token can take white space from the next word.
        rows = np.flatnonzero(~unsure & (texts.lengths > 0))
        for row, start in self._windows.draw(texts, np.diff(first_words), rows):
            first = first_words[row] + start
            window = slice(first, min(first + WINDOW_LENGTH, first_words[row + 1]))
            if word_ids[window].values.tolist() != self.probe(words[window].values.tobytes().decode()):
                raise difference(self.name, texts.row(row))
        return replaced(ids, unsure, self._reference.encode(take(texts, unsure))) if unsure.any() else ids

    def _ids_of(self, words: Ragged) -> Ragged:
        """Arrow finds the distinct words, so that Python sees each only once."""
        coded = to_binary(words).dictionary_encode()
        id_bytes = Ragged.from_bytes(list(map(self._table.__getitem__, coded.dictionary.to_pylist())))
        distinct_ids = Ragged(id_bytes.values.view(np.uint32), id_bytes.offsets // _ID_BYTES)
        return take(distinct_ids, np.from_dlpack(coded.indices))


class _Table(dict[bytes, bytes]):
    """Each word's ids, as bytes, which can be joined at once. A full table is emptied: common words are soon back."""

    def __init__(self, encode: Encode) -> None:
        self._encode, self._bytes = encode, 0

    def __missing__(self, word: bytes) -> bytes:
        if self._bytes > MAX_TABLE_BYTES:
            self.clear()
            self._bytes = 0
        ids = self[word] = array.array("I", self._encode(word.decode())).tobytes()
        self._bytes += len(word) + len(ids) + _ENTRY_BYTES
        return ids


def _words_of(texts: Ragged) -> Ragged:
    """The same bytes, divided into words. None is empty, or runs on into the next text."""
    # No other control character will do: BERT deletes a form feed, and so joins the words around it.
    is_space = functools.reduce(np.logical_or, (texts.values == byte for byte in b" \t\r\n"))
    is_cut = np.zeros(len(texts.values) + 1, bool)
    is_cut[1:-1] = is_space[1:] & ~is_space[:-1]
    is_cut[texts.offsets] = True
    return Ragged(texts.values, np.flatnonzero(is_cut))
