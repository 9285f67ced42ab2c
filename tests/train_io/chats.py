"""Distinct chats of equal length, written by `wdsprep write`, and a model whose logits show what it attended to."""

import json

import torch

import wdsprep

CHAT_TOKENS = 10
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def chat(number, varied=False):
    words, cut = list(f"{number * 7919 % 10**6:06d}" + "7" * (number % 4 * varied)), 1 + number % 5
    parts = {"user": words[:cut], "assistant": words[cut:]}
    return [{"role": role, "content": " ".join(part)} for role, part in parts.items()]


def write_chats(folder, count, mode="fit", varied=False):
    """With `varied`, some answers are longer."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<pad>", "<end>", "user", "assistant", *"0123456789"]
    words = Tokenizer(models.WordLevel({name: id_ for id_, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / "tokenizer")
    (folder / "chats.jsonl").write_text(
        "".join(json.dumps({"chat": chat(number, varied)}) + "\n" for number in range(count))
    )
    recipe = {
        "tokenizer": str(folder / "tokenizer"),
        "sources": {"chats": {"files": str(folder / "chats.jsonl"), "messages": "chat"}},
        "sequence": {"mode": mode, "length": 32},
    }
    wdsprep.write(recipe, output=str(folder / mode), workers=1)
    return folder / mode


def ids_of_chats(folder, count):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    return [tokenizer.apply_chat_template(chat(number))["input_ids"] for number in range(count)]


def sensitive_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=14, initializer_range=0.5, **sizes))
