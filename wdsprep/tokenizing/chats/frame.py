"""What a template prints around an answer, learnt from a plain probe. In ChatML:

Question<|im_end|>\\n<|im_start|>assistant\\nAnswer<|im_end|>\\n
        [prompt ..........................]      [closing ]
                    [header ..............]
"""

import functools
import re

from wdsprep.sources.render.chat_layouts import BadChatError, Tools
from wdsprep.tokenizing.chats import probes
from wdsprep.tokenizing.chats.template import THINK, ChatTemplate

PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


def shared_length(expected: str, text: str, start: int = 0) -> int:
    """How much of `expected` the text has at `start`, in whole tags and words: <think> and <tool> share nothing."""
    if text.startswith(expected, start):
        return len(expected)
    pieces = PIECE.finditer(expected)
    return next(piece.start() for piece in pieces if not text.startswith(piece[0], start + piece.start()))


class Frame:
    prompt: str  # From a question's end to the end of the generation prompt.
    header: str  # The part of it that starts every answer.
    prefill: str  # The rest, which an answer may lack, such as an opening <think>.
    lead: str  # What stands before an answer's words where the generation prompt is incomplete, or there is none.
    has_prompt: bool
    ending: str  # All that follows the last answer.
    trailer: str  # The part of it that follows every rendering: a header for the next answer, or an eos.
    # From an answer's end through its stop token: an earlier answer's, and the last one's.
    closings: list[str]  # Empty where the next speaker's token stops the model.
    next_speaker: str  # That token, with the spaces before it, if there are no closings.
    blocks_lack_next_speaker: bool  # Whether the template's generation blocks end before that token.
    block_tails: list[str]  # What those blocks hold after an answer's words.

    def __init__(self, template: ChatTemplate, tools: Tools, added_tokens: re.Pattern[str], eos: str | None) -> None:
        self._added_tokens = added_tokens
        self._next_token = re.compile(rf"\s*(?:{added_tokens.pattern})")
        text = template.render(probes.PLAIN, tools)
        if re.findall(r"Probe\dx", text) != [message["content"] for message in probes.PLAIN]:
            raise BadChatError("it leaves out, repeats or reorders messages")
        _, before_answer, after_answer, _, ending = re.split(r"Probe\dx", text)
        prompted = template.render([probes.QUESTION], tools, prompt=True)
        if not (before_answer.strip() or text.startswith(prompted) or template.has_generation_blocks):
            raise BadChatError("nothing marks where an answer starts")
        question = probes.QUESTION["content"]
        self.prompt = prompted.partition(question)[2]
        after_question = template.render([probes.QUESTION], tools).partition(question)[2]

        self.ending = ending.rstrip()
        self.trailer = self._trailer(after_answer, after_question)
        last_closing = self.ending.removesuffix(self.trailer).rstrip()
        closings = [self._closing_within(last_closing, after_answer, after_question), last_closing]
        self.closings = [_through(eos, closing) for closing in closings if closing]
        self.next_speaker = "" if self.closings else self.token_at(after_answer, 0)
        block_ends = template.render_pinned(probes.PLAIN, tools).borders[1::2]
        has_it = any(text.endswith(self.next_speaker, 0, end) for end in block_ends)
        self.blocks_lack_next_speaker = bool(self.next_speaker) and not has_it
        self.block_tails = [re.split(r"Probe\dx", text[:end])[-1] for end in block_ends]

        shared = shared_length(self.prompt, before_answer)
        self.header, self.prefill = self._without_end_mark(self.prompt[:shared], last_closing), self.prompt[shared:]
        self.has_prompt = self.prompt != after_question or bool(self.trailer)
        lead = before_answer[shared:].rstrip(" ")
        self.lead = lead if self.has_prompt else lead.partition(THINK)[0]

    @functools.cached_property
    def stop_tokens(self) -> list[str]:
        return self._added_tokens.findall("".join(self.closings) + self.next_speaker)

    def token_at(self, text: str, start: int) -> str:
        """The added token that comes next, with the spaces before it; or "" if anything else does."""
        found = self._next_token.match(text, start)
        return found[0] if found else ""

    def closing_at(self, text: str, start: int) -> str:
        return next((closing for closing in self.closings if text.startswith(closing, start)), "")

    def _trailer(self, after_answer: str, after_question: str) -> str:
        if after_answer.startswith(self.ending):
            return ""
        shared = self.ending[: shared_length(self.ending, after_answer)]
        trailer = self._without_end_mark(after_question, shared).rstrip()
        is_only_end_mark = trailer == self.ending.lstrip() and trailer not in self.prompt
        return trailer if self.ending.endswith(trailer) and not is_only_end_mark else ""

    def _closing_within(self, last_closing: str, after_answer: str, after_question: str) -> str:
        """Of an answer that other turns follow. gpt-oss ends it with <|end|>, and the last one with <|return|>."""
        if after_answer.startswith(last_closing):
            return last_closing
        shared = last_closing[: shared_length(last_closing, after_answer)].rstrip()
        token = self.token_at(after_answer, len(shared))
        ends_questions_too = token.strip() == self.token_at(after_question, 0).strip()
        return shared + token if ends_questions_too or not self._added_tokens.search(shared) else shared

    def _without_end_mark(self, after_question: str, closing: str) -> str:
        """A question's end mark is known by being among an answer's too."""
        token = self.token_at(after_question, 0)
        return (after_question.removeprefix(token) if token.strip() in closing else after_question).lstrip()


def _through(eos: str | None, closing: str) -> str:
    """Nothing is generated after an eos."""
    return "".join(closing.partition(eos)[:2]) if eos else closing
