"""A chat to the ids of `apply_chat_template` and a mask of what the model must generate."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from train_io.ragged import Ragged
from wdsprep.errors import RecipeError
from wdsprep.sources.render.chat_layouts import (
    BadChatError,
    Message,
    Tools,
    content_of,
    standard_messages,
    standard_tools,
)
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.chats import probes
from wdsprep.tokenizing.chats.masking import Mask, Masker
from wdsprep.tokenizing.chats.needles import Needles, any_of
from wdsprep.tokenizing.chats.offsets import LocatedTokens, tokens_of
from wdsprep.tokenizing.chats.renderers import in_sandbox
from wdsprep.tokenizing.chats.spelling import Spelling
from wdsprep.tokenizing.chats.stencils import Stencils
from wdsprep.tokenizing.chats.template import RESERVED, ChatTemplate
from wdsprep.tokenizing.chats.turns import Span
from wdsprep.tokenizing.resolve import ResolvedTokenizer

_STAND_IN = "\ufdd0"  # Takes the place of a control token's first character, so that all offsets stay.


@dataclass(frozen=True, eq=False)
class EncodedChat:
    """The defaults stand in for a bad row."""

    text: str = ""
    content_chars: int = 0
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    loss: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    needs_eos: bool = False  # It ends with an answer that is learnt, and the template has no token to stop one.


@dataclass(slots=True)
class RenderedChat:
    """A chat and its text. The `safe_` attributes are copies in which no message spells out a control token."""

    masker: Masker
    messages: list[Message]
    text: str
    safe_messages: list[Message]
    safe_tools: Tools
    safe_text: str
    spells_controls: bool  # Ones that must stay text.
    stencilled_mask: Mask | None

    @property
    def content_chars(self) -> int:
        return sum([len(content_of(message).strip()) for message in self.messages])

    def mask(self, until: int | None) -> Mask:
        """`until` is where truncation cuts the text, if it does."""
        mask = self.stencilled_mask if until is None else None
        mask = mask or self.masker.mask(self.safe_messages, self.safe_tools, self.safe_text, until)
        if mask.left_out:
            raise BadChatError(
                f"the chat template leaves out {' and '.join(mask.left_out)}. To keep that, name another template in "
                "tokenizer.chat_template. To do without, take it out of the recipe, or of the chat with a map function"
            )
        return mask

    def needs_eos(self, mask: Mask) -> bool:
        return mask.ends_with_answer and not self.masker.frame.stop_tokens


class _AddedTokens(msgspec.Struct):
    added_tokens: list[dict[str, Any]]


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
        self.truncates_the_end = resolved.truncation_side == "right"
        self._added = msgspec.json.decode(resolved.json, type=_AddedTokens).added_tokens
        around_turns = self._text_around_turns()
        for token in self._added:  # Some tokenizers do not mark their speakers' tokens as special.
            text = token["content"]
            token["special"] |= bool(text.strip()) and text in around_turns and "think" not in text
        self._control_text = {token["id"]: token["content"] for token in self._added if token["special"]}
        self._parsing = Reference.load(resolved, True)
        controls = [*filter(str.strip, self._control_text.values()), *RESERVED]
        self._controls = Needles(controls)
        self._control_start = re.compile(f"(?={any_of(controls)}).", re.DOTALL)
        self._added_tokens = re.compile(any_of(token["content"] for token in self._added))
        self._maskers: dict[bool, Masker] = {}
        plain = self._masker(with_tools=False)
        can_be_watched = plain.template.renderer is in_sandbox
        self._stencils = Stencils(plain, self._added_tokens, controls) if can_be_watched else None
        # None for a tokenizer whose tokens never spell a chat, so that no batch is tokenized in vain.
        self.spelling = self._spelling_of(plain.template.render(probes.PLAIN))

    def encode(self, chat: Any, tools: Any, length: int) -> EncodedChat:
        """The careful way, with no shortcut. The mask is right for the `length` tokens that truncation keeps."""
        return self.finish(self.render(chat, tools, use_stencils=False), length)

    def render(self, chat: Any, tools: Any, use_stencils: bool) -> RenderedChat:
        tools = standard_tools(tools)
        masker = self._masker(tools is not None)
        messages = [masker.forms.adapt(message) for message in standard_messages(chat)]
        text = masker.template.render(messages, tools)
        if use_stencils and tools is None and self._stencils and (mask := self._stencils.mask(messages, text)):
            return RenderedChat(masker, messages, text, messages, tools, text, False, mask)

        safe_text, (safe_messages, safe_tools) = text, self._defused([messages, tools])
        if [safe_messages, safe_tools] != [messages, tools]:
            safe_text = masker.template.render(safe_messages, safe_tools)
            if len(safe_text) != len(text):
                raise BadChatError("a message spells out a control token, and the chat template acts on it")
        spells_controls = safe_text != text and not self._parse_specials
        return RenderedChat(masker, messages, text, safe_messages, safe_tools, safe_text, spells_controls, None)

    def finish(self, chat: RenderedChat, length: int) -> EncodedChat:
        """Tokenize one chat, and place its spans by the offsets that `tokenizers` reports."""
        parsed_text = chat.safe_text if chat.spells_controls else chat.text
        ids, offsets = self._tokens(chat.text, parsed_text)
        mask = chat.mask(until=int(offsets[length, 0]) if len(ids) > length and self.truncates_the_end else None)
        if mask.missing_stop:
            ids, offsets = self._tokens(mask.stopped(chat.text), mask.stopped(parsed_text))
        loss = self._loss(ids, offsets, mask.stopped_spans)
        return EncodedChat(chat.text, chat.content_chars, ids, loss, chat.needs_eos(mask))

    @property
    def foreign_stop_token(self) -> str | None:
        """What answers end with, if nothing would stop the trained model there.

        A model's own template may end them with another token than eos, since its generation settings list that one.
        """
        stop_tokens = self._masker(with_tools=False).frame.stop_tokens
        return (
            stop_tokens[-1] if stop_tokens and self._eos not in stop_tokens and self._resolved.template_file else None
        )

    def _loss(self, ids: np.ndarray, offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
        """A token is learnt if it reaches into a span, unless it is a control token that only took a space from it."""
        starts, ends = offsets.T
        ends = np.maximum(ends, starts + 1)
        loss = np.zeros(len(ids), bool)
        for start, end in spans:
            reached = np.flatnonzero((ends > start) & (starts < end))
            if len(reached) and ids[reached[0]] in self._control_text:
                first = reached[0]
                is_before = starts[first] + len(self._control_text[ids[first]]) <= start
                reached = reached[1:] if is_before else reached
            loss[reached] = True
        return loss.view(np.uint8)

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

    def _spelling_of(self, text: str) -> Spelling | None:
        spelling, texts = Spelling(self._parsing), Ragged.from_texts([text])
        _, is_spelled = spelling.starts(texts, self._parsing.encode(texts))
        return spelling if is_spelled.all() else None

    @functools.cached_property
    def _as_text(self) -> Any:
        """A tokenizer that takes no text for a control token. Few datasets need it."""
        if len(self._control_text) == len(self._parsing.special_tokens):  # None had to be marked as special.
            return Reference.load(self._resolved, False).rust
        pipeline = json.loads(self._resolved.json or "") | {"added_tokens": self._added}
        return Reference(msgspec.structs.replace(self._resolved, json=json.dumps(pipeline)), False).rust

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defused(item) for item in value]
        has_control = isinstance(value, str) and self._controls.occur_in(value)  # Much faster than finding each start.
        return self._control_start.sub(_STAND_IN, value) if has_control else value

    def _tokens(self, text: str, safe_text: str) -> LocatedTokens:
        """Those of `text`, in which only the control tokens that `safe_text` has too are control tokens."""
        parsed = tokens_of(self._parsing.rust, safe_text)
        if text == safe_text:
            return parsed
        parts, start, first_token = [], 0, 0
        for token, (first, last) in [*self._controls_in(parsed, safe_text), (len(parsed.ids), (len(text), len(text)))]:
            if text[start:first] == safe_text[start:first]:
                parts.append(parsed.between(first_token, token + 1))
            else:
                parts += [tokens_of(self._as_text, text[start:first]).moved(start), parsed.between(token, token + 1)]
            start, first_token = last, token + 1
        return LocatedTokens.joined(parts)

    def _controls_in(self, tokens: LocatedTokens, text: str) -> Iterator[tuple[int, Span]]:
        """The number and the place of each control token."""
        for token in np.flatnonzero(np.isin(tokens.ids, list(self._control_text))).tolist():
            first, last = tokens.offsets[token].tolist()
            if self._control_text[tokens.ids[token]] == text[first:last].strip():
                yield token, (first, last)


@functools.lru_cache(maxsize=2)
def chat_encoder_for(resolved: ResolvedTokenizer, parse_specials: bool) -> ChatEncoder:
    return ChatEncoder(resolved, parse_specials)
