"""The MinHash signatures that `dedup.near` compares."""

import functools
import re
from collections.abc import Callable
from itertools import chain

import numpy as np
import xxhash

from train_io.ragged import Ragged
from wdsprep.arrays import join_rows, replaced, take, to_texts
from wdsprep.fields.candidates import Candidates
from wdsprep.matching.minhash import signatures_of
from wdsprep.recipe.schema import Recipe
from wdsprep.tokenizing.backend import Backend

_WORD = re.compile(r"\S{1,200}")
_FIRST_CHARACTER_ID = 1 << 31  # Above every vocabulary.


def near_signatures(
    candidates: Candidates, recipe: Recipe, values: Ragged, has_fixed_words: bool, labels: np.ndarray | None
) -> np.ndarray:
    """Of the documents' `values`. Rows with different images or labels are never alike."""
    ids = candidates.encode(values) if has_fixed_words else _ids_made_already(candidates)
    unknown_id = candidates.backend.tokenizer.unknown_id
    if unknown_id is not None and (has_unknown := ids.sums(ids.values == unknown_id) > 0).any():
        spelled = map(speller(candidates.backend), to_texts(take(values, has_unknown)))
        ids = replaced(ids, has_unknown, Ragged.concat(list(map(Ragged.single, spelled))))
    salts = np.zeros(len(ids), np.uint64) if labels is None else labels.copy()
    if images := candidates.image_digests(recipe):
        salts ^= np.array([xxhash.xxh3_64_intdigest(b"".join(row)) for row in zip(*images, strict=True)], np.uint64)
    return signatures_of(ids, salts)


def _ids_made_already(candidates: Candidates) -> Ragged:
    parts = []
    for sequence in candidates.sequences:
        keys = ("text", "pair") if "text" in sequence.tokenized else ("prompt", "target")
        parts += [sequence.tokenized[key].astype(np.uint32) for key in keys if key in sequence.tokenized]
    return join_rows(*parts)


@functools.lru_cache(maxsize=1)
def speller(backend: Backend) -> Callable[[str], np.ndarray]:
    """From a text to ids, in which a word with an unknown token has one for each of its characters instead.

    With the tokenizer's own, all texts in a script that it lacks would be alike.
    """

    @functools.lru_cache(maxsize=1 << 14)
    def ids_of(word: str) -> list[int]:
        ids = list(backend.probe(word))
        return [_FIRST_CHARACTER_ID + ord(each) for each in word] if backend.tokenizer.unknown_id in ids else ids

    return lambda text: np.fromiter(chain.from_iterable(ids_of(word[0]) for word in _WORD.finditer(text)), np.uint32)
