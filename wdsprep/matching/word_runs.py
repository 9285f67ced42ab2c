"""Hashes of a text's *runs* of neighbouring words, whatever their case and Unicode form, and what lies between them.

A word is a stretch of letters, digits and combining marks. Chinese and Japanese have no spaces, so each of their
characters is a word: "It's 東京!" has the words it, s, 東 and 京. In Thai, Lao, Burmese and Khmer, which have none
either, a word ends after its combining marks, and so is about a syllable.

A held-out text matches by each run of 13 words. A shorter one matches whole: within any text if it has five words, and
otherwise only as all of a text, since a few words occur anywhere by chance.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from train_io.arithmetic import mix_bits
from train_io.ragged import offsets_of

RUN_WORDS = 13
FEWEST_QUOTED_WORDS = 5
PASSAGE_CHARS = 1 << 16  # So that the work stays in the processor's cache.
_NO_WORD, _WHOLE_WORD, _IN_WORD, _ENDS_SYLLABLE, _NOT_LOOKED_UP = range(5)
_WITHOUT_SPACES = (range(0x3040, 0x3100), range(0x3400, 0xA000), range(0xF900, 0xFB00), range(0x20000, 0x40000))
_IN_SYLLABLES = (range(0xE00, 0xF00), range(0x1000, 0x10A0), range(0x1780, 0x1800))
_INVISIBLE = re.compile("[\u00ad\u200b-\u200d\u2060\ufeff]")
_FACTOR = 0x9E3779B97F4A7C15
_CONTEXT_WORDS = 12


class Runs(NamedTuple):
    hashes: np.ndarray
    rows: np.ndarray  # For each, the number of its text.


class _Words:
    """Of several texts, in their order."""

    def __init__(self, texts: Sequence[str]) -> None:
        folded = [f"{_normalized(text).casefold()} " for text in texts]
        characters = _code_points("".join(folded))
        starts, ends = _word_bounds(characters)
        self.edges = np.searchsorted(starts, offsets_of(list(map(len, folded))))  # Each text's first word.
        self.counts = np.diff(self.edges)
        self._rows = np.repeat(np.arange(len(texts)), self.counts)
        self._hashes_of = _span_hasher(_span_hasher(characters)(starts, ends))

    def first_words(self, length: int) -> np.ndarray:
        """Of all runs of that length."""
        return np.flatnonzero(self._rows[: max(len(self._rows) - length + 1, 0)] == self._rows[length - 1 :])

    def runs(self, first_words: np.ndarray, lengths: int | np.ndarray) -> Runs:
        return Runs(self._hashes_of(first_words, first_words + lengths), self._rows[first_words])

    def runs_that_fit(self, first_words: np.ndarray, length: int) -> Runs:
        text_ends = self.edges[self._rows[first_words] + 1]
        return self.runs(first_words[first_words + length <= text_ends], length)

    def whole_texts(self, fewer_than: int) -> Runs:
        rows = np.flatnonzero((self.counts > 0) & (self.counts < fewer_than))
        return self.runs(self.edges[rows], self.counts[rows])

    def openings(self, first_words: np.ndarray) -> Runs:
        """Their hashes are inverted, so that none equals a run's."""
        hashes, rows = self.runs(first_words, FEWEST_QUOTED_WORDS)
        return Runs(~hashes, rows)


def held_out_runs(texts: Sequence[str]) -> Runs:
    """With the *opening* of each short text, its first words. That matches nothing, and tells where to look closer."""
    words = _Words(texts)
    short_texts = np.flatnonzero((words.counts >= FEWEST_QUOTED_WORDS) & (words.counts < RUN_WORDS))
    long_runs = words.runs(words.first_words(RUN_WORDS), RUN_WORDS)
    return _joined([long_runs, words.whole_texts(RUN_WORDS), words.openings(words.edges[short_texts])])


def suspect_runs(texts: Sequence[str], may_be_held_out: Callable[[np.ndarray], np.ndarray]) -> Runs:
    """Those that could match. `may_be_held_out` is true at least for the hashes of `held_out_runs`."""
    words = _Words(texts)
    first_words = words.first_words(FEWEST_QUOTED_WORDS)
    first_words = first_words[may_be_held_out(words.openings(first_words).hashes)]
    short_runs = [words.runs_that_fit(first_words, length) for length in range(FEWEST_QUOTED_WORDS, RUN_WORDS)]
    long_runs = words.runs(words.first_words(RUN_WORDS), RUN_WORDS)
    hashes, rows = _joined([long_runs, *short_runs, words.whole_texts(FEWEST_QUOTED_WORDS)])
    suspects = np.flatnonzero(may_be_held_out(hashes))
    return Runs(hashes[suspects], rows[suspects])


def _joined(parts: Sequence[Runs]) -> Runs:
    return Runs(*map(np.concatenate, zip(*parts, strict=True)))


def _normalized(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))


def word_count(text: str) -> int:
    return len(_word_bounds(_code_points(text))[0])


def passages(chunks: Iterable[str]) -> Iterator[str]:
    """A text of any size in short parts of whole words, which overlap so that each of its runs is in one."""
    carried = ""
    for chunk in chunks:
        for at in range(0, len(chunk), PASSAGE_CHARS):
            text = _normalized(carried + chunk[at : at + PASSAGE_CHARS])
            starts, ends = (bounds[-RUN_WORDS:].tolist() for bounds in _word_bounds(_code_points(text)))
            may_go_on = bool(ends) and ends[-1] == len(text)
            yield text[: starts[-1]] if may_go_on else text
            carried = " ".join(text[start:end] for start, end in zip(starts, ends, strict=True))
            carried += "" if may_go_on else " "
    yield carried


def excerpt(text: str, run_hash: int) -> str | None:
    """That run with a few words on either side, if the text has it."""
    words, text = _Words([text]), _normalized(text)
    for length in range(RUN_WORDS, 0, -1):
        if len(found := np.flatnonzero(words.runs(words.first_words(length), length).hashes == run_hash)):
            break
    else:
        return None
    starts, ends = _word_bounds(_code_points(text))
    first, last = found[0] - _CONTEXT_WORDS, found[0] + length - 1 + _CONTEXT_WORDS
    start, end = starts[first] if first > 0 else 0, ends[last] if last < len(ends) - 1 else len(text)
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _word_bounds(characters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each word starts, and where it ends."""
    kinds = _kinds_of(characters)
    is_in_word, continues = kinds != _NO_WORD, np.zeros(len(kinds) + 1, bool)
    continues[1:-1] = (kinds[:-1] >= _IN_WORD) & (kinds[1:] >= kinds[:-1])  # No letter follows a syllable's end.
    return np.flatnonzero(is_in_word & ~continues[:-1]), np.flatnonzero(is_in_word & ~continues[1:]) + 1


def _kinds_of(characters: np.ndarray) -> np.ndarray:
    table = _kinds_by_code_point()
    kinds = table.take(characters)
    if kinds.max(initial=0) < _NOT_LOOKED_UP:
        return kinds
    for code_point in np.unique(characters[kinds == _NOT_LOOKED_UP]).tolist():
        table[code_point] = _kind_of(code_point)
    return table.take(characters)


def _kind_of(code_point: int) -> int:
    category = unicodedata.category(chr(code_point))[0]
    if category not in "LMN":
        return _NO_WORD
    if any(code_point in each for each in _WITHOUT_SPACES):
        return _WHOLE_WORD
    return _ENDS_SYLLABLE if category == "M" and any(code_point in each for each in _IN_SYLLABLES) else _IN_WORD


@functools.cache
def _kinds_by_code_point() -> np.ndarray:
    """It is filled as characters are met, since looking up all would take each process a second."""
    return np.full(0x110000, _NOT_LOOKED_UP, np.uint8)


def _span_hasher(values: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From starts and ends to a hash of each values[start:end], wherever it lies.

    It is a polynomial, so one running sum gives all of them.
    """
    powers, inverse_powers = _powers(len(values).bit_length())
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * powers[: len(values)], out=sums[1:])
    return lambda starts, ends: mix_bits((sums[ends] - sums[starts]) * inverse_powers[starts] + np.uint64(_FACTOR))


@functools.lru_cache(maxsize=8)
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    factors = np.full(1 << bits, _FACTOR, np.uint64), np.full(1 << bits, pow(_FACTOR, -1, 1 << 64), np.uint64)
    return np.cumprod(factors[0]), np.cumprod(factors[1])
