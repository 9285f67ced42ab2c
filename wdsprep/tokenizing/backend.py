"""What turns text into ids, and the back end that is right by definition."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import to_texts
from wdsprep.tokenizing.pipeline_json import load_tokenizer
from wdsprep.tokenizing.resolve import ResolvedTokenizer, auto_tokenizer
from wdsprep.tokenizing.seams import in_bounded_memory


class BackendError(Exception):
    """A back end failed or was wrong, so nothing that it made in this write can be trusted."""


class ShortcutError(BackendError):
    """A sampled chat's mask was wrong, so no mask that a shortcut gave in this write can be trusted."""


class Backend(ABC):
    """It adds no special tokens, and neither truncates nor pads. With `parse_specials`, text can spell them out."""

    name: str  # As the manifest records it.

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        self.tokenizer, self.parse_specials = tokenizer, parse_specials

    @classmethod
    def load(cls, tokenizer: ResolvedTokenizer, parse_specials: bool) -> Self:
        """Each process builds it only once."""
        return _build_once(cls, tokenizer, parse_specials)

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_once, (type(self), self.tokenizer, self.parse_specials)

    @staticmethod
    def objection(tokenizer: ResolvedTokenizer) -> str | None:
        """Why it cannot run that tokenizer, or None if it can."""
        return None

    @abstractmethod
    def encode(self, texts: Ragged) -> Ragged:
        """UTF-8 rows to rows of uint32 ids."""

    @abstractmethod
    def probe(self, text: str) -> Sequence[int]:
        """The ids of a short text, for finding seams. They may be unchecked, so they are never stored."""


@functools.lru_cache(maxsize=8)
def _build_once(backend: Any, tokenizer: ResolvedTokenizer, parse_specials: bool) -> Any:
    """Not a method, since Ray cannot pickle a cached one."""
    return backend(tokenizer, parse_specials)


class Reference(Backend):
    """`tokenizers`, or transformers for a tokenizer that is written in Python."""

    def __init__(self, tokenizer: ResolvedTokenizer, parse_specials: bool) -> None:
        super().__init__(tokenizer, parse_specials)
        self.name = "tokenizers" if tokenizer.json else "transformers"
        self.rust: Any = tokenizer.json and load_tokenizer(tokenizer.json)
        if self.rust:
            self.rust.encode_special_tokens = not parse_specials
        else:
            self.python = auto_tokenizer(tokenizer)

    def token_id(self, token: str) -> int | None:
        return self.rust.token_to_id(token) if self.rust else self.python.get_vocab().get(token)

    @property
    def special_tokens(self) -> list[str]:
        """Those that text can spell out only with `parse_specials`."""
        added = self.rust.get_added_tokens_decoder() if self.rust else self.python.added_tokens_decoder
        return [token.content for token in added.values() if token.special]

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
        options = {"add_special_tokens": False, "split_special_tokens": not self.parse_specials, "verbose": False}
        return self.python(**{"text_target" if self.tokenizer.encodes_targets else "text": text}, **options)[
            "input_ids"
        ]

    def decode(self, ids: list[int]) -> str:
        return (self.rust or self.python).decode(ids, skip_special_tokens=False)

    def probe(self, text: str) -> Sequence[int]:
        return self.encode_text(text)

    def encode(self, texts: Ragged) -> Ragged:
        return in_bounded_memory(self._encode, self.encode_text, texts)

    def _encode(self, texts: Ragged) -> Ragged:
        return Ragged.from_lists([self.encode_text(text) for text in to_texts(texts)], np.uint32)
