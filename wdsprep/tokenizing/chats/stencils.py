"""The mask of a plain chat from one rendering, by what was found for other chats of its shape.

A chat's *shape* is all of it but its messages' words: the roles, the weights, and the spaces and closing tag around the
words. The masker works once on the shape, with slots for the words, and that gives a *stencil*:

    <|user|>(0)<|end|><|bot|>[(1)<|end|>]

A chat gets the stencil's mask only if neither the template nor the masker could tell its words from the slots, and its
own rendering is the stencil with its words filled in.
"""

import functools
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from wdsprep.sources.render.chat_layouts import WEIGHT_KEYS, BadChatError, Message, is_bare
from wdsprep.tokenizing.chats.frame import PIECE
from wdsprep.tokenizing.chats.masking import Mask, Masker
from wdsprep.tokenizing.chats.needles import Needles, any_of
from wdsprep.tokenizing.chats.template import END_THINK, THINK, pin_place
from wdsprep.tokenizing.chats.watching import SLOT, Watcher, slot, slot_number

# A stencil costs as much as a few chats' masks, so a shape gets one only when it has come so often.
CHATS_BEFORE_STENCIL = 4
_MAX_SHAPES, _MAX_MESSAGES = 2000, 200  # These bound the memory.

# For each message: its role, the text before its words, the text after them or None if it is blank, and its weights.
Shape = tuple[tuple[Any, ...], ...]
Place = tuple[int, int]  # A piece of a stencil, and a place in that piece.


@dataclass(frozen=True)
class Stencil:
    pieces: list[str]  # The template's text and the slots in turn.
    slots: list[int]  # The number of each odd piece.
    spans: list[tuple[Place, Place]]
    mask: Mask  # Of the chat with slots.
    needles: Needles  # The control tokens, and what the template or the masker looks for in a message.
    # The masker compares a turn's start with the text that it expects there, and searches the turn for its end.
    # So words may neither start like the text between turns, nor be a part of it.
    between_turns: str
    openings: re.Pattern[str]
    added_tokens: re.Pattern[str]  # Nor may they start with one, which could pass for a stop token.

    def fitted(self, messages: list[Message], words: list[str], text: str) -> Mask | None:
        """The mask of `text`, which renders `messages`. None if this stencil is not sure to give it."""
        if self.needles.occur_in("".join([message["content"] for message in messages])):
            return None
        for each in words:
            if self.openings.match(each) or each in self.between_turns or self.added_tokens.match(each):
                return None
        pieces = self.pieces.copy()
        pieces[1::2] = [words[number] for number in self.slots]
        if "".join(pieces) != text or len(set(words)) < len(words):
            return None
        starts = [0, *accumulate(map(len, pieces))]
        spans = [(starts[first] + start, starts[last] + end) for (first, start), (last, end) in self.spans]
        return Mask(spans, self.mask.left_out, self.mask.missing_stop, self.mask.ends_with_answer)


class Stencils:
    """Those of one masker, for chats without tools."""

    def __init__(self, masker: Masker, added_tokens: re.Pattern[str], controls: list[str]) -> None:
        self._watcher, self._added_tokens, self._controls = Watcher(), added_tokens, controls
        self._masker = masker.rendered_by(self._watcher.render)
        self._stencils: dict[Shape, Stencil | None] = {}
        self._seen: Counter[Shape] = Counter()

    def mask(self, messages: list[Message], text: str) -> Mask | None:
        """What the masker gives for the whole of `text`, which renders `messages`; or None to say: ask the masker."""
        parted = _shape_and_words(messages)
        if parted is None:
            return None
        shape, words = parted
        stencil = self._stencils.get(shape) or self._new_stencil(shape)
        return stencil.fitted(messages, words, text) if stencil else None

    def _new_stencil(self, shape: Shape) -> Stencil | None:
        if shape in self._stencils:
            return None
        if len(self._seen) >= _MAX_SHAPES:
            self._seen.clear()
            self._stencils.clear()
        self._seen[shape] += 1
        if self._seen[shape] >= CHATS_BEFORE_STENCIL:
            self._stencils[shape] = self._cut(_with_slots(shape))
        return self._stencils.get(shape)

    def _cut(self, messages: list[Message]) -> Stencil | None:
        watcher, frame = self._watcher, self._masker.frame
        watcher.forget()
        try:
            text = self._masker.template.render(messages)
            mask = self._masker.mask(messages, None, text)
        except BadChatError:
            return None
        pieces = SLOT.split(text)
        slots = [slot_number(character) for character in pieces[1::2]]
        pieces[1::2] = map(slot, slots)
        starts = [0, *accumulate(map(len, pieces))]
        spans = [(_place(starts, start), _place(starts, end)) for start, end in mask.spans]
        cuts_a_slot = any(place > len(pieces[piece]) for span in spans for piece, place in span)
        if watcher.saw_more or cuts_a_slot:
            return None

        endings = [each.strip() for each in (*frame.closings, frame.ending, frame.trailer) if each.strip()]
        needles = _needles(frozenset([*self._controls, *watcher.needles, *endings, THINK, END_THINK]))
        after_slots = {piece for rendering in watcher.renderings for piece in SLOT.split(rendering)[2::2]}
        between_turns = "\n".join(sorted({*after_slots, frame.prompt, frame.lead}))
        openings = re.compile(any_of(set(PIECE.findall(between_turns))))
        return Stencil(pieces, slots, spans, mask, needles, between_turns, openings, self._added_tokens)


@functools.lru_cache(maxsize=16)
def _needles(needles: frozenset[str]) -> Needles:
    """Most stencils have the same ones, and a tokenizer may have thousands of control tokens."""
    return Needles(needles)


def _place(starts: list[int], place: int) -> Place:
    """In the last piece of the template's own text that starts at or before `place`."""
    piece = 2 * (bisect_right(starts[::2], place) - 1)
    return piece, place - starts[piece]


def _shape_and_words(messages: list[Message]) -> tuple[Shape, list[str]] | None:
    """None for a chat with more than roles, contents and weights, and for one that the assistant starts."""
    if not 0 < len(messages) <= _MAX_MESSAGES or messages[0]["role"] == "assistant":
        return None
    shape, words = [], []
    for message in messages:
        weights = () if is_bare(message) else _weights(message)
        if weights is None:
            return None
        content = message["content"]
        start = len(content) - len(content.lstrip())
        if start == len(content):
            shape.append((message["role"], content, None, weights))
        else:
            end = pin_place(content)
            shape.append((message["role"], content[:start], content[end:], weights))
            words.append(content[start:end])
    return tuple(shape), words


def _weights(message: Message) -> tuple[Any, ...] | None:
    """With their types, as 0 equals False and is printed otherwise. None if it has any other key."""
    others = {key: value for key, value in message.items() if key not in ("role", "content")}
    are_weights = all(key in WEIGHT_KEYS and isinstance(value, int | float) for key, value in others.items())
    if are_weights and type(message.get("content")) is str:
        return tuple((key, value, type(value)) for key, value in others.items())
    return None


def _with_slots(shape: Shape) -> list[Message]:
    messages, count = [], 0
    for role, before, after, weights in shape:
        content = before
        if after is not None:
            content += slot(count) + after
            count += 1
        messages.append({"role": role, "content": content} | {key: value for key, value, _ in weights})
    return messages
