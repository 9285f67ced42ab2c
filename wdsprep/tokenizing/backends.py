"""The libraries that turn text into ids, behind one interface. None adds special tokens, truncates or pads."""

import functools
from typing import Any, Protocol

import msgspec
import numpy as np
import psutil

from wdsprep.arrays import Ragged, offsets_of
from wdsprep.tokenizing.pipeline import Pipeline, auto_tokenizer
from wdsprep.tokenizing.seams import in_bounded_memory

SEPARATOR = "\ufdd0"  # A noncharacter, which counts as young, so the guard keeps texts with it from gigatoken.
_sections = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Backend(Protocol):
    def encode(self, texts: Ragged) -> Ragged:
        """UTF-8 rows to rows of uint32 ids."""


class Reference:
    """`tokenizers`, or transformers for a tokenizer that is written in Python. Its ids are right by definition."""

    def __init__(self, pipeline: Pipeline, parse_specials: bool) -> None:
        from tokenizers import Tokenizer

        self.rust: Any = pipeline.json and Tokenizer.from_str(pipeline.json)
        if self.rust:
            self.rust.encode_special_tokens = not parse_specials
        else:
            self.python = auto_tokenizer(pipeline)
        self._parse_specials = parse_specials

    def token_id(self, token: str) -> int | None:
        return self.rust.token_to_id(token) if self.rust else self.python.get_vocab().get(token)

    @functools.cached_property
    def token_lengths(self) -> np.ndarray:
        """By id, in the characters that the vocabulary spells text with."""
        vocabulary = (self.rust or self.python).get_vocab()
        joiner = (self.rust and getattr(self.rust.model, "continuing_subword_prefix", None)) or ""
        lengths = np.zeros(max(vocabulary.values()) + 1, np.int32)
        lengths[list(vocabulary.values())] = [len(token.removeprefix(joiner) or token) for token in vocabulary]
        return lengths

    def encode_text(self, text: str) -> list[int]:
        if self.rust:
            return self.rust.encode_batch_fast([text], add_special_tokens=False)[0].ids
        options = {"add_special_tokens": False, "split_special_tokens": not self._parse_specials, "verbose": False}
        return self.python(text, **options)["input_ids"]

    def encode(self, texts: Ragged) -> Ragged:
        return in_bounded_memory(self._encode, self.encode_text, texts)

    def _encode(self, texts: Ragged) -> Ragged:
        return Ragged.from_lists([self.encode_text(text) for text in texts.to_texts()], np.uint32)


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
    """Some fifty times as fast as the reference. Use it only through `Guarded`."""

    # Its word cache has no bound, so it is replaced when the process has grown by this much.
    MAX_GROWTH = 256 << 20
    MIN_BYTES_A_LIFE = 24 << 20

    def __init__(self, pipeline: Pipeline, parse_specials: bool) -> None:
        from tokenizers.pre_tokenizers import ByteLevel

        content = _sections(pipeline.json or "")  # The merges are long, and pass through unparsed.
        model = _sections(content["model"])
        vocabulary = msgspec.json.decode(model["vocab"])
        added = [
            token for token in msgspec.json.decode(content["added_tokens"]) if parse_specials or not token["special"]
        ]
        # It refuses a vocabulary that lacks a byte, so such bytes get ids beyond the real ones.
        missing = sorted(byte for byte in ByteLevel.alphabet() if byte not in vocabulary)
        vocabulary.update({byte: pipeline.highest_id + 1 + at for at, byte in enumerate(missing)})
        self._separator_id = pipeline.highest_id + len(missing) + 1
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

        stream = self._tokenizer.encode(texts.join(SEPARATOR.encode()).values.tobytes())
        rows = Ragged(stream, np.append(0, np.flatnonzero(stream == self._separator_id) + 1))
        return rows.truncate(rows.lengths - 1)


@functools.lru_cache(maxsize=8)
def reference_for(pipeline: Pipeline, parse_specials: bool) -> Reference:
    return Reference(pipeline, parse_specials)
