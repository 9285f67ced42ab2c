"""A chat to the ids of `apply_chat_template` and a mask of the assistant's turns."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from wdsprep.errors import RecipeError
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.chat_layouts import BadChatError, function_names, standard_messages, standard_tools
from wdsprep.tokenizing.chat_turns import PROBE, ChatTemplate
from wdsprep.tokenizing.resolve import ResolvedTokenizer, auto_tokenizer

_STAND_IN = "\ufdd0"  # Takes the place of a control token's first character, so that all offsets stay.


@dataclass(frozen=True)
class EncodedChat:
    text: str
    content_chars: int
    ids: list[int]
    loss: list[int]
    left_out: list[str]  # What the template did not render.


class ChatEncoder:
    def __init__(self, resolved: ResolvedTokenizer, parse_specials: bool) -> None:
        if not resolved.chat_template or not resolved.json:
            lacks = "chat template" if resolved.json else "offsets, as it is written in Python"
            raise RecipeError(f"the tokenizer {resolved.name} has no {lacks}. For messages, use an instruct model's.")
        self._resolved, self._parse_specials = resolved, parse_specials
        content = json.loads(resolved.json)
        frame = self._turn_frame()
        for token in content["added_tokens"]:  # Some tokenizers do not mark their speakers' tokens as special.
            text = token["content"]
            token["special"] |= bool(text.strip()) and text in frame and "think" not in text
        self._control_text = {token["id"]: token["content"] for token in content["added_tokens"] if token["special"]}
        self._parsing = Reference.load(resolved, True).rust
        self._as_text = Reference(msgspec.structs.replace(resolved, json=json.dumps(content)), False).rust
        longest_first = sorted(self._control_text.values(), key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._control_start = re.compile(f"(?={self._controls.pattern}).", re.DOTALL)
        self._templates: dict[bool, ChatTemplate] = {}
        self._template(with_tools=False)

    def _turn_frame(self) -> str:
        """What the template prints around a question and its answer."""
        try:
            text = auto_tokenizer(self._resolved).apply_chat_template(PROBE, tokenize=False)
        except Exception:  # ChatTemplate meets this too, and explains it.
            return ""
        return text.partition(PROBE[2]["content"])[0]

    def _template(self, with_tools: bool) -> ChatTemplate:
        if with_tools not in self._templates:
            tokenizer = auto_tokenizer(self._resolved)
            source = tokenizer.get_chat_template(tools=[] if with_tools else None)
            self._templates[with_tools] = ChatTemplate(tokenizer, source, self._controls, self._resolved.name)
        return self._templates[with_tools]

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defused(item) for item in value]
        return self._control_start.sub(_STAND_IN, value) if isinstance(value, str) else value

    def encode(self, chat: Any, tools: Any, length: int) -> EncodedChat:
        """The mask is right for the `length` tokens that truncation keeps."""
        messages, tools = standard_messages(chat), standard_tools(tools)
        template = self._template(tools is not None)
        text = safe_text = template.render(messages, tools)
        safe = self._defused([messages, tools])
        if safe != [messages, tools] and len(safe_text := template.render(*safe)) != len(text):
            raise BadChatError("a message spells out a control token, and the chat template acts on it")
        try:
            ids, offsets = self._tokens(text, text if self._parse_specials else safe_text)
        except (TypeError, UnicodeError) as error:
            raise BadChatError("it holds a lone surrogate, which is not text") from error
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        loss = np.zeros(len(ids), bool)
        until = int(starts[length]) if len(ids) > length and self._resolved.truncation_side == "right" else None
        for start, end in template.learnt_spans(safe[0], safe[1], safe_text, until):
            loss |= (np.maximum(ends, starts + 1) > start) & (starts < end)
        contents = [(message["role"], message["content"].strip()) for message in messages]
        lost = {f"a {role} message" for role, said in contents if role in ("system", "user") and said not in text}
        lost |= {"the tools" for name in function_names(tools) if name not in text}
        return EncodedChat(text, sum(len(said) for _, said in contents), ids, loss.tolist(), sorted(lost))

    def _tokens(self, text: str, safe_text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and offsets of `text`, in which only the control tokens that `safe_text` has too are control tokens."""
        parsed = self._parsing.encode(safe_text, add_special_tokens=False)
        tokens = list(zip(parsed.ids, parsed.offsets, strict=True))
        if text != safe_text:
            mended, stretch, start = [], [], 0
            for token in [*tokens, (None, (len(text), len(text)))]:
                id_, (first, last) = token
                if id_ is not None and self._control_text.get(id_) != safe_text[first:last].strip():
                    stretch.append(token)
                    continue
                if text[start:first] != safe_text[start:first]:
                    plain = self._as_text.encode(text[start:first], add_special_tokens=False)
                    stretch = [(i, (a + start, b + start)) for i, (a, b) in zip(plain.ids, plain.offsets, strict=True)]
                mended += [*stretch, token]
                stretch, start = [], last
            tokens = mended[:-1]
        return [id_ for id_, _ in tokens], [offsets for _, offsets in tokens]


@functools.lru_cache(maxsize=2)
def chat_encoder_for(resolved: ResolvedTokenizer, parse_specials: bool) -> ChatEncoder:
    return ChatEncoder(resolved, parse_specials)
