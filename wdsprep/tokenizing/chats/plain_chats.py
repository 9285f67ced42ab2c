"""The mask of a plain chat from its one rendering, where the masker needs two.

A *plain* chat has questions and answers in turn, perhaps after a system message, and each is only text. The probe
chat shows what the template prints between such messages:

    the probe  <user>Probe0x<end><bot>Probe1x<end><user>Probe2x<end><bot>Probe3x<end>
    a chat     <user>Tide?<end><bot>[Low.<end>]

If a chat's own rendering is exactly those texts with its contents between them, it shows where each message lies, and
no sentinels are needed. A template that acts on a content gives another rendering, and the masker gets that chat.

The masker also gets every chat for which it would look at more than this text: at generation blocks, or at the
generation prompt of an answer that does not directly follow the usual one. A template can make either depend on the
contents, and still print the same text.
"""

from typing import NamedTuple

from wdsprep.sources.render.chat_layouts import WEIGHT_KEYS, BadChatError, Message, is_bare, is_learnt
from wdsprep.tokenizing.chats.masking import Mask, Masker
from wdsprep.tokenizing.chats.template import END_THINK, Probe, sentinel_position, with_sentinels

_MAX_CHARS = 1 << 16  # Of a chat. Beside tokenizing a longer one, a second rendering costs nothing.


class _Gaps(NamedTuple):
    """What a template prints around the contents of a plain chat."""

    opening: list[str]  # Before the system message, if there is one, and before the first question.
    before_answer: str
    after_answer: str
    ending: str


class PlainChatMasker:
    """For chats without tools, in which no message spells out a control token."""

    def __init__(self, masker: Masker) -> None:
        self._template, self._frame = masker.template, masker.frame
        self._gaps_by_first_role = {
            "user": self._probed_gaps(Probe.CHAT),
            "system": self._probed_gaps([Probe.SYSTEM, *Probe.CHAT]),
        }

    def mask(self, messages: list[Message], text: str) -> Mask | None:
        """What the masker gives for the whole of `text`, which renders `messages`; or None to say: ask the masker."""
        if len(text) > _MAX_CHARS or not _is_plain(messages):
            return None
        gaps = self._gaps_by_first_role[messages[0]["role"]]
        ends = _content_ends(messages, gaps, text) if gaps else None
        if ends is None:
            return None
        spans, is_last_learnt = [], False
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                closing = self._frame.closing_at(text, ends[index])
                if not closing:
                    return None
                is_last_learnt = is_bare(message) or is_learnt(message)
                if is_last_learnt:
                    spans.append((ends[index - 1] + len(self._frame.prompt), ends[index] + len(closing)))
        return Mask(spans, left_out=[], missing_stop="", ends_with_answer=is_last_learnt)

    def _probed_gaps(self, probe: list[Message]) -> _Gaps | None:
        """None if all chats that start like this probe are the masker's."""
        if self._template.has_generation_blocks:
            return None
        try:
            pieces = Probe.CONTENT.split(self._template.render(probe))
            if len(pieces) != len(probe) + 1:
                return None
            *opening, before_answer, after_answer, _, ending = pieces
            gaps = _Gaps(opening, before_answer, after_answer, ending)
            follows_the_prompt = before_answer in (self._frame.prompt, self._frame.prompt + " ")
            return gaps if follows_the_prompt and self._has_same_gaps_for_any_length(probe, gaps) else None
        except BadChatError:  # Some templates take no system message.
            return None

    def _has_same_gaps_for_any_length(self, probe: list[Message], gaps: _Gaps) -> bool:
        """The masker's sentinels lengthen each content. A template that notices may show it another text than ours."""
        for content in ("x", "x " * _MAX_CHARS + "x"):
            unmarked = [message | {"content": content} for message in probe]
            for chat in (unmarked, with_sentinels(unmarked, range(len(probe)))):
                if _content_ends(chat, gaps, self._template.render(chat)) is None:
                    return False
        return True


def _is_plain(messages: list[Message]) -> bool:
    roles = [message["role"] for message in messages]
    turns = roles[1:] if roles[:1] == ["system"] else roles
    takes_turns = bool(turns) and turns == ["user", "assistant"] * (len(turns) // 2)
    return takes_turns and all(map(_is_only_text, messages))


def _is_only_text(message: Message) -> bool:
    """With at most a weight beside it, and no reasoning, spaces or closing tag that the masker would look at."""
    if not (is_bare(message) or _adds_only_weights(message)):
        return False
    content = message["content"]
    if not content or sentinel_position(content) < len(content):
        return False
    return message["role"] != "assistant" or not (content[0].isspace() or END_THINK in content)


def _adds_only_weights(message: Message) -> bool:
    others = message.keys() - {"role", "content"}
    return all(key in WEIGHT_KEYS and isinstance(message[key], int | float) for key in others)


def _content_ends(messages: list[Message], gaps: _Gaps, text: str) -> list[int] | None:
    """Where each message's content ends, if `text` is exactly the gaps and the contents in turn."""
    later_exchanges = len(messages) // 2 - 1
    gaps_before = [*gaps.opening, gaps.before_answer] + [gaps.after_answer, gaps.before_answer] * later_exchanges
    pieces: list[str] = []
    ends, position = [], 0
    for gap, message in zip(gaps_before, messages, strict=True):
        pieces += (gap, message["content"])
        position += len(gap) + len(message["content"])
        ends.append(position)
    return ends if "".join(pieces) + gaps.ending == text else None
