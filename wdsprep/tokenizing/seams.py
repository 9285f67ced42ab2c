"""Tokenize a long text in pieces, and get the ids of tokenizing it whole.

A seam is a place where the ids before it do not depend on the text after it, nor the reverse. Each is checked by
tokenizing the text around it. A piece is tokenized behind the text that precedes it, whose ids are then removed, so
that a tokenizer that treats the start of a text specially does not do so at a seam.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from wdsprep.arrays import Ragged
from wdsprep.errors import WdsprepError

Encode = Callable[[str], Sequence[int] | np.ndarray]
PIECE_CHARS = 1 << 19
CONTEXT_CHARS = 256
MAX_UNBROKEN_CHARS = 1 << 23
_TRIES = 8
# Best first: a space between letters; then, for scripts without spaces and for tables, any end of a word or number.
_CANDIDATES = (
    re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])"),
    re.compile(r"(?<=[^\W_])(?=\W)"),
    re.compile(r"(?<=\S)(?=\s)"),
)


def find_seam(reference: Encode, text: str, start: int, end: int) -> int | None:
    """A seam from `start` up to `end`, with enough of `text` on both sides to check it."""
    for pattern in _CANDIDATES:
        matches = pattern.finditer(text, max(start, 2 * CONTEXT_CHARS), min(end, len(text) - 2 * CONTEXT_CHARS))
        for match in islice(matches, _TRIES):
            at, tails = match.start(), []
            for reach in (CONTEXT_CHARS, 2 * CONTEXT_CHARS):
                before = list(reference(text[at - reach : at]))
                around = list(reference(text[at - reach : at + 2 * CONTEXT_CHARS]))
                tails.append(around[len(before) :] if around[: len(before)] == before else None)
            if tails[0] is not None and tails[0] == tails[1]:
                return at
    return None


def encode_pieces(encode: Encode, reference: Encode, chunks: Iterable[str], before: str = "") -> Iterator[np.ndarray]:
    """The ids of the text in `chunks`, a piece at a time. It starts a document, or at a seam that follows `before`."""

    def ids(piece: str) -> np.ndarray:
        known = reference(before) if before else []
        found = np.asarray(encode(before + piece), np.uint32)
        if not np.array_equal(found[: len(known)], known):
            raise WdsprepError(f"cannot cut a long document safely before {piece[:40]!r}. Split it into several.")
        return found[len(known) :]

    text, searched = "", PIECE_CHARS // 2
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE_CHARS // 2):
            text += chunk[start : start + PIECE_CHARS // 2]
            if len(text) < PIECE_CHARS:
                continue
            if at := find_seam(reference, text, searched, len(text)):
                yield ids(text[:at])
                before, text, searched = text[at - CONTEXT_CHARS : at], text[at:], PIECE_CHARS // 2
            elif (searched := len(text) - 2 * CONTEXT_CHARS) > MAX_UNBROKEN_CHARS:
                raise unbroken_error(text)
    yield ids(text)


def in_bounded_memory(encode: Callable[[Ragged], Ragged], reference: Encode, texts: Ragged) -> Ragged:
    """`encode(texts)`, with long rows in pieces: tokenizing takes up to a hundred times a text's size."""

    def pieces(text: str) -> Ragged:
        ids = encode_pieces(lambda piece: encode(Ragged.from_texts([piece])).values, reference, [text])
        return Ragged.single(np.concatenate(list(ids)))

    is_long = texts.lengths > 4 * PIECE_CHARS  # In bytes.
    if not is_long.any():
        return encode(texts)
    short = encode(texts.truncate(np.where(is_long, 0, texts.lengths)))
    return short.replace(np.flatnonzero(is_long), Ragged.concat([pieces(text) for text in texts[is_long].to_texts()]))


def unbroken_error(text: str) -> WdsprepError:
    return WdsprepError(
        f"a document runs for over {MAX_UNBROKEN_CHARS:,} characters without a break between words, from "
        f"{text[:40]!r}. Remove it, or set max_chars."
    )
