"""A tokenizer with the tokens of every template in chat_templates/, and ways to encode a chat with no write."""

import functools
import itertools
import json
import re
import tempfile
from pathlib import Path

import msgspec

from tests.writer.support import GPT2, auto
from wdsprep.tokenizing.chats.encoder import ChatEncoder
from wdsprep.tokenizing.resolve import resolve_tokenizer

FAMILIES = {file.stem: file.read_text() for file in sorted(Path(__file__).with_name("chat_templates").glob("*.jinja"))}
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


def bracketed(ids, mask):
    """The text, with what is learnt between ⟦ and ⟧."""
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    decode = auto(tokenizer_folder()).decode
    return "".join(("⟦{}⟧" if learnt else "{}").format(decode([id_ for id_, _ in run])) for learnt, run in runs)


def learnt(template, messages, tools=None):
    chat = encode(template, messages, tools)
    return re.findall("⟦(.*?)⟧", bracketed(chat.ids, chat.loss), re.DOTALL)
