"""Where the assistant's turns lie in a rendered chat.

Turns are found from the template's structure and never by searching for their words, which the prompt may hold too.
"""

import os
import re
from itertools import accumulate
from typing import Any

from wdsprep.errors import RecipeError
from wdsprep.tokenizing.chat_layouts import BadChatError, Message, function_names, is_learnt

Span = tuple[int, int]
_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # Noncharacters, which Unicode sets aside for such use.
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
PROBE = [{"role": ("user", "assistant")[at % 2], "content": f"Probe{at}x"} for at in range(4)]


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str, controls: re.Pattern[str], name: str) -> None:
        self._tokenizer, self._template, self._controls = tokenizer, template, controls
        self._marked = _GENERATION_TAG.sub(
            lambda tag: f"{{%{tag[1]} if true %}}{_CLOSE if tag[2] else _OPEN}{{% endif {tag[3]}%}}", template
        )
        try:
            self._study()
        except (BadChatError, ValueError) as error:
            raise RecipeError(
                f"cannot tell safely where the assistant's turns lie in the chat template of {name}: {error}. "
                "Put {% generation %} and {% endgeneration %} around them in a copy of the tokenizer."
            ) from error

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False, marked: bool = False) -> str:
        template = self._marked if marked else self._template
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:
            raise BadChatError(f"the chat template refused it ({error})") from error

    def _study(self) -> None:
        """Learn from a probe what opens and closes a turn, and check that its mask comes out right."""
        text = self.render(PROBE)
        if any(text.count(message["content"]) != 1 for message in PROBE):
            raise ValueError("it leaves out or repeats messages")
        _, answer, question, _ = (text.index(message["content"]) for message in PROBE)
        closing = self._controls.search(text, answer, question)
        self._end_mark = closing[0] if closing and not text[answer + 7 : closing.start()].strip() else None
        prompt = self.render(PROBE[:1], prompt=True)
        shared = len(os.path.commonprefix([prompt, text[:answer]]))  # noqa: RUF071
        self._prompt_only = prompt[shared:]  # Such as an opening <think>, which earlier turns lack.
        self._lead = text[shared:answer].rstrip(" ")  # What a generation prompt should have held and did not.
        self._header = text[text.index(PROBE[0]["content"]) + 7 : shared].removeprefix(self._end_mark or "").lstrip()
        turns = [re.findall(r"Probe\dx", text[start:end]) for start, end in self.learnt_spans(PROBE, None, text)]
        if list(filter(None, turns)) != [["Probe1x"], ["Probe3x"]]:
            raise ValueError("its turns could not be told apart")

    def learnt_spans(self, messages: list[Message], tools: Any, text: str, until: int | None = None) -> list[Span]:
        """`text` is the rendered chat, needed up to `until`. No message holds a control token."""
        answers = [(at, message) for at, message in enumerate(messages) if message["role"] == "assistant"]
        if self._marked != self._template:
            spans = self._marked_spans(messages, tools, text)
            for at, message in answers:
                _require_calls(message, at, "".join(text[start:end] for start, end in spans))
            if all(is_learnt(message) for _, message in answers):
                return spans
            if len(spans) != len(answers):
                raise BadChatError("an answer is blank or has weight 0, and the generation marks do not say which")
        else:
            spans = []
            for at, message in answers:
                if spans and until is not None and spans[-1][1] >= until:
                    break
                start, end = self._span(messages, at, tools, text)
                _require_calls(message, at, text[start:end])
                # Templates may remove reasoning, and the words beside a tool call, but they keep an answer.
                answer = "" if message.get("tool_calls") else message["content"].rpartition("</think>")[2].strip()
                if answer not in text[start:end] or end < start or (spans and start < spans[-1][1]):
                    raise BadChatError(f"the chat template moved or changed message {at + 1}, so its mask is unsure")
                spans.append((start, end))
        return [span for span, (_, message) in zip(spans, answers, strict=False) if is_learnt(message)]

    def _with_end_mark(self, start: int, end: int, text: str) -> Span:
        """Some templates leave the end mark outside a turn, or let the next speaker's token serve as one."""
        mark = self._end_mark or ""
        return start, end + len(mark) * (mark not in text[start:end] and text.startswith(mark, end))

    def _marked_spans(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        pieces = re.split(f"[{_OPEN}{_CLOSE}]", self.render(messages, tools, marked=True))
        if "".join(pieces) != text or len(pieces) % 2 == 0:
            raise BadChatError("the chat template's generation marks do not pair up")
        ends = list(accumulate(map(len, pieces)))
        return [self._with_end_mark(start, end, text) for start, end in zip(ends[::2], ends[1::2], strict=False)]

    def _span(self, messages: list[Message], at: int, tools: Any, text: str) -> Span:
        through = self.render(messages[: at + 1], tools)
        if at:
            before = self.render(messages[:at], tools, prompt=True).removesuffix(self._prompt_only)
        elif self._header and self._header in through:  # Templates cannot render an empty chat.
            before = through[: through.index(self._header) + len(self._header)]
        else:
            raise BadChatError("it starts with the assistant, whose turn has no header in this chat template")
        start = self._end_of(before, text)
        # Some templates end every rendering with a header for the next answer.
        own = through[self._end_of(before, through) :].removesuffix(self._header).rstrip()
        if text.startswith(own, start):
            end = start + len(own)
        else:  # It looks different once other turns follow it.
            end = text.find(self._end_mark, start) if self._end_mark else -1
            following = "".join(message["content"].strip() for message in messages[at + 1 : at + 2])
            if end < 0 or (following in text[start:end] and following not in own):
                raise BadChatError(f"the end of message {at + 1} cannot be found")
        return self._with_end_mark(start + len(self._lead) * text.startswith(self._lead, start), end, text)

    def _end_of(self, beginning: str, text: str) -> int:
        """Where the rendering of a chat's beginning ends in that of the whole chat."""
        if text.startswith(beginning):
            return len(beginning)
        # The template rewrote earlier turns. It keeps their control tokens, so count those.
        for last in list(self._controls.finditer(beginning))[-1:]:
            places = [control.start() for control in self._controls.finditer(text) if control[0] == last[0]]
            tail, rank = beginning[last.start() :], beginning.count(last[0]) - 1
            if rank < len(places) and text.startswith(tail, places[rank]):
                return places[rank] + len(tail)
        raise BadChatError("the start of an assistant's turn cannot be found")


def _require_calls(message: Message, at: int, rendered: str) -> None:
    if any(name not in rendered for name in function_names(message.get("tool_calls"))):
        raise BadChatError(f"message {at + 1} calls a tool, and this chat template does not render tool calls")
