"""Recent characters: the letters, marks and digits that Unicode added after version 3.2, and those yet to come.

gigatoken and tokenizers carry different versions of Unicode's tables, and split or normalise some thousands of these
characters differently. They are too rare for a sample to catch. Only one lies below U+07C0.
"""

import functools
import unicodedata
from collections.abc import Callable

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import sparse_places

# These count too. Unicode 17 took this old letter's case away, and added these signs, which DeepSeek V3 splits by.
_PHARYNGEAL = 0x295
_NEW_SIGNS = {
    *(0x20C1, 0x2B96, 0xFD90, 0xFD91, 0x1F6D8, 0x1FA8A, 0x1FA8E, 0x1FAC8, 0x1FACD, 0x1FAEA, 0x1FAEF, 0x1FBFA),
    *range(0xFBC3, 0xFBD3), *range(0xFDC8, 0xFDCF), *range(0x10ED0, 0x10ED9), *range(0x1CCFA, 0x1CCFD),
    *range(0x1CEBA, 0x1CED1), *range(0x1CEE0, 0x1CEF1), *range(0x1F777, 0x1F77B), *range(0x1F8D0, 0x1F8D9),
    *range(0x1FA54, 0x1FA58),
}  # fmt: skip
_LEAST_LEAD_BYTE = 0xCA  # The pharyngeal's first byte.
# Most Greek, Cyrillic, Chinese and Korean characters start with one of these bytes, and all that do are old.
_OLD_LEAD_BYTES = [*range(0xCB, 0xDF), 0xE5, 0xE6, 0xE7, 0xE8, 0xEB, 0xEC]
_FOUR_BYTE_LEAD = 0xF0
# By a character's first three bytes, whether it was seen and is old. Only the pages that are written take memory.
_seen_old = np.zeros(1 << 24, bool)
_BLOCK = 64  # So many characters differ only in their last byte.


@functools.cache
def _is_recent(code_point: int) -> bool:
    if code_point < 0x7C0:
        return code_point == _PHARYNGEAL
    if code_point in _NEW_SIGNS:
        return True
    character = chr(min(code_point, 0x10FFFF))
    category = unicodedata.category(character)
    return (category[0] in "LMN" or category == "Cn") and unicodedata.ucd_3_2_0.category(character) == "Cn"


@functools.cache
def _block_has_recent(block: int) -> bool:
    return any(map(_is_recent, range(block * _BLOCK, (block + 1) * _BLOCK)))


def rows_with_recent_characters(texts: Ragged) -> np.ndarray:
    """For each text, whether it holds one."""
    starts = _candidate_starts(texts.values)
    first, second, third = (texts.values.take(starts + step, mode="clip").astype(np.int32) for step in range(3))
    keys = first << 16 | second << 8 | third
    unknown = np.flatnonzero(~_seen_old.take(keys))
    if not unknown.size:
        return np.zeros(len(texts), bool)
    starts, keys = starts[unknown], keys[unknown]
    recent = _ask_once_each(_is_recent, _code_points(texts.values, starts))
    _seen_old[keys[~recent & (first[unknown] < _FOUR_BYTE_LEAD)]] = True
    return _rows_at(texts, starts[recent])


def tokens_with_recent_characters(spellings: Ragged) -> np.ndarray:
    """For each token, whether one may start in it. A token can end before its last character does."""
    starts = _candidate_starts(spellings.values)
    starts = starts[~np.isin(spellings.values[starts], _OLD_LEAD_BYTES)]
    lead, code_points = spellings.values[starts], _code_points(spellings.values, starts)
    ends = starts + np.select([lead >= _FOUR_BYTE_LEAD, lead >= 0xE0], [4, 3], 2)
    missing_bytes = ends - spellings.offsets[np.searchsorted(spellings.offsets, starts, "right")]
    recent, whole, nearly_whole = missing_bytes > 1, missing_bytes <= 0, missing_bytes == 1
    recent[whole] = _ask_once_each(_is_recent, code_points[whole])
    recent[nearly_whole] = _ask_once_each(_block_has_recent, code_points[nearly_whole] // _BLOCK)
    return _rows_at(spellings, starts[recent])


def _candidate_starts(text: np.ndarray) -> np.ndarray:
    """Where each character from U+0280 on starts."""
    return sparse_places(text >= _LEAST_LEAD_BYTE)


def _code_points(text: np.ndarray, starts: np.ndarray) -> np.ndarray:
    lead, *rest = (text.take(starts + step, mode="clip").astype(np.intp) for step in range(4))
    tail = (rest[0] & 63) << 12 | (rest[1] & 63) << 6 | rest[2] & 63
    shorter = np.where(lead >= 0xE0, (lead & 15) << 12 | tail >> 6, (lead & 31) << 6 | tail >> 12)
    return np.where(lead >= _FOUR_BYTE_LEAD, (lead & 7) << 18 | tail, shorter)


def _rows_at(texts: Ragged, places: np.ndarray) -> np.ndarray:
    found = np.zeros(len(texts), bool)
    found[np.searchsorted(texts.offsets, places, "right") - 1] = True
    return found


def _ask_once_each(question: Callable[[int], bool], numbers: np.ndarray) -> np.ndarray:
    answers = np.zeros(numbers.max(initial=0) + 1, bool)
    answers[numbers] = True
    distinct = np.flatnonzero(answers)
    answers[distinct] = list(map(question, distinct.tolist()))
    return answers[numbers]
