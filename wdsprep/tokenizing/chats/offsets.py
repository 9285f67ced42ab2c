"""Where each token lies in its text: as `tokenizers` reports it, or for a whole batch from the ids alone.

If the tokens' bytes, end to end, are exactly the text's, their lengths give the offsets that `tokenizers` reports. A
tokenizer that normalises a text, or adds or swallows a space, spells something else, and has to be asked for them.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow.compute as pc

from train_io.ragged import Ragged
from wdsprep.arrays import replaced, take, to_binary
from wdsprep.sources.render.chat_layouts import BadChatError
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.seams import PIECE_CHARS, UnbrokenTextError, pieces_of
from wdsprep.tokenizing.vocabulary import byte_fallback_spellings, byte_level_spellings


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
    """From `tokenizers`. To bound the memory, a long text is tokenized in pieces, as seams.py explains."""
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


class _Steps(msgspec.Struct):
    pre_tokenizer: Any = None
    post_processor: Any = None


class TokenBytes:
    """The bytes that each of a tokenizer's ids stands for."""

    def __init__(self, reference: Reference) -> None:
        steps = msgspec.json.decode(reference.tokenizer.json or "{}", type=_Steps)
        added = {id_: token.content for id_, token in reference.rust.get_added_tokens_decoder().items()}
        # One more than there are, for any id that should not exist.
        tokens = [reference.rust.id_to_token(id_) or "" for id_ in range(reference.tokenizer.highest_id + 2)]
        is_byte_level = b'"ByteLevel"' in msgspec.json.encode(steps.pre_tokenizer)
        spelled = byte_level_spellings(tokens) if is_byte_level else byte_fallback_spellings(tokens)
        is_added = np.zeros(len(tokens), bool)
        is_added[list(added)] = True
        self._bytes = replaced(spelled, is_added, Ragged.from_texts([added[id_] for id_ in sorted(added)]))

        # With `trim_offsets`, a token's offsets leave out its spaces, and so cannot be told from its length.
        self._is_trimmed = np.zeros(256, bool)
        if b'"trim_offsets":true' in msgspec.json.encode(steps.post_processor):
            written = "".join(added.values() if is_byte_level else tokens)
            spaces = " " + "".join(character for character in set(written) if character.isspace() or character == "Ġ")
            self._is_trimmed[list(spaces.encode())] = True

    def starts(self, texts: Ragged, ids: Ragged) -> tuple[Ragged, np.ndarray]:
        """Where each token starts if all are laid end to end, and for each row whether they spell its text."""
        tokens = take(self._bytes, np.minimum(ids.values, len(self._bytes) - 1))
        spelled = Ragged(tokens.values, tokens.offsets[ids.offsets])
        is_equal = pc.equal(to_binary(spelled), to_binary(texts)).cast("uint8")
        return Ragged(tokens.offsets[:-1], ids.offsets), np.from_dlpack(is_equal).astype(bool)

    def is_trimmed(self, text_bytes: np.ndarray) -> np.ndarray:
        """For each, whether `tokenizers` may leave it out of its token's offsets."""
        return self._is_trimmed[text_bytes]
