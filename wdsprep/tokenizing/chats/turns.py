"""Where the answers lie in a rendered chat: from the generation prompt's end through the token that stops the model.

Templates rewrite earlier turns, so the rendering of a chat's beginning need not start that of the whole. The two are
lined up at the last pin that both have.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass

from wdsprep.sources.render.chat_layouts import BadChatError, Message, Tools, calls_of, function_names, is_learnt
from wdsprep.tokenizing.chats.frame import Frame, shared_length
from wdsprep.tokenizing.chats.needles import any_of
from wdsprep.tokenizing.chats.template import REASONING, ChatTemplate, Rendering, words_of

Span = tuple[int, int]


@dataclass
class AnswerFinder:
    """Of one chat, in which no message spells out a control token. `whole` is the rendering of `pinned`."""

    template: ChatTemplate
    frame: Frame
    messages: list[Message]
    pinned: list[Message]
    tools: Tools
    whole: Rendering

    def __post_init__(self) -> None:
        self._text = self.whole.text
        self._pins = {number: place for number, place in self.whole.pins.items() if number != REASONING}

    def learnt(self, until: int | None = None) -> dict[int, list[Span]]:
        """The spans of the answers that are learnt, by their index. Those past the place `until` may be missing."""
        answers = [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]
        if self.template.has_generation_blocks:
            return self._from_blocks(answers)
        spans, previous_end = {}, 0
        for at in answers:
            if until is not None and previous_end >= until:
                break
            start = self._start(at)
            end = self._end(at, start)
            self._check(at, start, end, previous_end)
            previous_end = end
            if is_learnt(self.messages[at]):
                spans[at] = [(start, end)]
        return spans

    def _from_blocks(self, answers: list[int]) -> dict[int, list[Span]]:
        borders = self.whole.borders
        if len(borders) % 2:
            raise BadChatError("the chat template's generation marks do not pair up")
        blocks = zip(borders[::2], borders[1::2], strict=True)
        spans = [(start, self._block_end(start, end)) for start, end in blocks]
        for at in answers:
            self._require_calls(at, "".join(self._text[start:end] for start, end in spans))
        if len(spans) == len(answers):
            return {at: [span] for at, span in zip(answers, spans, strict=True) if is_learnt(self.messages[at])}
        if not all(is_learnt(self.messages[at]) for at in answers):
            raise BadChatError("an answer is not to be learnt, and the generation marks do not say which it is")
        return dict.fromkeys(answers[-1:], spans)

    def _block_end(self, start: int, end: int) -> int:
        """Some templates leave the stop token, or a part of the closing, outside the block."""
        for tail in self.frame.block_tails:  # Before any search, since the words may end as the closing does.
            words_end = end - len(tail)
            if self._text.endswith(tail, start, end) and (closing := self.frame.closing_at(self._text, words_end)):
                return max(end, words_end + len(closing))
        for closing in self.frame.closings:
            found = self._text.find(closing, max(start, end - len(closing)), end + len(closing))
            if found >= 0:
                return found + len(closing)
        return end + len(self.frame.token_at(self._text, end)) if self.frame.blocks_lack_next_speaker else end

    def _start(self, at: int) -> int:
        frame, text = self.frame, self._text
        if at == 0:  # Templates cannot render an empty chat.
            anchor, expected = text.find(frame.header or frame.lead), frame.header + frame.prefill
            if anchor < 0 or not (frame.header or frame.lead):
                raise BadChatError("it starts with the assistant, whose turn has no header in this chat template")
        elif self._starts_like_the_probe(at):
            anchor, expected = self._pins[at - 1], frame.prompt
        else:
            anchor, expected = self._tail(at, prompt=True)
            if self.messages[at - 1]["role"] == "assistant":
                expected = self._after_an_answer(expected, anchor)
        shared = shared_length(expected, text, anchor)
        start = anchor + shared
        if shared == len(expected) and frame.has_prompt:
            return start
        if not self._may_lack(expected[shared:], at, start):
            raise BadChatError(f"the start of message {at + 1} cannot be found")
        return start + len(frame.lead) if text.startswith(frame.lead, start) else start

    def _starts_like_the_probe(self, at: int) -> bool:
        """Whether only the usual generation prompt lies between a question and its answer, which saves a rendering."""
        words = words_of(self.messages[at]).strip()
        if self.messages[at - 1]["role"] != "user" or at - 1 not in self._pins or not words:
            return False
        prompt = self.frame.prompt
        return self._text.startswith((prompt + words, f"{prompt} {words}"), self._pins[at - 1])

    def _after_an_answer(self, expected: str, anchor: int) -> str:
        """That answer was rendered as the chat's last, which may have another end mark and get no generation prompt."""
        frame = self.frame
        if frame.closings:
            expected = expected.replace(frame.closings[-1], frame.closings[0], 1)
        header = re.compile(rf"\s*{re.escape(frame.header)}").match(self._text, anchor + len(expected))
        return expected + header[0] if header and frame.header else expected

    def _may_lack(self, missing: str, at: int, start: int) -> bool:
        """An answer may lack the end of its generation prompt, or after a tool's result all of it, but no more."""
        if self.frame.prefill.endswith(missing):
            return True
        if at == 0 or (self.messages[at - 1]["role"] == "user" and self.frame.header and self.frame.header in missing):
            return False
        anchor, expected = self._tail(at, prompt=False)
        return anchor + len(self._without_trailer(expected)) <= start

    def _end(self, at: int, start: int) -> int:
        frame, text = self.frame, self._text
        if at in self._pins and not calls_of(self.messages[at]):
            closing = frame.closing_at(text, self._pins[at])
            if closing:
                return self._pins[at] + len(closing)
        anchor, expected = self._tail(at + 1, prompt=False)
        if not expected.rstrip().endswith(frame.ending):  # It has a stop token of its own, as a call can.
            return self._end_of(self._without_trailer(expected), anchor, start, self._next_pin(at, start))
        before_stop = expected.rstrip().removesuffix(frame.ending)
        end = max(start, self._end_of(before_stop, anchor, start, self._latest_stop(at, start)))
        stop = frame.closing_at(text, end) or frame.token_at(text, end)
        if frame.closings and not stop:
            raise BadChatError(f"the end of message {at + 1} cannot be found")
        return end + len(stop)

    def _next_pin(self, at: int, start: int) -> int:
        """The place of a later message's, or else the text's end."""
        later = [place for number, place in self._pins.items() if number > at and place > start]
        return min(later, default=len(self._text))

    def _latest_stop(self, at: int, start: int) -> int:
        """The last place at which an answer's stop can begin. The next turn may hold what the answer has lost."""
        limit, message = self._next_pin(at, start), self.messages[at]
        stops = re.compile(any_of(self.frame.closings or [self.frame.next_speaker]))
        places = [found.start() for found in stops.finditer(self._text, start, limit)] or [limit]
        return places[-1] if words_of(message).strip() or calls_of(message) else places[0]

    def _end_of(self, expected: str, anchor: int, start: int, limit: int) -> int:
        """Where an answer ends that would read `expected` from `anchor` on if it were the last."""
        if self._text.startswith(expected, anchor):
            return anchor + len(expected)
        # Its start was rewritten, as when reasoning is removed. So look for as much of its end as there is.
        window = self._text[start:limit]
        cut = bisect_left(range(len(expected)), True, key=lambda first: expected[first:] in window)
        return start + window.index(expected[cut:]) + len(expected[cut:])

    def _tail(self, count: int, prompt: bool) -> tuple[int, str]:
        """Render the first `count` messages. Returns a place in the whole text, and what they have from there on."""
        is_whole = count == len(self.pinned) and not prompt
        part = self.whole if is_whole else self.template.render_pinned(self.pinned[:count], self.tools, prompt)
        shared = [(place, self._pins[number]) for number, place in part.pins.items() if number in self._pins]
        place_in_part, place_in_whole = max(shared, default=(0, 0))
        return place_in_whole, part.text[place_in_part:]

    def _without_trailer(self, tail: str) -> str:
        return tail.rstrip().removesuffix(self.frame.trailer).rstrip()

    def _check(self, at: int, start: int, end: int, previous_end: int) -> None:
        """The span must hold this answer, and nothing of another message."""
        message, rendered = self.messages[at], self._text[start:end]
        self._require_calls(at, rendered)
        inside = {number for number, place in self._pins.items() if start < place <= end}
        # Templates may remove reasoning, and the words beside a tool call, but they keep an answer.
        has_words = at in inside if at in self._pins else calls_of(message) or words_of(message).strip() in rendered
        strangers = [number for number in inside - {at} if words_of(self.messages[number]).strip()]
        if not has_words or strangers or not previous_end <= start <= end:
            raise BadChatError(f"the chat template moved or changed message {at + 1}, so its mask is unsure")

    def _require_calls(self, at: int, rendered: str) -> None:
        if any(name not in rendered for name in function_names(calls_of(self.messages[at]))):
            raise BadChatError(f"message {at + 1} calls a tool, and this chat template does not render tool calls")
