"""Tokenize a long text in pieces, and get the ids of tokenizing it whole.

A seam is a place where the ids before it do not depend on the text after it, nor the reverse. Each is checked by
tokenizing the text around it. A piece is tokenized behind the text that precedes it, whose ids are then removed, so
that a tokenizer that treats the start of a text specially does not do so at a seam.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import emptied, replaced, to_texts
from wdsprep.errors import WdsprepError

Encode = Callable[[str], Sequence[int] | np.ndarray]
EncodeRows = Callable[[Ragged], Ragged]
PIECE_CHARS = 1 << 19
CONTEXT_CHARS = 256
_PIECES_A_CALL = 8  # Like a batch of documents in size, since each call has a fixed cost.
MAX_UNBROKEN_CHARS = 1 << 23
_SEARCH_CHARS = 1 << 13
_TRIES = 8
# Best first: a space between letters; then, for scripts without spaces and for tables, any end of a word or number.
_CANDIDATES = (
    re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])"),
    re.compile(r"(?<=[^\W_])(?=\W)"),
    re.compile(r"(?<=\S)(?=\s)"),
)


class UnbrokenTextError(WdsprepError):
    """A text is too long to tokenize whole, and has no seam. Whoever catches it knows its place."""

    row = 0  # Among the texts that were encoded together.


def find_seam(probe: Encode, text: str, start: int, end: int) -> int | None:
    """A seam from `start` up to `end`, with enough of `text` on both sides to check it."""
    for pattern in _CANDIDATES:
        matches = pattern.finditer(text, max(start, 2 * CONTEXT_CHARS), min(end, len(text) - 2 * CONTEXT_CHARS))
        for match in islice(matches, _TRIES):
            at, tails = match.start(), []
            for reach in (CONTEXT_CHARS, 2 * CONTEXT_CHARS):
                before = list(probe(text[at - reach : at]))
                around = list(probe(text[at - reach : at + 2 * CONTEXT_CHARS]))
                tails.append(around[len(before) :] if around[: len(before)] == before else None)
            if tails[0] is not None and tails[0] == tails[1]:
                return at
    return None


def up_to_seam(probe: Encode, chunks: Iterator[str]) -> str:
    """The text before the first seam, or all of it. The answer is the same however the text is chunked."""
    text = ""
    for start in range(0, MAX_UNBROKEN_CHARS + 1, _SEARCH_CHARS):
        while len(text) < start + 2 * _SEARCH_CHARS and (chunk := next(chunks, None)) is not None:
            text += chunk
        seam = find_seam(probe, text, start, start + _SEARCH_CHARS)
        if seam or start >= len(text):
            return text[:seam]
    raise _unbroken_error(text)


def encode_pieces(encode: EncodeRows, probe: Encode, chunks: Iterable[str], before: str = "") -> Iterator[np.ndarray]:
    """The ids of the text in `chunks`, a piece at a time. It starts a document, or at a seam that follows `before`."""
    pieces = pieces_of(probe, chunks, before)
    while batch := list(islice(pieces, _PIECES_A_CALL)):
        ids = encode(Ragged.from_texts([context + piece for context, piece in batch]))
        for row, (context, piece) in enumerate(batch):
            known = probe(context) if context else []
            if not np.array_equal(ids.row(row)[: len(known)], known):
                raise UnbrokenTextError(f"the text cannot be cut safely before {piece[:40]!r}")
            yield ids.row(row)[len(known) :]


def pieces_of(probe: Encode, chunks: Iterable[str], before: str = "") -> Iterator[tuple[str, str]]:
    """Each with the end of the text before it."""
    before, text, searched = before[-CONTEXT_CHARS:], "", PIECE_CHARS // 2
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE_CHARS // 2):
            text += chunk[start : start + PIECE_CHARS // 2]
            if len(text) < PIECE_CHARS:
                continue
            if at := find_seam(probe, text, searched, len(text)):
                yield before, text[:at]
                before, text, searched = text[at - CONTEXT_CHARS : at], text[at:], PIECE_CHARS // 2
            elif (searched := len(text) - 2 * CONTEXT_CHARS) > MAX_UNBROKEN_CHARS:
                raise _unbroken_error(text)
    yield before, text


def in_bounded_memory(encode: EncodeRows, probe: Encode, texts: Ragged) -> Ragged:
    """`encode(texts)`, with long rows in pieces: tokenizing takes up to a hundred times a text's size."""

    def in_pieces(row: int) -> Ragged:
        try:
            pieces = list(encode_pieces(encode, probe, to_texts(texts[row : row + 1])))
        except UnbrokenTextError as error:
            error.row = row
            raise
        return Ragged.single(np.concatenate(pieces))

    is_long = texts.lengths > 4 * PIECE_CHARS  # In bytes.
    if not is_long.any():
        return encode(texts)
    long_ids = Ragged.concat([in_pieces(row) for row in np.flatnonzero(is_long).tolist()])
    return replaced(encode(emptied(texts, is_long)), is_long, long_ids)


def _unbroken_error(text: str) -> UnbrokenTextError:
    return UnbrokenTextError(
        f"the text runs for over {MAX_UNBROKEN_CHARS:,} characters without a break between words, from "
        f"{text[:40]!r}, unless max_chars cuts it"
    )
