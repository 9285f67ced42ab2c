"""A chat to the ids of `apply_chat_template` and a mask of what the model must generate."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from wdsprep.errors import RecipeError
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.chats import probes
from wdsprep.tokenizing.chats.layouts import (
    BadChatError,
    Message,
    content_of,
    has_partial_weight,
    standard_messages,
    standard_tools,
)
from wdsprep.tokenizing.chats.masking import Mask, Masker
from wdsprep.tokenizing.chats.template import RESERVED, ChatTemplate
from wdsprep.tokenizing.chats.turns import Span
from wdsprep.tokenizing.resolve import ResolvedTokenizer

_STAND_IN = "\ufdd0"  # Takes the place of a control token's first character, so that all offsets stay.


@dataclass(frozen=True)
class EncodedChat:
    """The defaults stand in for a bad row."""

    text: str = ""
    content_chars: int = 0
    ids: list[int] = field(default_factory=list)
    loss: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # For `Tally.warn`.
    needs_eos: bool = False  # It ends with an answer that is learnt, and the template has no token to stop one.


class ChatEncoder:
    def __init__(self, resolved: ResolvedTokenizer, parse_specials: bool) -> None:
        if not resolved.json:
            raise RecipeError(f"the tokenizer {resolved.name} is written in Python, so it has no offsets for a mask.")
        if not resolved.chat_template:
            raise RecipeError(
                f"the tokenizer {resolved.name} has no chat template. "
                "For messages, use an instruct model's, or name a Jinja file in tokenizer.chat_template."
            )
        self._resolved, self._parse_specials = resolved, parse_specials
        self._eos = resolved.named_tokens.get("eos_token")
        content = json.loads(resolved.json)
        around_turns = self._text_around_turns()
        for token in content["added_tokens"]:  # Some tokenizers do not mark their speakers' tokens as special.
            text = token["content"]
            token["special"] |= bool(text.strip()) and text in around_turns and "think" not in text
        self._control_text = {token["id"]: token["content"] for token in content["added_tokens"] if token["special"]}
        self._parsing = Reference.load(resolved, True).rust
        self._as_text = Reference(msgspec.structs.replace(resolved, json=json.dumps(content)), False).rust
        self._controls = re.compile(f"{any_of(self._control_text.values())}|{RESERVED}")
        self._control_start = re.compile(f"(?={self._controls.pattern}).", re.DOTALL)
        self._added_tokens = re.compile(any_of(token["content"] for token in content["added_tokens"]))
        self._maskers: dict[bool, Masker] = {}
        self._masker(with_tools=False)

    def encode(self, chat: Any, tools: Any, length: int) -> EncodedChat:
        """The mask is right for the `length` tokens that truncation keeps."""
        tools = standard_tools(tools)
        masker = self._masker(tools is not None)
        messages = [masker.forms.adapt(message) for message in standard_messages(chat)]
        text = safe_text = masker.template.render(messages, tools)
        safe_messages, safe_tools = self._defused([messages, tools])
        if [safe_messages, safe_tools] != [messages, tools]:
            safe_text = masker.template.render(safe_messages, safe_tools)
            if len(safe_text) != len(text):
                raise BadChatError("a message spells out a control token, and the chat template acts on it")
        parsed_text = text if self._parse_specials else safe_text
        ids, offsets = self._tokens(text, parsed_text)
        until = offsets[length][0] if len(ids) > length and self._resolved.truncation_side == "right" else None
        mask = masker.mask(safe_messages, safe_tools, safe_text, until)
        spans = mask.spans
        if mask.missing_stop:
            start, end = spans[-1]
            ids, offsets = self._tokens(text[:end] + mask.missing_stop, parsed_text[:end] + mask.missing_stop)
            spans = [*spans[:-1], (start, end + len(mask.missing_stop))]

        content_chars = sum(len(content_of(message).strip()) for message in messages)
        warnings = self._warnings(masker, messages, mask, spells_controls=parsed_text != text)
        needs_eos = mask.ends_with_answer and not masker.frame.stop_tokens
        return EncodedChat(text, content_chars, ids, self._loss(ids, offsets, spans), warnings, needs_eos)

    def _warnings(self, masker: Masker, messages: list[Message], mask: Mask, spells_controls: bool) -> list[str]:
        warnings = [
            f"the chat template leaves out {part} in N chats, as apply_chat_template does. "
            "To keep it, name another template in tokenizer.chat_template."
            for part in mask.left_out
        ]
        if spells_controls:
            warnings.append(
                "a message spells out a control token in N chats, and it is tokenized as plain text. "
                "If it is meant as that token, set tokenizer.special_tokens: parse."
            )
        if any(has_partial_weight(message) for message in messages if message["role"] == "assistant"):
            warnings.append("an answer has a weight other than 0 and 1 in N chats. It is learnt like any other.")
        stop_tokens = masker.frame.stop_tokens
        # A model's own template may end with another token, since its generation settings then list that one.
        if stop_tokens and self._eos not in stop_tokens and self._resolved.template_file:
            warnings.append(
                f"answers end with {stop_tokens[-1]} in N chats, and never with the tokenizer's eos. "
                "Make that token the trained model's eos, or it will not stop."
            )
        return warnings

    def _loss(self, ids: list[int], offsets: list[Span], spans: list[Span]) -> list[int]:
        """A token is learnt if it reaches into a span, unless it is a control token that only took a space from it."""
        starts, ends = np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2).T
        ends = np.maximum(ends, starts + 1)
        loss = np.zeros(len(ids), bool)
        for start, end in spans:
            reached = np.flatnonzero((ends > start) & (starts < end))
            if len(reached) and ids[reached[0]] in self._control_text:
                first = reached[0]
                is_before = starts[first] + len(self._control_text[ids[first]]) <= start
                reached = reached[1:] if is_before else reached
            loss[reached] = True
        return loss.tolist()

    def _template(self, with_tools: bool) -> ChatTemplate:
        """A tokenizer can have several, by name."""
        source = self._resolved.chat_template
        if isinstance(source, dict):
            names = ", ".join(source)
            source = (source.get("tool_use") if with_tools else None) or source.get("default")
            if source is None:
                raise RecipeError(
                    f"{self._resolved.name} has the chat templates {names}, and no default. "
                    "Save one as a file, and name it in tokenizer.chat_template."
                )
        return ChatTemplate(source or "", self._resolved.named_tokens)

    def _text_around_turns(self) -> str:
        """What the template prints around a question and its answer."""
        try:
            return self._template(with_tools=False).render(probes.PLAIN).partition(probes.PLAIN[2]["content"])[0]
        except BadChatError:  # The masker meets this too, and explains it.
            return ""

    def _masker(self, with_tools: bool) -> Masker:
        if with_tools not in self._maskers:
            template, tools = self._template(with_tools), probes.TOOLS if with_tools else None
            try:
                self._maskers[with_tools] = Masker(template, tools, self._added_tokens, self._eos)
            except BadChatError as error:
                raise RecipeError(
                    "cannot tell safely where the assistant's turns lie in the chat template of "
                    f"{self._resolved.template_file or self._resolved.name}: {error}. Put {{% generation %}} and "
                    "{% endgeneration %} around them in a copy of the template, and name it in tokenizer.chat_template."
                ) from error
        return self._maskers[with_tools]

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defused(item) for item in value]
        has_control = isinstance(value, str) and self._controls.search(value)  # Much faster than finding each start.
        return self._control_start.sub(_STAND_IN, value) if has_control else value

    def _tokens(self, text: str, safe_text: str) -> tuple[list[int], list[Span]]:
        """Ids and offsets of `text`, in which only the control tokens that `safe_text` has too are control tokens."""
        try:
            parsed = self._parsing.encode(safe_text, add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise BadChatError("it holds a lone surrogate, which is not text") from error
        if text == safe_text:
            return parsed.ids, parsed.offsets
        mended, stretch, start = [], [], 0
        for token in [*zip(parsed.ids, parsed.offsets, strict=True), (None, (len(text), len(text)))]:
            id_, (first, last) = token
            if id_ is not None and self._control_text.get(id_) != safe_text[first:last].strip():
                stretch.append(token)
                continue
            if text[start:first] != safe_text[start:first]:
                plain = self._as_text.encode(text[start:first], add_special_tokens=False)
                stretch = [(i, (a + start, b + start)) for i, (a, b) in zip(plain.ids, plain.offsets, strict=True)]
            mended += [*stretch, token]
            stretch, start = [], last
        return [id_ for id_, _ in mended if id_ is not None], [offsets for _, offsets in mended[:-1]]


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that prefers the longest, as tokenizers do. Tokens of spaces alone are ordinary text."""
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


@functools.lru_cache(maxsize=2)
def chat_encoder_for(resolved: ResolvedTokenizer, parse_specials: bool) -> ChatEncoder:
    return ChatEncoder(resolved, parse_specials)
