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
from wdsprep.fields.row_blobs import blob_digests, digest_of, main_blobs
from wdsprep.matching.minhash import signatures_of
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import Documents
from wdsprep.sources.render.chat_layouts import calls_of, standard_messages
from wdsprep.tokenizing.backend import Backend

_WORD = re.compile(r"\S{1,200}")
_FIRST_CHARACTER_ID = 1 << 31  # Above every vocabulary.
_NOTHING = bytes(16)


class Digests(NamedTuple):
    # Two integers for the text with any pair, kept sequences and blobs. Labels change only the second.
    whole: np.ndarray
    for_holdout: np.ndarray | None = None  # Where that is not the first of them.


def digests_of(candidates: Candidates, recipe: Recipe, prompts: Ragged | None, labels: np.ndarray | None) -> Digests:
    kept = [*map(_hashed_sequence, candidates.sequences[1:]), *blob_digests(candidates, recipe)]
    main = (
        _hashed_sequence(candidates) if "text" in candidates.rendered else _in_place_of_text(candidates, recipe, kept)
    )
    pair = [_hashed(candidates.rendered["pair"])] if "pair" in candidates.rendered else []
    others = [*pair, *kept]
    whole = as_integers(_joined([main, *others])).copy()
    if labels is not None:
        whole[:, 1] ^= labels
    if not recipe.holdout or (not others and prompts is None):
        return Digests(whole)
    known_by = main
    if prompts is not None:
        known_by = [
            own if length else text for own, length, text in zip(_hashed(prompts), prompts.lengths, main, strict=True)
        ]
    if candidates.found_blobs:
        known_by = [
            blob.digest if blob else own for blob, own in zip(main_blobs(candidates, recipe), known_by, strict=True)
        ]
    return Digests(whole, as_integers(known_by)[:, 0])


def _in_place_of_text(candidates: Candidates, recipe: Recipe, sequences_and_blobs: list[list[bytes]]) -> list[bytes]:
    """Beside a blob only captions count, as other values may be its ids. In a row with no blob, every value counts."""

    def joined(columns: list[list[bytes]]) -> list[bytes]:
        return _joined(columns) if columns else [_NOTHING] * candidates.count

    templates = recipe.templates_of(candidates.source)
    values = {key: _hashed(candidates.rendered[key]) for key in sorted(templates.keys() & candidates.rendered.keys())}
    captions = joined([values[key] for key in recipe.caption_keys])
    everything = joined([*values.values(), *sequences_and_blobs])
    rows = zip(main_blobs(candidates, recipe), captions, everything, strict=True)
    return [caption if blob else all_values for blob, caption, all_values in rows]


def _joined(columns: list[list[bytes]]) -> list[bytes]:
    """A digest of each row's digests. That of a single one is itself."""
    if len(columns) == 1:
        return columns[0]
    return [xxhash.xxh3_128_digest(b"".join(parts)) for parts in zip(*columns, strict=True)]


def _hashed_sequence(sequence: Candidates) -> list[bytes]:
    """A chat's text holds the day if its template reads that, so then its messages are hashed."""
    if not sequence.chats or "strftime_now" not in str(sequence.backend.tokenizer.chat_template):
        return _hashed(sequence.rendered["text"])
    chats = zip(sequence.stored_chats["text"], sequence.kept, strict=True)
    return [_hashed_messages(*chat) if is_kept else _NOTHING for chat, is_kept in chats]


def _hashed_messages(chat: Any, tools: Any) -> bytes:
    said = [(message["role"], message["content"], calls_of(message)) for message in standard_messages(chat)]
    return xxhash.xxh3_128_digest(json.dumps([said, tools], default=str).encode())


def sum_of_hashes(documents: Documents) -> int:
    """Of all that each document holds."""
    columns: list[Iterable[bytes]] = [_hashed(from_arrow(texts)) for _, texts in sorted(documents.texts.items())]
    columns += [(ascii(chat).encode() for chat in chats) for _, chats in sorted(documents.chats.items())]
    columns += [map(digest_of, column) for _, column in sorted(documents.blobs.items())]
    return sum(xxhash.xxh3_64_intdigest(b"".join(row)) for row in zip(*columns, strict=True)) % 2**64


def as_integers(digests: list[bytes]) -> np.ndarray:
    """Two for each."""
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def _hashed(texts: Ragged) -> list[bytes]:
    return list(map(xxhash.xxh3_128_digest, to_binary(texts).to_pylist()))


def near_signatures(
    candidates: Candidates, recipe: Recipe, values: Ragged, has_fixed_words: bool, labels: np.ndarray | None
) -> np.ndarray:
    """Of the documents' `values`. Rows with different blobs or labels are never alike."""
    ids = candidates.encode(values) if has_fixed_words else _ids_made_already(candidates)
    unknown_id = candidates.backend.tokenizer.unknown_id
    if unknown_id is not None and (has_unknown := ids.sums(ids.values == unknown_id) > 0).any():
        spelled = map(speller(candidates.backend), to_texts(take(values, has_unknown)))
        ids = replaced(ids, has_unknown, Ragged.concat(list(map(Ragged.single, spelled))))
    salts = np.zeros(len(ids), np.uint64) if labels is None else labels.copy()
    if blobs := blob_digests(candidates, recipe):
        salts ^= np.array([xxhash.xxh3_64_intdigest(b"".join(row)) for row in zip(*blobs, strict=True)], np.uint64)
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
