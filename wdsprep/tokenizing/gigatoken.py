"""gigatoken, which is some fifty times as fast as the reference. Use it only through the guard."""

from typing import Any

import msgspec
import numpy as np
import psutil

from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import join_rows, truncate
from wdsprep.tokenizing.resolve import ResolvedTokenizer

SEPARATOR = "\ufdd0"  # A noncharacter, which counts as young, so the guard keeps texts with it from gigatoken.
_sections = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def additive_checksums(texts: Ragged) -> np.ndarray:
    """Each row's size and the sum of its bytes, in 32 bits. A text's is the sum of its tokens'."""
    return texts.lengths.astype(np.uint32) + (texts.sums(texts.values, np.uint8).astype(np.uint32) << 24)


def _spelled(tokens: list[str]) -> Ragged:
    """The bytes of byte-level tokens, in which a character from U+0100 on stands for each unprintable byte."""
    byte_of = np.arange(512).astype(np.uint8)
    byte_of[256 : 256 + 68] = [*range(33), *range(127, 161), 173]
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    return Ragged(byte_of.take(characters, mode="clip"), offsets_of(list(map(len, tokens))))


class Gigatoken:
    # Its word cache has no bound, so it is replaced when the process has grown by this much.
    MAX_GROWTH = 256 << 20
    MIN_BYTES_A_LIFE = 24 << 20

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        from tokenizers.pre_tokenizers import ByteLevel

        content = _sections(tokenizer.json or "")  # The merges are long, and pass through unparsed.
        model = _sections(content["model"])
        vocabulary = msgspec.json.decode(model["vocab"])
        added = [
            token for token in msgspec.json.decode(content["added_tokens"]) if parse_specials or not token["special"]
        ]
        # It refuses a vocabulary that lacks a byte, so such bytes get ids beyond the real ones.
        missing = sorted(byte for byte in ByteLevel.alphabet() if byte not in vocabulary)
        vocabulary.update({byte: tokenizer.highest_id + 1 + at for at, byte in enumerate(missing)})
        self._separator_id = tokenizer.highest_id + len(missing) + 1
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        separator = {"id": self._separator_id, "content": SEPARATOR, "special": True, **flags}

        # The checksum of the text that each id stands for. The last entry is for ids that should not exist.
        self.checksums = np.zeros(self._separator_id + 1, np.uint32)
        self.checksums[list(vocabulary.values())] = additive_checksums(_spelled(list(vocabulary)))
        added_texts = Ragged.from_texts([token["content"] for token in added])
        self.checksums[[token["id"] for token in added]] = additive_checksums(added_texts)
        # A row with one of these is the reference's to encode.
        self.unsure_ids = [vocabulary[byte] for byte in missing]
        self.unsure_ids += [token["id"] for token in added if token["lstrip"] or token["rstrip"]]

        edits = {"added_tokens": [*added, separator], "model": model | {"vocab": vocabulary}}
        self._json = msgspec.json.encode(content | edits)
        self._load()
        self._memory_at_start: int | None = None

    def _load(self) -> None:
        import gigatoken

        self._tokenizer: Any = None  # Freed before its successor is built.
        self._tokenizer = gigatoken.Tokenizer.from_json(self._json)
        self._bytes_seen = 0

    def encode(self, texts: Ragged) -> Ragged:
        """No text may hold SEPARATOR. One call on the joined texts is quicker than a batch, which needs awkward."""
        memory = psutil.Process().memory_info().rss
        self._memory_at_start = self._memory_at_start or memory
        if memory - self._memory_at_start > self.MAX_GROWTH and self._bytes_seen > self.MIN_BYTES_A_LIFE:
            self._load()
        self._bytes_seen += len(texts.values)

        stream = self._tokenizer.encode(join_rows(texts, SEPARATOR.encode()).values.tobytes())
        rows = Ragged(stream, np.append(0, np.flatnonzero(stream == self._separator_id) + 1))
        return truncate(rows, rows.lengths - 1)
