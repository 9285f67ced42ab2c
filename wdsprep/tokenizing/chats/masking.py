"""One template's work on a chat: its text, the spans that are learnt, and what was left out."""

import re
from dataclasses import dataclass

from wdsprep.sources.render.chat_layouts import (
    BadChatError,
    Message,
    Tools,
    calls_of,
    function_names,
    standard_messages,
)
from wdsprep.tokenizing.chats.adapter import MessageAdapter
from wdsprep.tokenizing.chats.frame import Frame
from wdsprep.tokenizing.chats.template import (
    REASONING,
    ChatTemplate,
    Probe,
    Rendering,
    with_reasoning_sentinel,
    with_sentinels,
    without_reasoning,
)
from wdsprep.tokenizing.chats.turns import AnswerFinder, Span

_PART_OF_ROLE = {"tool": "a tool's result", "ipython": "a tool's result", "assistant": "the words beside a tool call"}


@dataclass(frozen=True)
class Mask:
    spans: list[Span]
    left_out: list[str]  # The parts of the chat that the template does not render.
    # Where only a next speaker's token stops the model, the last answer has none. This is that token, to be put at the
    # end of the last span.
    missing_stop: str
    ends_with_answer: bool  # One that is learnt.

    def stopped(self, text: str) -> str:
        """The text to tokenize: the rendered chat, with the missing stop."""
        return text[: self.spans[-1][1]] + self.missing_stop if self.missing_stop else text

    @property
    def stopped_spans(self) -> list[Span]:
        """The spans in that text."""
        if not self.missing_stop:
            return self.spans
        start, end = self.spans[-1]
        return [*self.spans[:-1], (start, end + len(self.missing_stop))]


class Masker:
    """Building it tries the method on a probe, and raises BadChatError if that fails."""

    def __init__(self, template: ChatTemplate, tools: Tools, added_tokens: re.Pattern[str], eos: str | None) -> None:
        self.template, self.adapter = template, MessageAdapter(template, tools)
        self.frame = Frame(template, tools, added_tokens, eos)
        self._stop_after_call = self.frame.next_speaker
        text = template.render(Probe.CHAT, tools)
        spans = self.mask(Probe.CHAT, tools, text).spans
        learnt = [Probe.CONTENT.findall(text[start:end]) for start, end in spans]
        if list(filter(None, learnt)) != [["Probe1x"], ["Probe3x"]]:
            raise BadChatError("its turns could not be told apart")
        if self.frame.next_speaker:
            self._stop_after_call = self._token_before_result(tools, added_tokens) or self.frame.next_speaker

    def mask(self, messages: list[Message], tools: Tools, text: str, until: int | None = None) -> Mask:
        """`text` is the rendered chat, whose mask is needed up to `until`. No message spells out a control token."""
        marked, parts = _with_all_sentinels(messages)
        whole = self.template.locate(marked, tools)
        left_out = {part for number, part in parts.items() if number not in whole.sentinels}
        left_out |= {"the tools" for name in function_names(tools) if name not in text}
        if whole.text != text:  # The template acts on a message's content, and a sentinel got in its way.
            marked, whole = self._fewer_sentinels(messages, tools, text)

        learnt = AnswerFinder(self.template, self.frame, messages, marked, tools, whole).learnt(until)
        spans = [span for answer in learnt.values() for span in answer]
        ends_with_answer, missing_stop = bool(learnt.get(len(messages) - 1)), ""
        if ends_with_answer and self.frame.next_speaker:
            missing_stop = self._stop_after_call if calls_of(messages[-1]) else self.frame.next_speaker
            start, end = spans[-1]
            spans[-1] = (start, min(end, len(text.rstrip().removesuffix(self.frame.ending))))
        return Mask(spans, sorted(left_out), missing_stop, ends_with_answer)

    def _fewer_sentinels(self, messages: list[Message], tools: Tools, text: str) -> tuple[list[Message], Rendering]:
        """The chat with sentinels in its questions and answers alone, or else with none; and its rendering."""
        spoken = [index for index, message in enumerate(messages) if _is_question_or_answer(message)]
        for marked in (with_sentinels(messages, spoken), messages):
            whole = self.template.locate(marked, tools)
            if whole.text == text:
                return marked, whole
        raise BadChatError("the chat template gives another text each time that it renders it")

    def _token_before_result(self, tools: Tools, added_tokens: re.Pattern[str]) -> str:
        chat = [Probe.QUESTION, Probe.call(Probe.ARGUMENTS, {}), Probe.RESULT]
        messages = [self.adapter.adapt(message) for message in standard_messages(chat)]
        try:
            text = self.template.render(messages, tools)
            end = self.mask(messages, tools, text).spans[-1][1]
        except (BadChatError, IndexError):
            return ""
        found = re.search(rf"\s*(?:{added_tokens.pattern})\Z", text[:end])
        return found[0] if found and Probe.RESULT["content"] in text else ""


def _with_all_sentinels(messages: list[Message]) -> tuple[list[Message], dict[int, str]]:
    """Also returns, by the number of each sentinel that follows some text, what is lost if the sentinel is."""
    parts, blanks = {}, []
    for index, message in enumerate(messages):
        role = message["role"]
        if without_reasoning(message).strip():
            parts[index] = _PART_OF_ROLE.get(role, f"a {role} message")
        elif role in ("user", "tool", "ipython"):  # The next answer is found from here.
            blanks.append(index)
    marked = with_sentinels(messages, [*parts, *blanks])
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if answers and (reasoned := with_reasoning_sentinel(marked[answers[-1]])):
        marked[answers[-1]], parts[REASONING] = reasoned, "the last answer's reasoning"
    return marked, parts


def _is_question_or_answer(message: Message) -> bool:
    """One that is not blank."""
    return message["role"] in ("user", "assistant") and bool(without_reasoning(message).strip())
