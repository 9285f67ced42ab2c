"""Where the answers lie in a rendered chat: from the generation prompt's end through the token that stops the model.

Templates rewrite earlier turns, so the rendering of a chat's beginning need not start that of the whole. The two are
lined up at the last sentinel that both have. With (0) for the first message's, and a template that drops reasoning:

    the first question, with the generation prompt  <user>Q(0)<end><bot>
    the first exchange                              <user>Q(0)<end><bot><think>Hm</think>A(1)<end>
    the whole chat                                  <user>Q(0)<end><bot>[A(1)<end>]<user>...

The first says that the answer starts <end><bot> after (0), and the second that it ends <end> after (1).
"""

import re
from bisect import bisect_left
from dataclasses import dataclass

from wdsprep.sources.render.chat_layouts import BadChatError, Message, Tools, calls_of, function_names, is_learnt
from wdsprep.tokenizing.chats.frame import Frame, any_of, shared_length
from wdsprep.tokenizing.chats.template import REASONING, ChatTemplate, Rendering, without_reasoning

Span = tuple[int, int]


@dataclass
class AnswerFinder:
    """Of one chat, in which no message spells out a control token. `whole` is the rendering of `marked`."""

    template: ChatTemplate
    frame: Frame
    messages: list[Message]
    marked: list[Message]
    tools: Tools
    whole: Rendering

    def __post_init__(self) -> None:
        self._text = self.whole.text
        self._sentinels = dict(self.whole.sentinels)
        self._sentinels.pop(REASONING, None)

    def learnt(self, until: int | None = None) -> dict[int, list[Span]]:
        """The spans of the answers that are learnt, by their index. Those past the position `until` may be missing."""
        answers = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if self.template.has_generation_blocks:
            return self._from_blocks(answers)
        spans, previous_end = {}, 0
        for index in answers:
            if until is not None and previous_end >= until:
                break
            start = self._start(index)
            end = self._end(index, start)
            self._check(index, start, end, previous_end)
            previous_end = end
            if is_learnt(self.messages[index]):
                spans[index] = [(start, end)]
        return spans

    def _from_blocks(self, answers: list[int]) -> dict[int, list[Span]]:
        edges = self.whole.block_edges
        if len(edges) % 2:
            raise BadChatError("the chat template's generation marks do not pair up")
        blocks = zip(edges[::2], edges[1::2], strict=True)
        spans = [(start, self._block_end(start, end)) for start, end in blocks]
        in_blocks = "".join(self._text[start:end] for start, end in spans)
        for index in answers:
            self._require_calls(index, in_blocks)
        if len(spans) == len(answers):
            pairs = zip(answers, spans, strict=True)
            return {index: [span] for index, span in pairs if is_learnt(self.messages[index])}
        if not all(is_learnt(self.messages[index]) for index in answers):
            raise BadChatError("an answer is not to be learnt, and the generation marks do not say which it is")
        return dict.fromkeys(answers[-1:], spans)

    def _block_end(self, start: int, end: int) -> int:
        """Some templates leave the stop token, or a part of the closing, outside the block."""
        for tail in self.frame.block_tails:  # Before any search, since the content may end as the closing does.
            content_end = end - len(tail)
            if self._text.endswith(tail, start, end) and (closing := self.frame.closing_at(self._text, content_end)):
                return max(end, content_end + len(closing))
        for closing in self.frame.closings:
            found = self._text.find(closing, max(start, end - len(closing)), end + len(closing))
            if found >= 0:
                return found + len(closing)
        return end + len(self.frame.token_at(self._text, end)) if self.frame.blocks_lack_next_speaker else end

    def _start(self, index: int) -> int:
        frame, text = self.frame, self._text
        if index == 0:  # Templates cannot render an empty chat.
            opening = frame.header or frame.before_content
            anchor, expected = text.find(opening), frame.header + frame.prefill
            if anchor < 0 or not opening:
                raise BadChatError("it starts with the assistant, whose turn has no header in this chat template")
        elif self._starts_like_the_probe(index):
            anchor, expected = self._sentinels[index - 1], frame.prompt
        else:
            anchor, expected = self._render_first(index, prompt=True)
            if self.messages[index - 1]["role"] == "assistant":
                expected = self._after_an_answer(expected, anchor)
        shared = shared_length(expected, text, anchor)
        start = anchor + shared
        if shared == len(expected) and frame.has_prompt:
            return start
        if not self._may_lack(expected[shared:], index, start):
            raise BadChatError(f"the start of message {index + 1} cannot be found")
        if text.startswith(frame.before_content, start):
            start += len(frame.before_content)
        return start

    def _starts_like_the_probe(self, index: int) -> bool:
        """Whether only the usual generation prompt lies between a question and its answer, which saves a rendering."""
        said = without_reasoning(self.messages[index]).strip()
        if self.messages[index - 1]["role"] != "user" or index - 1 not in self._sentinels or not said:
            return False
        prompt = self.frame.prompt
        return self._text.startswith((prompt + said, f"{prompt} {said}"), self._sentinels[index - 1])

    def _after_an_answer(self, expected: str, anchor: int) -> str:
        """That answer was rendered as the chat's last, which may have another end mark and get no generation prompt."""
        frame = self.frame
        if frame.closings:
            expected = expected.replace(frame.closings[-1], frame.closings[0], 1)
        header = re.compile(rf"\s*{re.escape(frame.header)}").match(self._text, anchor + len(expected))
        return expected + header[0] if header and frame.header else expected

    def _may_lack(self, missing: str, index: int, start: int) -> bool:
        """An answer may lack the end of its generation prompt, or after a tool's result all of it, but no more."""
        if self.frame.prefill.endswith(missing):
            return True
        lacks_header = self.frame.header and self.frame.header in missing
        if index == 0 or (lacks_header and self.messages[index - 1]["role"] == "user"):
            return False
        anchor, expected = self._render_first(index, prompt=False)
        return anchor + len(self._without_trailer(expected)) <= start

    def _end(self, index: int, start: int) -> int:
        frame, text = self.frame, self._text
        if index in self._sentinels and not calls_of(self.messages[index]):
            closing = frame.closing_at(text, self._sentinels[index])
            if closing:
                return self._sentinels[index] + len(closing)
        anchor, expected = self._render_first(index + 1, prompt=False)
        if not expected.rstrip().endswith(frame.ending):  # It has a stop token of its own, as a call can.
            return self._end_of(self._without_trailer(expected), anchor, start, self._next_sentinel(index, start))
        before_stop = expected.rstrip().removesuffix(frame.ending)
        end = max(start, self._end_of(before_stop, anchor, start, self._latest_stop(index, start)))
        stop = frame.closing_at(text, end) or frame.token_at(text, end)
        if frame.closings and not stop:
            raise BadChatError(f"the end of message {index + 1} cannot be found")
        return end + len(stop)

    def _next_sentinel(self, index: int, start: int) -> int:
        """The position of a later message's, or else the text's end."""
        later = [position for number, position in self._sentinels.items() if number > index and position > start]
        return min(later, default=len(self._text))

    def _latest_stop(self, index: int, start: int) -> int:
        """The last position where an answer's stop can begin. The next turn may hold what the answer has lost."""
        limit, message = self._next_sentinel(index, start), self.messages[index]
        stops = re.compile(any_of(self.frame.closings or [self.frame.next_speaker]))
        positions = [found.start() for found in stops.finditer(self._text, start, limit)] or [limit]
        return positions[-1] if without_reasoning(message).strip() or calls_of(message) else positions[0]

    def _end_of(self, expected: str, anchor: int, start: int, limit: int) -> int:
        """Where an answer ends that would read `expected` from `anchor` on if it were the last."""
        if self._text.startswith(expected, anchor):
            return anchor + len(expected)
        # Its start was rewritten, as when reasoning is removed. So look for as much of its end as there is.
        window = self._text[start:limit]
        cut = bisect_left(range(len(expected)), True, key=lambda first: expected[first:] in window)
        return start + window.index(expected[cut:]) + len(expected[cut:])

    def _render_first(self, count: int, prompt: bool) -> tuple[int, str]:
        """Render the first `count` messages. Returns a position in the whole text, and their text from there on."""
        is_whole = count == len(self.marked) and not prompt
        part = self.whole if is_whole else self.template.locate(self.marked[:count], self.tools, prompt)
        numbers = part.sentinels.keys() & self._sentinels.keys()
        shared = [(part.sentinels[number], self._sentinels[number]) for number in numbers]
        in_part, in_whole = max(shared, default=(0, 0))
        return in_whole, part.text[in_part:]

    def _without_trailer(self, tail: str) -> str:
        return tail.rstrip().removesuffix(self.frame.trailer).rstrip()

    def _check(self, index: int, start: int, end: int, previous_end: int) -> None:
        """The span must hold this answer, and nothing of another message."""
        message, rendered = self.messages[index], self._text[start:end]
        self._require_calls(index, rendered)
        inside = {number for number, position in self._sentinels.items() if start < position <= end}
        # Templates may remove reasoning, and the text beside a tool call, but they keep an answer.
        if index in self._sentinels:
            has_answer = index in inside
        else:
            has_answer = bool(calls_of(message)) or without_reasoning(message).strip() in rendered
        has_others = any(without_reasoning(self.messages[number]).strip() for number in inside - {index})
        if not has_answer or has_others or not previous_end <= start <= end:
            raise BadChatError(f"the chat template moved or changed message {index + 1}, so its mask is unsure")

    def _require_calls(self, index: int, rendered: str) -> None:
        if any(name not in rendered for name in function_names(calls_of(self.messages[index]))):
            raise BadChatError(f"message {index + 1} calls a tool, and this chat template does not render tool calls")
