"""A chat to the ids of `apply_chat_template` and a mask of what the model must generate."""

import functools
from dataclasses import dataclass, field
from typing import Any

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
from wdsprep.tokenizing.chats.control_tokens import ControlTokens
from wdsprep.tokenizing.chats.masking import Mask, Masker
from wdsprep.tokenizing.chats.offsets import TokenBytes
from wdsprep.tokenizing.chats.plain_chats import PlainChatMasker
from wdsprep.tokenizing.chats.template import ChatTemplate, Probe
from wdsprep.tokenizing.chats.turns import Span
from wdsprep.tokenizing.resolve import ResolvedTokenizer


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
    """A chat and its text. The `escaped_` attributes are copies in which no message spells out a control token."""

    masker: Masker
    messages: list[Message]
    text: str
    escaped_messages: list[Message]
    escaped_tools: Tools
    escaped_text: str
    spells_controls: bool  # Ones that must stay text.
    plain_mask: Mask | None = None  # Of the whole text, if its one rendering showed it.

    @property
    def content_chars(self) -> int:
        return sum([len(content_of(message).strip()) for message in self.messages])

    def mask(self, until: int | None) -> Mask:
        """`until` is where truncation cuts the text, if it does."""
        mask = self.plain_mask if until is None else None
        mask = mask or self.masker.mask(self.escaped_messages, self.escaped_tools, self.escaped_text, until)
        if mask.left_out:
            raise BadChatError(
                f"the chat template leaves out {' and '.join(mask.left_out)}. To keep that, name another template in "
                "tokenizer.chat_template. To do without, take it out of the recipe, or of the chat with a map function"
            )
        return mask

    def needs_eos(self, mask: Mask) -> bool:
        return mask.ends_with_answer and not self.masker.frame.stop_tokens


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
        self._controls = ControlTokens(resolved, self._text_around_turns())
        self._maskers: dict[bool, Masker] = {}
        self._plain_masker = PlainChatMasker(self._masker(with_tools=False))
        self.token_bytes = self._usable_token_bytes()

    def encode(self, chat: Any, tools: Any, length: int) -> EncodedChat:
        """The careful way, with no shortcut. The mask is right for the `length` tokens that truncation keeps."""
        return self.finish(self.render(chat, tools, take_shortcut=False), length)

    def render(self, chat: Any, tools: Any, take_shortcut: bool) -> RenderedChat:
        tools = standard_tools(tools)
        masker = self._masker(tools is not None)
        messages = [masker.adapter.adapt(message) for message in standard_messages(chat)]
        text = masker.template.render(messages, tools)
        if take_shortcut and tools is None and (mask := self._plain_mask(messages, text)):
            return RenderedChat(masker, messages, text, messages, tools, text, spells_controls=False, plain_mask=mask)

        escaped_messages, escaped_tools = self._controls.escaped([messages, tools])
        escaped_text = text
        if [escaped_messages, escaped_tools] != [messages, tools]:
            escaped_text = masker.template.render(escaped_messages, escaped_tools)
            if len(escaped_text) != len(text):
                raise BadChatError("a message spells out a control token, and the chat template acts on it")
        spells_controls = escaped_text != text and not self._parse_specials
        return RenderedChat(masker, messages, text, escaped_messages, escaped_tools, escaped_text, spells_controls)

    def finish(self, chat: RenderedChat, length: int) -> EncodedChat:
        """Tokenize one chat, and place its spans by the offsets that `tokenizers` reports."""
        parsed_text = chat.escaped_text if chat.spells_controls else chat.text
        ids, offsets = self._controls.tokenize(chat.text, parsed_text)
        is_cut = len(ids) > length and self.truncates_the_end
        mask = chat.mask(until=int(offsets[length, 0]) if is_cut else None)
        if mask.missing_stop:
            ids, offsets = self._controls.tokenize(mask.stopped(chat.text), mask.stopped(parsed_text))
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

    def _plain_mask(self, messages: list[Message], text: str) -> Mask | None:
        mask = self._plain_masker.mask(messages, text)
        if mask and not self._controls.occur_in("".join([message["content"] for message in messages])):
            return mask
        return None

    def _loss(self, ids: np.ndarray, offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
        """A token is learnt if it reaches into a span, unless it is a control token that only took a space from it."""
        starts, ends = offsets.T
        ends = np.maximum(ends, starts + 1)
        loss = np.zeros(len(ids), bool)
        for start, end in spans:
            reached = np.flatnonzero((ends > start) & (starts < end))
            if len(reached) and ids[reached[0]] in self._controls.text_by_id:
                first = reached[0]
                is_before = starts[first] + len(self._controls.text_by_id[ids[first]]) <= start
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
            return self._template(with_tools=False).render(Probe.CHAT).partition(Probe.CHAT[2]["content"])[0]
        except BadChatError:  # The masker meets this too, and explains it.
            return ""

    def _masker(self, with_tools: bool) -> Masker:
        if with_tools not in self._maskers:
            template, tools = self._template(with_tools), Probe.TOOLS if with_tools else None
            try:
                self._maskers[with_tools] = Masker(template, tools, self._controls.added_tokens, self._eos)
            except BadChatError as error:
                raise RecipeError(
                    "cannot tell safely where the assistant's turns lie in the chat template of "
                    f"{self._resolved.template_file or self._resolved.name}: {error}. Put {{% generation %}} and "
                    "{% endgeneration %} around them in a copy of the template, and name it in tokenizer.chat_template."
                ) from error
        return self._maskers[with_tools]

    def _usable_token_bytes(self) -> TokenBytes | None:
        """None for a tokenizer whose tokens never spell a chat, so that no batch is tokenized in vain."""
        reference = Reference.load(self._resolved, True)
        token_bytes = TokenBytes(reference)
        texts = Ragged.from_texts([self._template(with_tools=False).render(Probe.CHAT)])
        _, is_spelled = token_bytes.starts(texts, reference.encode(texts))
        return token_bytes if is_spelled.all() else None


@functools.lru_cache(maxsize=2)
def chat_encoder_for(resolved: ResolvedTokenizer, parse_specials: bool) -> ChatEncoder:
    return ChatEncoder(resolved, parse_specials)
