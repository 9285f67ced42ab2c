"""Where the assistant's turns lie in a rendered chat.

Turns are found from the template's structure and never by searching for their words, which the prompt may hold too.
"""

import os
import re
from typing import Any

from wdsprep.errors import RecipeError
from wdsprep.tokenizing.chat_layouts import BadChatError, Message

Span = tuple[int, int]
_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # Noncharacters, which Unicode sets aside for such use.
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_PROBE = [{"role": ("user", "assistant")[at % 2], "content": f"Probe{at}x"} for at in range(4)]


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
        text = self.render(_PROBE)
        if any(text.count(message["content"]) != 1 for message in _PROBE):
            raise ValueError("it leaves out or repeats messages")
        _, answer, question, _ = (text.index(message["content"]) for message in _PROBE)
        closing = self._controls.search(text, answer, question)
        self._end_mark = closing[0] if closing and not text[answer + 7 : closing.start()].strip() else None
        prompt = self.render(_PROBE[:1], prompt=True)
        shared = len(os.path.commonprefix([prompt, text[:answer]]))  # noqa: RUF071
        self._prompt_only = prompt[shared:]  # Such as an opening <think>, which earlier turns lack.
        self._lead = text[shared:answer].rstrip(" ")  # What a generation prompt should have held and did not.
        self._header = text[text.index(_PROBE[0]["content"]) + 7 : shared].removeprefix(self._end_mark or "").lstrip()
        turns = [text[start:end] for start, end in self.assistant_spans(_PROBE, None, text)]
        if [re.findall(r"Probe\dx", turn) for turn in turns] != [["Probe1x"], ["Probe3x"]]:
            raise ValueError("its turns could not be told apart")

    def assistant_spans(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """`text` is the rendered chat, and the messages hold no control tokens."""
        if self._marked != self._template:
            return self._marked_spans(messages, tools, text)
        spans: list[Span] = []
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start, end = self._span(messages[: at + 1], tools, text)
            # Templates may remove reasoning, but they keep what follows it.
            answer = message["content"].rpartition("</think>")[2].strip()
            kept = answer in text[start:end] or message.get("tool_calls")
            if not kept or end < start or (spans and start < spans[-1][1]):
                raise BadChatError(f"the chat template moved or changed message {at + 1}, so its mask is unsure")
            spans.append((start, end))
        return spans

    def _marked_spans(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        pieces = re.split(f"[{_OPEN}{_CLOSE}]", self.render(messages, tools, marked=True))
        if "".join(pieces) != text or len(pieces) % 2 == 0:
            raise BadChatError("the chat template's generation marks do not pair up")
        spans, start = [], 0
        for at, piece in enumerate(pieces):
            end = start + len(piece)
            if at % 2:
                left_out = self._end_mark and self._end_mark not in piece and text.startswith(self._end_mark, end)
                spans.append((start, end + len(self._end_mark or "") if left_out else end))
            start = end
        return spans

    def _span(self, so_far: list[Message], tools: Any, text: str) -> Span:
        """The span in `text` of the last message of `so_far`."""
        through = self.render(so_far, tools)
        if len(so_far) > 1:
            before = self.render(so_far[:-1], tools, prompt=True).removesuffix(self._prompt_only)
        elif self._header and self._header in through:  # Templates cannot render an empty chat.
            before = through[: through.index(self._header) + len(self._header)]
        else:
            raise BadChatError("it starts with the assistant, whose turn has no header in this chat template")
        start = self._end_of(before, text)
        own = through[self._end_of(before, through) :].rstrip()
        if self._end_mark and self._end_mark in own and self._end_mark in text[start:]:
            end = text.index(self._end_mark, start) + len(self._end_mark)
        elif text.startswith(own, start):
            end = start + len(own)
        else:
            raise BadChatError(f"the end of message {len(so_far)} cannot be found")
        return start + len(self._lead) * text.startswith(self._lead, start), end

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
