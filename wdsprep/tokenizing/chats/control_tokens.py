"""Tokenizing a rendered chat, so that only the template's own control tokens become control tokens.

The chat is rendered a second time, *escaped*: each control token in a message has lost its first character to a
placeholder. So the two texts have the same length, and those that are left in the escaped one are the template's.

    text     <user>Say <end><end>
    escaped  <user>Say ?end><end>
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.chats.frame import any_of
from wdsprep.tokenizing.chats.offsets import LocatedTokens, tokens_of
from wdsprep.tokenizing.chats.template import RESERVED
from wdsprep.tokenizing.resolve import ResolvedTokenizer

_PLACEHOLDER = "\ufdd0"


class _AddedTokens(msgspec.Struct):
    added_tokens: list[dict[str, Any]]


class ControlTokens:
    """A tokenizer's special tokens, and the other added ones that a template prints in `around_turns`."""

    def __init__(self, resolved: ResolvedTokenizer, around_turns: str) -> None:
        self._resolved = resolved
        self._added = msgspec.json.decode(resolved.json or "", type=_AddedTokens).added_tokens
        for token in self._added:  # Some tokenizers do not mark their speakers' tokens as special.
            text = token["content"]
            token["special"] |= bool(text.strip()) and text in around_turns and "think" not in text
        self.text_by_id = {token["id"]: token["content"] for token in self._added if token["special"]}
        self.added_tokens = re.compile(any_of(token["content"] for token in self._added))  # Control tokens or not.
        self._parsing = Reference.load(resolved, True)

        to_escape = [*filter(str.strip, self.text_by_id.values()), *RESERVED]
        self._start = re.compile(f"(?={any_of(to_escape)}).", re.DOTALL)
        by_first_character = defaultdict(list)
        for text in to_escape:
            by_first_character[text[0]].append(text)
        self._searches = [(first, re.compile(any_of(texts))) for first, texts in by_first_character.items()]

    def occur_in(self, text: str) -> bool:
        """One pattern would be tried at every position. A search for a first character skips at memory's speed."""
        for first, pattern in self._searches:  # noqa: SIM110 (a generator takes twice as long)
            if first in text and pattern.search(text):
                return True
        return False

    def escaped(self, value: Any) -> Any:
        """A copy of messages, tools or a part of them that spells out no control token."""
        if isinstance(value, str):
            return self._start.sub(_PLACEHOLDER, value) if self.occur_in(value) else value
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        return value

    def tokenize(self, text: str, escaped_text: str) -> LocatedTokens:
        """The tokens of `text`, in which only the control tokens that `escaped_text` has too are control tokens."""
        parsed = tokens_of(self._parsing.rust, escaped_text)
        if text == escaped_text:
            return parsed
        # Each stretch between two control tokens that was escaped is tokenized again, as plain text.
        end_of_text = (len(parsed.ids), len(text), len(text))
        parts, start, first_token = [], 0, 0
        for control, control_start, control_end in [*self._controls_in(parsed, escaped_text), end_of_text]:
            stretch = text[start:control_start]
            if stretch == escaped_text[start:control_start]:
                parts.append(parsed.between(first_token, control))
            else:
                parts.append(tokens_of(self._not_parsing, stretch).moved(start))
            parts.append(parsed.between(control, control + 1))
            start, first_token = control_end, control + 1
        return LocatedTokens.joined(parts)

    def _controls_in(self, tokens: LocatedTokens, text: str) -> Iterator[tuple[int, int, int]]:
        """For each control token: its index among the tokens, and its start and end in the text."""
        for index in np.flatnonzero(np.isin(tokens.ids, list(self.text_by_id))).tolist():
            start, end = tokens.offsets[index].tolist()
            if self.text_by_id[tokens.ids[index]] == text[start:end].strip():
                yield index, start, end

    @functools.cached_property
    def _not_parsing(self) -> Any:
        """A tokenizer that takes no text for a control token. Few datasets need it."""
        if len(self.text_by_id) == len(self._parsing.special_tokens):  # None had to be marked as special.
            return Reference.load(self._resolved, False).rust
        pipeline = json.loads(self._resolved.json or "") | {"added_tokens": self._added}
        return Reference(msgspec.structs.replace(self._resolved, json=json.dumps(pipeline)), False).rust
