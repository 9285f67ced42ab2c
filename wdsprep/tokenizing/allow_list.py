"""What gigatoken is trusted with. Add a shape only after `python -m tests.compare_tokenizers` passes for it."""

import functools
import unicodedata
from typing import Any

import numpy as np

from train_io.ragged import Ragged

_CASED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {"Qwen 2 and 3": _CASED + r"\p{N}" + _REST, "Llama 3": _CASED + r"\p{N}{1,3}" + _REST}
_BPE_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")


def objection(pipeline: dict[str, Any]) -> str | None:
    """Why gigatoken may not run a parsed tokenizer.json, or None if it may."""
    model = pipeline["model"]
    if model["type"] != "BPE" or any(model.get(extra) for extra in _BPE_EXTRAS):
        return f"its model is not plain byte-level BPE but {model['type']}"
    if pipeline["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return "its normalizer is not on the allow-list"
    if not _known_pre_tokenizer(pipeline["pre_tokenizer"] or {}):
        return "its pre-tokenizer is not on the allow-list"
    if _entangled(pipeline["added_tokens"]):
        return "its added tokens are not on the allow-list"
    return None


def _known_pre_tokenizer(step: dict[str, Any]) -> bool:
    def byte_level(step: dict[str, Any], use_regex: bool) -> bool:
        return step.get("type") == "ByteLevel" and not step["add_prefix_space"] and step["use_regex"] == use_regex

    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in SPLIT_PATTERNS.values()
    ]
    steps = step.get("pretokenizers", [])
    return byte_level(step, True) or (len(steps) == 2 and steps[0] in splits and byte_level(steps[1], False))


def _entangled(added: list[dict[str, Any]]) -> bool:
    """Whether matching depends on word borders, or a control token that stays text could hide another added token."""
    controls = [token["content"] for token in added if token["special"]]
    tails = {control[at:] for control in controls for at in range(len(control))}
    listed = "\0".join(controls)
    others = [token["content"] for token in added if not token["special"]]
    overlap = any(text in listed or any(text[:end] in tails for end in range(1, len(text))) for text in others)
    return overlap or any(token["single_word"] for token in added)


@functools.cache
def _is_young(code_point: int) -> bool:
    category = unicodedata.category(chr(code_point))
    return unicodedata.ucd_3_2_0.category(chr(code_point)) == "Cn" and (category[0] in "LMN" or category == "Cn")


def rows_with_young_characters(texts: Ragged) -> np.ndarray:
    """The rows with a letter, mark or digit that Unicode added after version 3.2.

    gigatoken and tokenizers carry different versions of Unicode's tables, and split or normalise some thousands of
    these characters differently. They are too rare for a sample to catch. None of those lies below U+07C0.
    """
    if not (at := np.flatnonzero(texts.values >= 0xDF)).size:
        return at
    lead, *rest = (texts.values.take(at + step, mode="clip").astype(np.int32) for step in range(4))
    tail = (rest[0] & 63) << 12 | (rest[1] & 63) << 6 | rest[2] & 63
    code_points = np.select(
        [lead >= 0xF0, lead >= 0xE0], [(lead & 7) << 18 | tail, (lead & 15) << 12 | tail >> 6], 0x7C0 | tail >> 12
    )
    seen = np.zeros(code_points.max() + 1, bool)
    seen[code_points] = True
    young = [point for point in np.flatnonzero(seen).tolist() if _is_young(point)]
    return np.searchsorted(texts.offsets, at[np.isin(code_points, young)], "right") - 1 if young else at[:0]
