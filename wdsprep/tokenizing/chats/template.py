"""Rendering a chat template: on a chat, on a copy with sentinels, and on small probe chats.

A *sentinel* is a numbered mark at the end of a message's content. The template carries it along, so its position in
the rendering is the message's, and a missing sentinel shows that the message was left out. The content itself is
never searched for, since a prompt may repeat an answer. With (0) and (1) for the sentinels:

    rendered   <user>Say hi(0)<end><bot>hi(1)<end>
    text       <user>Say hi<end><bot>hi<end>
    sentinels  {0: 12, 1: 24}
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

# This does not import torch, as a tokenizer's apply_chat_template would. That method calls it too, but first removes a
# content of None, which some templates look for. It runs a template in a sandbox, and on JSON values only.
from transformers.utils.chat_template_utils import render_jinja_template

from wdsprep.sources.render.chat_layouts import REASONING_KEYS, BadChatError, Message, Tools, content_of

THINK, END_THINK = "<think>", "</think>"
REASONING = -1  # The number of the sentinel in the last answer's reasoning. The others are their message's index.
_SENTINEL, _BLOCK_EDGE = "\ufdd1", "\ufdd2"  # Noncharacters, which Unicode sets aside for such use.
RESERVED = (_SENTINEL, r"\ufdd1", _BLOCK_EDGE)  # What no message may hold when it is rendered with sentinels.
_RENDERED_SENTINEL = rf"(?:{_SENTINEL}|\\ufdd1)"  # A template may write a message as JSON, with escapes.
_SENTINEL_OR_EDGE = re.compile(rf"{_RENDERED_SENTINEL}(-?\d+){_RENDERED_SENTINEL}|{_BLOCK_EDGE}")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_CLOSING_TAG = re.compile(r"</\w+>")


class Probe:
    """The parts of the small chats that a template is tried on."""

    CHAT = [{"role": ("user", "assistant")[index % 2], "content": f"Probe{index}x"} for index in range(4)]
    QUESTION, ANSWER = CHAT[:2]
    SYSTEM = {"role": "system", "content": "Probe9x"}
    CONTENT = re.compile(r"Probe\dx")  # Of any of those.

    FUNCTION, VALUE = "probe_function", "ProbeValue"
    ARGUMENTS = {"probe_key": VALUE}
    _PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}]
    _CALL_ID = "probe1234"  # Mistral's templates insist on nine letters and digits.
    RESULT = {"role": "tool", "content": "ProbeResult", "name": "probe", "tool_call_id": _CALL_ID}

    @classmethod
    def call(cls, arguments: Any, content: Message) -> Message:
        """An answer that calls a tool. `content` has that key, or is empty."""
        call = {"id": cls._CALL_ID, "type": "function", "function": {"name": cls.FUNCTION, "arguments": arguments}}
        return {"role": "assistant", **content, "tool_calls": [call]}


@dataclass(frozen=True)
class Rendering:
    text: str  # Without the sentinels.
    sentinels: dict[int, int]  # Their positions in the text, by their numbers.
    block_edges: list[int]  # Where the template's generation blocks start and end.


class ChatTemplate:
    """Its methods raise BadChatError if the template refuses a chat, or fails on it."""

    def __init__(self, source: str, named_tokens: Mapping[str, Any]) -> None:
        self.source = source
        # Every rendering copies them, so those that the template never names are left out.
        self._named_tokens = {name: token for name, token in named_tokens.items() if name in source}
        self._source_with_edges = _GENERATION_TAG.sub(rf"{{%\1 if true %}}{_BLOCK_EDGE}{{% endif \2%}}", source)
        self.has_generation_blocks = self._source_with_edges != source

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """The text of `apply_chat_template`. With `prompt`, it ends with the generation prompt."""
        return self._render(self.source, messages, tools, prompt)

    def locate(self, marked: list[Message], tools: Tools = None, prompt: bool = False) -> Rendering:
        """Render messages that may hold sentinels, and take those out of the text again."""
        first, *rest = _SENTINEL_OR_EDGE.split(self._render(self._source_with_edges, marked, tools, prompt))
        pieces, position = [first], len(first)
        sentinels: dict[int, int] = {}
        block_edges = []
        for number, piece in zip(rest[::2], rest[1::2], strict=True):
            if number is None:
                block_edges.append(position)
            else:
                sentinels.setdefault(int(number), position)
            pieces.append(piece)
            position += len(piece)
        return Rendering("".join(pieces), sentinels, block_edges)

    def _render(self, source: str, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            texts, _ = render_jinja_template(
                [messages], tools=tools, chat_template=source, add_generation_prompt=prompt, **self._named_tokens
            )
        except Exception as error:
            raise BadChatError(f"the chat template refused it ({error})") from error
        return texts[0]


def without_reasoning(message: Message) -> str:
    """Its content, less what an answer has up to </think>."""
    content = content_of(message)
    return content.rpartition(END_THINK)[2] if message["role"] == "assistant" else content


def with_sentinels(messages: list[Message], indexes: Collection[int]) -> list[Message]:
    """A copy with a sentinel in each of those messages."""
    marked = list(messages)
    for index in indexes:
        message = messages[index]
        said = without_reasoning(message)
        reasoning = content_of(message).removesuffix(said)
        marked[index] = message | {"content": reasoning + _with_sentinel(said, index)}
    return marked


def with_reasoning_sentinel(answer: Message) -> Message | None:
    """None if it has no reasoning, either under a key of its own or in its content."""
    thoughts = {key: answer[key] for key in REASONING_KEYS if isinstance(answer.get(key), str)}
    changes = {key: _with_sentinel(thought, REASONING) for key, thought in thoughts.items() if thought.strip()}
    thought, end_think, said = content_of(answer).rpartition(END_THINK)
    if thought.replace(THINK, "").strip():
        changes["content"] = _with_sentinel(thought, REASONING) + end_think + said
    return answer | changes if changes else None


def sentinel_position(content: str) -> int:
    """Before final spaces and a closing tag, as templates trim the one and look for the other."""
    head = content.rstrip()
    tag_start = head.rfind("</") if head.endswith(">") else -1
    if tag_start > 0 and _CLOSING_TAG.fullmatch(head, tag_start):
        head = head[:tag_start].rstrip() or head
    return len(head)


def _with_sentinel(content: str, number: int) -> str:
    position = sentinel_position(content)
    return f"{content[:position]}{_SENTINEL}{number}{_SENTINEL}{content[position:]}"
