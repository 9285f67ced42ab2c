"""A tokenizer with the tokens of every template in templates/, and ways to encode a chat with no write."""

import functools
import itertools
import json
import random
import re
import tempfile
from pathlib import Path

import msgspec
import pytest

from tests.wdsprep.support import GPT2, auto
from wdsprep.sources.render.chat_layouts import BadChatError
from wdsprep.tokenizing.chats.encoder import ChatEncoder
from wdsprep.tokenizing.resolve import resolve_tokenizer

FAMILIES = {file.stem: file.read_text() for file in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
_FOLDER = tempfile.TemporaryDirectory()


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "7"}


def calls(*arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": each}} for each in arguments]


def unmarked(family):
    """Its template as a model would ship it, with nothing to say what is learnt."""
    return re.sub(r"\{%- (end)?generation %\}", "{%- if true %}{% endif %}", FAMILIES[family])


@functools.cache
def tokenizer_folder():
    """GPT-2's, cut to its first merges, since each template loads it anew."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    pipeline = json.loads(resolve_tokenizer(GPT2).json) | {"added_tokens": []}
    model = pipeline["model"]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < 256 + 2000}
    model["merges"] = model["merges"][:2000]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(pipeline)))
    controls = set(re.findall(r"<\|[\w/]+\|>|\[/?[A-Z]{4,}\]", "".join(FAMILIES.values()))) | {"<|system|>"}
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(controls), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(_FOLDER.name)
    return _FOLDER.name


@functools.cache
def _resolved():
    return resolve_tokenizer(tokenizer_folder())


@functools.cache
def encoder(template):
    return ChatEncoder(msgspec.structs.replace(_resolved(), chat_template=template), parse_specials=False)


def encode(template, messages, tools=None, length=10_000):
    return encoder(template).encode(messages, tools, length)


def left_out(template, messages, tools=None):
    """What makes it a bad row, as the error names it."""
    with pytest.raises(BadChatError, match=r"^the chat template leaves out ") as caught:
        encode(template, messages, tools)
    return re.search(r"leaves out (.*?)\. ", str(caught.value))[1]


def bracketed(ids, mask):
    """The text, with what is learnt between ⟦ and ⟧."""
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    decode = auto(tokenizer_folder()).decode
    return "".join(("⟦{}⟧" if learnt else "{}").format(decode([id_ for id_, _ in run])) for learnt, run in runs)


def learnt(template, messages, tools=None):
    chat = encode(template, messages, tools)
    return re.findall("⟦(.*?)⟧", bracketed(chat.ids, chat.loss), re.DOTALL)


_USUAL = ["Tide", "is", "low", "at", "6", "o'clock.", "Why?", "Ships", "wait,", "gulls", "don't."]
_ODD = [
    "東京",
    "🙂",
    "e\u0301",
    "\U00011f04",
    "<think>",
    "</think>",
    "<tool_response>",
    "</tool_response>",
    "</b>",
    "<",
]
_ODD += ["<|im_end|>", "<|eot|>", "</s>", "<|user|>", "\ufdd0", "\ufdd1", "\ufdd3", "\\ufdd1", "Be brief.", "/no_think"]
_ODD += ["### Response:\n", "[/Q]", "assistant", "think", "\n\n", "\x00", '"', "▁", "\ud800", "a"]
_SPACES = ["", " ", "\n", "\n\n", "\t", "\xa0", "\u2028", "\r\n"]


def random_chats(count, seed=0):
    """Chats with their tools. Most are of a few shapes, and many have an oddity in their words or their layout."""
    draw = random.Random(seed)

    def content():
        words = [draw.choice(_USUAL) for _ in range(draw.randint(1, 12))]
        if draw.random() < 0.15:
            words = words[: draw.choice([0, 12])]
            words.insert(draw.choice([0, len(words) // 2, len(words)]), draw.choice(_ODD))
        text = draw.choice([" ", " ", ""]).join(words)
        if draw.random() < 0.08:
            return draw.choice(_SPACES) + draw.choice([text, text, ""]) + draw.choice(_SPACES)
        return text

    def chat():
        messages = [{"role": "system", "content": content()}] if draw.random() < 0.3 else []
        for _ in range(draw.choice([1, 2, 2])):
            messages += [user(content()), assistant(content())]
        oddities = [
            lambda: messages[-1].update(weight=draw.choice([0, 0.5])),
            lambda: messages[1].update(train=False),
            lambda: messages[-1].update(reasoning_content=content()),
            lambda: messages[-1].update(content=f"<think>{content()}</think>{content()}"),
            lambda: messages[-1].update(content=messages[0]["content"]),
            lambda: messages.extend([user(content()), assistant("", tool_calls=calls({"at": 1})), result(content())]),
            lambda: messages.append(draw.choice([user, assistant])(content())),
            lambda: messages.pop(0),
            lambda: messages[0].update(role="wizard"),
        ]
        if draw.random() < 0.25:
            draw.choice(oddities)()
        return messages, TOOLS if draw.random() < 0.05 else None

    return [chat() for _ in range(count)]
