"""Rendering a chat, and seeing where its messages went.

A *pin* is a numbered mark at the end of a message's words. The template carries it along with them, so its place in
the rendering is the message's, and a missing pin shows that the message was left out. Words are never searched for,
since a prompt may repeat them.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from wdsprep.sources.render.chat_layouts import REASONING_KEYS, BadChatError, Message, Tools, content_of
from wdsprep.tokenizing.chats.renderers import Renderer, renderer_for

THINK, END_THINK = "<think>", "</think>"
REASONING = -1  # The number of the pin in the last answer's reasoning. The others are their message's index.
_PIN, _BORDER = "\ufdd1", "\ufdd2"  # Noncharacters, which Unicode sets aside for such use.
_PIN_EDGE = rf"(?:{_PIN}|\\ufdd1)"  # A template may write a message as JSON, with escapes.
_MARK = re.compile(rf"{_PIN_EDGE}(-?\d+){_PIN_EDGE}|{_BORDER}")
RESERVED = (_PIN, r"\ufdd1", _BORDER)  # What no message may hold when it is rendered with pins.
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_CLOSING_TAG = re.compile(r"</\w+>")


@dataclass(frozen=True)
class Rendering:
    text: str  # Without the pins.
    pins: dict[int, int] = field(default_factory=dict)  # Places in the text, by the pins' numbers.
    borders: list[int] = field(default_factory=list)  # Where the template's generation blocks start and end.


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, Any], renderer: Renderer | None = None) -> None:
        self.source, self.named_tokens = source, named_tokens
        self.renderer = renderer or renderer_for(source, named_tokens)
        self._bordered = _GENERATION_TAG.sub(rf"{{%\1 if true %}}{_BORDER}{{% endif \2%}}", source)
        self.has_generation_blocks = self._bordered != source

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """The text of `apply_chat_template`. With `prompt`, it ends with the generation prompt."""
        return self._render(self.source, messages, tools, prompt)

    def render_pinned(self, pinned: list[Message], tools: Tools = None, prompt: bool = False) -> Rendering:
        first, *rest = _MARK.split(self._render(self._bordered, pinned, tools, prompt))
        pieces, place, borders = [first], len(first), []
        pins: dict[int, int] = {}
        for number, piece in zip(rest[::2], rest[1::2], strict=True):
            if number is None:
                borders.append(place)
            else:
                pins.setdefault(int(number), place)
            pieces.append(piece)
            place += len(piece)
        return Rendering("".join(pieces), pins, borders)

    def _render(self, source: str, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            return self.renderer(source, messages, tools, prompt, self.named_tokens)
        except Exception as error:
            raise BadChatError(f"the chat template refused it ({error})") from error


def words_of(message: Message) -> str:
    """Its content, without an answer's reasoning."""
    content = content_of(message)
    return content.rpartition(END_THINK)[2] if message["role"] == "assistant" else content


def with_pins(messages: list[Message], numbers: Collection[int]) -> list[Message]:
    """A copy with a pin in the words of each message whose index is given."""
    pinned = list(messages)
    for number in numbers:
        content, words = content_of(messages[number]), words_of(messages[number])
        pinned[number] = messages[number] | {"content": content.removesuffix(words) + _pinned(words, number)}
    return pinned


def with_pinned_reasoning(answer: Message) -> Message | None:
    """None if it has no reasoning, either under a key of its own or in its content."""
    thoughts = {key: answer[key] for key in REASONING_KEYS if isinstance(answer.get(key), str)}
    changes = {key: _pinned(thought, REASONING) for key, thought in thoughts.items() if thought.strip()}
    thought, end, words = content_of(answer).rpartition(END_THINK)
    if thought.replace(THINK, "").strip():
        changes["content"] = _pinned(thought, REASONING) + end + words
    return answer | changes if changes else None


def pin_place(words: str) -> int:
    """Before final spaces and a closing tag, as templates trim the one and look for the other."""
    head = words.rstrip()
    tag_start = head.rfind("</") if head.endswith(">") else -1
    if tag_start > 0 and _CLOSING_TAG.fullmatch(head, tag_start):
        head = head[:tag_start].rstrip() or head
    return len(head)


def _pinned(words: str, number: int) -> str:
    place = pin_place(words)
    return f"{words[:place]}{_PIN}{number}{_PIN}{words[place:]}"
