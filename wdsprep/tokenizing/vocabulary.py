"""A tokenizer's vocabulary as gigatoken is given it, and the text that each id stands for."""

from collections.abc import Collection

import msgspec
import numpy as np

from train_io.ragged import Ragged, offsets_of
from wdsprep.tokenizing.pipeline_json import SPACE_MARK, matched_tokens, outline, stripping_ids
from wdsprep.tokenizing.resolve import ResolvedTokenizer

SEPARATOR = "\ufdd0"  # A noncharacter, which counts as recent, so the reference encodes the texts that hold it.
# Byte-level tokens have a character from U+0100 on in the place of each of these bytes.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_ALPHABET = [chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)]
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class Vocabulary:
    """`json` is for gigatoken. Its ids above the tokenizer's highest are stand-ins, which are never stored."""

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        self.pipeline = outline(tokenizer.json or "")
        model = self.pipeline["model"]
        tokens: dict[str, int] = msgspec.json.decode(model["vocab"])
        added = matched_tokens(self.pipeline, parse_specials)
        self.added_ids = [token["id"] for token in added]
        self.stripping_ids = stripping_ids(added)
        self.is_byte_level = not model["byte_fallback"]
        self.size = tokenizer.highest_id + 1
        self.separator_id: int | None = None

        if self.is_byte_level:
            # gigatoken refuses a vocabulary that lacks a byte.
            if missing := [byte for byte in _ALPHABET if byte not in tokens]:
                tokens |= {byte: id_ for id_, byte in enumerate(missing, self.size)}
                model = model | {"vocab": tokens}
            self.separator_id = self.size + len(missing)
            self.size = self.separator_id + 1
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            added.append({"id": self.separator_id, "content": SEPARATOR, "special": True, **flags})
            added_spellings = Ragged.from_texts([token["content"] for token in added])
            self.spellings = Ragged.concat([byte_level_spellings(tokens), added_spellings])
        else:
            # The allow-list has this flag only without a normalizer. All it would do is make gigatoken search slowly.
            added = [token | {"normalized": False} for token in added]
            self.spellings = byte_fallback_spellings([*tokens, *(token["content"] for token in added)])
        self._ids = np.array([*tokens.values(), *(token["id"] for token in added)])
        self.json = msgspec.json.encode(self.pipeline | {"added_tokens": added, "model": model})

    def by_id(self, values: np.ndarray) -> np.ndarray:
        """From a value for each of `spellings`. An id that no text can give has zero."""
        table = np.zeros(self.size, values.dtype)
        table[self._ids] = values
        return table


def byte_level_spellings(tokens: Collection[str]) -> Ragged:
    byte_of = np.arange(512).astype(np.uint8)
    byte_of[256 : 256 + len(_UNPRINTABLE)] = _UNPRINTABLE
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    return Ragged(byte_of.take(characters, mode="clip"), offsets_of(lengths))


def byte_fallback_spellings(tokens: Collection[str]) -> Ragged:
    return Ragged.from_bytes([_BYTE_TOKENS.get(token) or token.replace(SPACE_MARK, " ").encode() for token in tokens])
