"""The pipelines in which a word's ids do not depend on its neighbours.

Add one only if its steps show that, and after `python -m tests.compare_tokenizers` passes for it. In each of these:

- the normalizer works on characters or graphemes, and leaves white space as white space;
- the first pre-tokenizer cuts at white space and drops it, and later ones treat all parts alike;
- the model sees one part at a time.

SigLIP's tokenizer is not one: SentencePiece scores a whole text, and its rounding breaks ties by what came before.
"""

import re
from typing import Any

from train_io.format.checksums import file_checksum
from wdsprep.tokenizing.pipeline_json import SPACE_MARK, Step, flattened, without_vocabulary

CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_LOWERCASE, _SENTENCEPIECE_RULES = {"type": "Lowercase"}, {"type": "Precompiled"}
# The checksum of the rules that T5, XLM-R and ALBERT share. Others could delete a line end, or spell out a tab.
_USUAL_RULES = "1077eaba7343d86e5d787351d26d9103"
_MARKED_WORDS = [
    {"type": "WhitespaceSplit"},
    {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "always"},
]


def _replace(content: str, **pattern: str) -> Step:
    return {"type": "Replace", "pattern": pattern, "content": content}


# The normalizers and then the pre-tokenizers, each with those of its options that matter.
PIPELINES: dict[str, list[Step]] = {
    "BERT": [{"type": "BertNormalizer"}, {"type": "BertPreTokenizer"}],
    "CLIP": [
        {"type": "NFC"},
        _replace(" ", Regex=r"\s+"),
        _LOWERCASE,
        {"type": "Split", "pattern": {"Regex": CLIP_WORDS}, "behavior": "Removed", "invert": True},
        {"type": "ByteLevel", "add_prefix_space": False},
    ],
    "T5 and XLM-R": [_SENTENCEPIECE_RULES, *_MARKED_WORDS],
    "ALBERT": [
        _replace('"', String="``"),
        _replace('"', String="''"),
        {"type": "NFKD"},
        {"type": "StripAccents"},
        _LOWERCASE,
        _SENTENCEPIECE_RULES,
        *_MARKED_WORDS,
    ],
}


def objection(pipeline: dict[str, Any]) -> str | None:
    """Why a parsed tokenizer.json may not be run word by word, or None if it may."""
    steps = flattened(pipeline["normalizer"]) + flattened(pipeline["pre_tokenizer"])
    if not any(_are_alike(steps, listed) for listed in PIPELINES.values()):
        return "its steps do not show that words are independent"
    if pipeline["model"].get("dropout"):
        return "its BPE has the option dropout"
    rules = [step["precompiled_charsmap"] for step in steps if step["type"] == "Precompiled"]
    if any(file_checksum(each.encode()) != _USUAL_RULES for each in rules):
        return "its SentencePiece rules are not those of T5, and might join words"
    normalized = without_vocabulary(pipeline).normalizer.normalize_str
    for token in pipeline["added_tokens"]:
        if re.search(r"\s", normalized(token["content"]) if token["normalized"] else token["content"]):
            return f"its added token {token['content']!r} could span two words"
    return None


def _are_alike(steps: list[Step], listed: list[Step]) -> bool:
    pairs = zip(steps, listed, strict=False)
    return len(steps) == len(listed) and all(wanted.items() <= step.items() for step, wanted in pairs)
