r"""What a template prints around an answer, learnt by comparing three renderings of the probe chat.

Take a template whose generation prompt opens the reasoning, and that puts an eos after a finished chat. With Q for a
question and A for an answer, it renders:

    the whole probe           <user>Q<end>\n<bot>A<end>\n<user>Q<end>\n<bot>A<end>\n<eos>
    a question alone          <user>Q<end>\n<eos>
    with a generation prompt  <user>Q<end>\n<bot><think>

Cutting these at Q and A gives five texts, and the rest follows from what they share:

    before_answer   <end>\n<bot>         from the first Q to the first A
    after_answer    <end>\n<user>        from there to the second Q
    ending          <end>\n<eos>         after the last A
    after_question  <end>\n<eos>         after the Q that is alone
    prompt          <end>\n<bot><think>  after the Q with a generation prompt

    trailer   <eos>          It ends `ending` and `after_question` alike, so it is no part of an answer.
    closings  <end>, <end>   The second is `ending` without the trailer. `after_answer` starts with it too.
    header    <bot>          What `prompt` shares with `before_answer`, without the question's <end>.
    prefill   <think>        The rest of `prompt`. The probe's answers lack it.

So an answer is learnt from the header's end through a closing: <bot>[A<end>]\n. Other templates differ thus:

    gpt-oss  <start>assistant[<channel>final<message>A<end>]  The prompt ends early, and `before_content` is the rest.
                                                              The last answer's closing is <return>.
    GLM      <assistant>[A<user>]                             It has no closings, and `next_speaker` is <user>.
"""

import functools
import re
from collections.abc import Iterable

from wdsprep.sources.render.chat_layouts import BadChatError, Tools
from wdsprep.tokenizing.chats.template import THINK, ChatTemplate, Probe

_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


class Frame:
    """Building it raises BadChatError if the probe's turns cannot be told apart."""

    prompt: str  # From a question's end to the end of the generation prompt.
    has_prompt: bool
    header: str  # The part of `prompt` that starts every answer.
    prefill: str  # The rest of it, which an answer may lack.
    before_content: str  # What an answer starts with where the generation prompt is incomplete, or there is none.
    ending: str  # All that follows the last answer.
    trailer: str  # The part of it that follows every rendering: a header for the next answer, or an eos.
    # From an answer's end through its stop token: an earlier answer's, and the last one's.
    closings: list[str]  # Empty where the next speaker's token stops the model.
    next_speaker: str  # That token, with the spaces before it, if there are no closings.
    blocks_lack_next_speaker: bool  # Whether the template's generation blocks end before that token.
    block_tails: list[str]  # What those blocks hold after an answer's content.

    def __init__(self, template: ChatTemplate, tools: Tools, added_tokens: re.Pattern[str], eos: str | None) -> None:
        self._added_tokens = added_tokens
        self._next_token = re.compile(rf"\s*(?:{added_tokens.pattern})")

        # Cut the three renderings at the messages.
        whole = template.render(Probe.CHAT, tools)
        if Probe.CONTENT.findall(whole) != [message["content"] for message in Probe.CHAT]:
            raise BadChatError("it leaves out, repeats or reorders messages")
        _, before_answer, after_answer, _, ending = Probe.CONTENT.split(whole)
        prompted = template.render([Probe.QUESTION], tools, prompt=True)
        if not (before_answer.strip() or whole.startswith(prompted) or template.has_generation_blocks):
            raise BadChatError("nothing marks where an answer starts")
        alone = template.render([Probe.QUESTION], tools)
        after_question = alone.partition(Probe.QUESTION["content"])[2]
        self.prompt = prompted.partition(Probe.QUESTION["content"])[2]
        self.ending = ending.rstrip()

        # How an answer ends.
        self.trailer = self._trailer(after_answer, after_question)
        last_closing = self.ending.removesuffix(self.trailer).rstrip()
        earlier_closing = self._earlier_closing(last_closing, after_answer, after_question)
        self.closings = [_through_eos(closing, eos) for closing in (earlier_closing, last_closing) if closing]
        self.next_speaker = "" if self.closings else self.token_at(after_answer, 0)

        # How one starts.
        shared = shared_length(self.prompt, before_answer)
        self.header = self._without_end_mark(self.prompt[:shared], last_closing)
        self.prefill = self.prompt[shared:]
        self.has_prompt = self.prompt != after_question or bool(self.trailer)
        self.before_content = before_answer[shared:].rstrip(" ")
        if not self.has_prompt:  # The model opens its reasoning itself.
            self.before_content = self.before_content.partition(THINK)[0]

        # Where its generation block ends, if the template has those.
        block_ends = template.locate(Probe.CHAT, tools).block_edges[1::2]
        blocks_have_next_speaker = any(whole.endswith(self.next_speaker, 0, end) for end in block_ends)
        self.blocks_lack_next_speaker = bool(self.next_speaker) and not blocks_have_next_speaker
        self.block_tails = [Probe.CONTENT.split(whole[:end])[-1] for end in block_ends]

    @functools.cached_property
    def stop_tokens(self) -> list[str]:
        return self._added_tokens.findall("".join(self.closings) + self.next_speaker)

    def token_at(self, text: str, start: int) -> str:
        """The added token that comes next, with the spaces before it; or "" if anything else does."""
        found = self._next_token.match(text, start)
        return found[0] if found else ""

    def closing_at(self, text: str, start: int) -> str:
        """The closing that comes next, or ""."""
        for closing in self.closings:
            if text.startswith(closing, start):
                return closing
        return ""

    def _trailer(self, after_answer: str, after_question: str) -> str:
        if after_answer.startswith(self.ending):  # The last answer ends as the others do.
            return ""
        after_every_answer = self.ending[: shared_length(self.ending, after_answer)]
        trailer = self._without_end_mark(after_question, after_every_answer).rstrip()
        # A template may give the last message, whoever's it is, an end mark of its own.
        is_only_end_mark = trailer == self.ending.lstrip() and trailer not in self.prompt
        return trailer if self.ending.endswith(trailer) and not is_only_end_mark else ""

    def _earlier_closing(self, last_closing: str, after_answer: str, after_question: str) -> str:
        """Of an answer that other turns follow. gpt-oss ends it with <|end|>, and the last one with <|return|>."""
        if after_answer.startswith(last_closing):
            return last_closing
        shared = last_closing[: shared_length(last_closing, after_answer)].rstrip()
        next_token = self.token_at(after_answer, len(shared))
        ends_questions_too = next_token.strip() == self.token_at(after_question, 0).strip()
        has_stop_token = self._added_tokens.search(shared)
        return shared + next_token if ends_questions_too or not has_stop_token else shared

    def _without_end_mark(self, after_question: str, closing: str) -> str:
        """A question's end mark is known by being among an answer's too."""
        token = self.token_at(after_question, 0)
        if token.strip() in closing:
            after_question = after_question.removeprefix(token)
        return after_question.lstrip()


def shared_length(expected: str, text: str, start: int = 0) -> int:
    """How much of `expected` the text has at `start`, in whole tags and words: <think> and <tool> share nothing."""
    if text.startswith(expected, start):
        return len(expected)
    pieces = _TAG_OR_WORD.finditer(expected)
    return next(piece.start() for piece in pieces if not text.startswith(piece[0], start + piece.start()))


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that prefers the longest, as tokenizers do. Tokens of spaces alone are ordinary text."""
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _through_eos(closing: str, eos: str | None) -> str:
    """Nothing is generated after an eos."""
    return "".join(closing.partition(eos)[:2]) if eos else closing
