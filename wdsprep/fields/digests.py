"""What `dedup` and `holdout` know a document by: its digest, and for `dedup.near` its MinHash signature."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from train_io.ragged import Ragged
from wdsprep.arrays import from_arrow, join_rows, replaced, take, to_binary, to_texts
from wdsprep.fields.candidates import Candidates
from wdsprep.matching.minhash import signatures_of
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import Documents
from wdsprep.sources.render.chat_layouts import calls_of, standard_messages
from wdsprep.tokenizing.backend import Backend

_WORD = re.compile(r"\S{1,200}")
_FIRST_CHARACTER_ID = 1 << 31  # Above every vocabulary.


class Digests(NamedTuple):
    # Two integers for the text with any pair, kept sequences and images. Labels change only the second.
    whole: np.ndarray
    for_holdout: np.ndarray | None = None  # Where that is not the first of them.


def digests_of(candidates: Candidates, recipe: Recipe, prompts: Ragged | None, labels: np.ndarray | None) -> Digests:
    main, *kept = map(_hashed_sequence, candidates.sequences)
    pair = [_hashed(candidates.rendered["pair"])] if "pair" in candidates.rendered else []
    others = [*pair, *kept, *candidates.image_digests(recipe)]
    joined = [xxhash.xxh3_128_digest(b"".join(parts)) for parts in zip(main, *others, strict=True)] if others else main
    whole = as_integers(joined).copy()
    if labels is not None:
        whole[:, 1] ^= labels
    if not recipe.holdout or (not others and prompts is None):
        return Digests(whole)
    if (images := candidates.own_images) is not None:
        return Digests(whole, as_integers([image.digest for image in images])[:, 0])
    by_text = as_integers(main)[:, 0]
    if prompts is None:
        return Digests(whole, by_text)
    return Digests(whole, np.where(prompts.lengths > 0, as_integers(_hashed(prompts))[:, 0], by_text))


def _hashed_sequence(sequence: Candidates) -> list[bytes]:
    """A chat's text holds the day if its template reads that, so then its messages are hashed."""
    if not sequence.chats or "strftime_now" not in str(sequence.backend.tokenizer.chat_template):
        return _hashed(sequence.rendered["text"])
    chats = zip(sequence.stored_chats["text"], sequence.kept, strict=True)
    return [_hashed_messages(*chat) if is_kept else bytes(16) for chat, is_kept in chats]


def _hashed_messages(chat: Any, tools: Any) -> bytes:
    said = [(message["role"], message["content"], calls_of(message)) for message in standard_messages(chat)]
    return xxhash.xxh3_128_digest(json.dumps([said, tools], default=str).encode())


def sum_of_hashes(documents: Documents) -> int:
    """Of all that each document holds."""
    columns: list[Iterable[bytes]] = [_hashed(from_arrow(texts)) for _, texts in sorted(documents.texts.items())]
    columns += [(ascii(chat).encode() for chat in chats) for _, chats in sorted(documents.chats.items())]
    columns += [(image.digest for image in images) for _, images in sorted(documents.images.items())]
    return sum(xxhash.xxh3_64_intdigest(b"".join(row)) for row in zip(*columns, strict=True)) % 2**64


def as_integers(digests: list[bytes]) -> np.ndarray:
    """Two for each."""
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def _hashed(texts: Ragged) -> list[bytes]:
    return list(map(xxhash.xxh3_128_digest, to_binary(texts).to_pylist()))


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
