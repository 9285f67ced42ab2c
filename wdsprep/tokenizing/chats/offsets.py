"""A text's tokens with their places in it, from `tokenizers`, in bounded memory."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from wdsprep.sources.render.chat_layouts import BadChatError
from wdsprep.tokenizing.seams import PIECE_CHARS, UnbrokenTextError, pieces_of


class LocatedTokens(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # For each, the character at which it starts, and that at which it ends.

    def between(self, start: int, end: int | None = None) -> "LocatedTokens":
        return LocatedTokens(self.ids[start:end], self.offsets[start:end])

    def moved(self, characters: int) -> "LocatedTokens":
        return LocatedTokens(self.ids, self.offsets + characters)

    @staticmethod
    def joined(parts: Sequence["LocatedTokens"]) -> "LocatedTokens":
        return LocatedTokens(*map(np.concatenate, zip(*parts, strict=True)))


def tokens_of(tokenizer: Any, text: str) -> LocatedTokens:
    """A long text is tokenized in pieces, as seams.py explains."""
    try:
        return _at_once(tokenizer, text) if len(text) <= PIECE_CHARS else _in_pieces(tokenizer, text)
    except (TypeError, UnicodeError) as error:
        raise BadChatError("it holds a lone surrogate, which is not text") from error
    except UnbrokenTextError as error:
        raise BadChatError(str(error)) from error


def _at_once(tokenizer: Any, text: str) -> LocatedTokens:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
    return LocatedTokens(np.array(encoding.ids, np.uint32), offsets)


def _in_pieces(tokenizer: Any, text: str) -> LocatedTokens:
    def probe(short_text: str) -> list[int]:
        return tokenizer.encode(short_text, add_special_tokens=False).ids

    parts, start = [], 0
    for context, piece in pieces_of(probe, [text]):
        tokens, context_ids = _at_once(tokenizer, context + piece), probe(context)
        if tokens.ids[: len(context_ids)].tolist() != context_ids:
            raise BadChatError(f"its text cannot be cut safely before {piece[:40]!r}")
        parts.append(tokens.between(len(context_ids)).moved(start - len(context)))
        start += len(piece)
    return LocatedTokens.joined(parts)
