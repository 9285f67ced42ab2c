"""What gigatoken is trusted with. Add a shape only after `python -m tests.compare_tokenizers` passes for it."""

from typing import Any

from wdsprep.tokenizing.pipeline_json import SPACE_MARK, Step

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
# Its file has the line breaks themselves, where the others have escapes.
_DEEPSEEK_REST = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    "[^\r\n" + r"\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+" + "[\r\n]*",
    r"\s*" + "[\r\n]+",
    *_SPACES[1:],
)


def _split(*alternatives: str, behavior: str = "Isolated", invert: bool = False) -> Step:
    return {"type": "Split", "pattern": {"Regex": "|".join(alternatives)}, "behavior": behavior, "invert": invert}


# The steps before a ByteLevel step that does not split.
SPLITS = {
    "Qwen 2 and 3": [_split(*_WORDS, _DIGIT, _SIGNS, *_SPACES)],
    "Llama 3": [_split(*_WORDS, _DIGITS, _SIGNS, *_SPACES)],
    "Qwen 3.5": [_split(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", *_SPACES)],
    "gpt-oss": [_split(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGITS, _SIGNS_AND_SLASHES, *_SPACES)],
    "Tekken": [_split(*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES, *_SPACES)],
    "DeepSeek V3": [_split(_DIGITS), _split("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"), _split(*_DEEPSEEK_REST)],
    "Phi-4 and OLMo 2": [_split(*_WORDS, _DIGITS, _SIGNS, *_SPACES, behavior="Removed", invert=True)],
}

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_METASPACE = {"type": "Metaspace", "replacement": SPACE_MARK, "split": False}
# The normalizer and the pre-tokenizer of BPE on characters, with bytes for those that it lacks.
_BYTE_FALLBACK_STEPS = {
    "Gemma": (
        _MARK_SPACES,
        {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
    ),
    "Llama 2": (None, _METASPACE | {"prepend_scheme": "first"}),
    "Llama 2, legacy": (None, _METASPACE | {"prepend_scheme": "always"}),
    "Llama 2, own file": (
        {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE_MARK}, _MARK_SPACES]},
        None,
    ),
}
_REFUSED_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


def objection(pipeline: dict[str, Any]) -> str | None:
    """Why gigatoken may not run a parsed tokenizer.json, or None if it may."""
    model = pipeline["model"]
    if model["type"] != "BPE":
        return f"its model is not BPE but {model['type']}"
    for option in _REFUSED_BPE_OPTIONS:
        if model.get(option):
            return f"its BPE has the option {option}"
    if _added_tokens_are_ambiguous(pipeline["added_tokens"]):
        return "its added tokens are not on the allow-list"
    if model.get("byte_fallback"):
        return _byte_fallback_objection(pipeline)
    return _byte_level_objection(pipeline)


def _byte_level_objection(pipeline: dict[str, Any]) -> str | None:
    if pipeline["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return "its normalizer is not on the allow-list"
    if not _known_pre_tokenizer(pipeline["pre_tokenizer"] or {}):
        return "its pre-tokenizer is not on the allow-list"
    return None


def _byte_fallback_objection(pipeline: dict[str, Any]) -> str | None:
    if pipeline["model"].get("ignore_merges"):
        return "its BPE has the options byte_fallback and ignore_merges"
    if (pipeline["normalizer"], pipeline["pre_tokenizer"]) not in _BYTE_FALLBACK_STEPS.values():
        return "its normalizer and pre-tokenizer are not on the allow-list"
    if pipeline["normalizer"] and any(token["normalized"] for token in pipeline["added_tokens"]):
        return "its normalizer applies to added tokens too"
    return None


def _known_pre_tokenizer(step: Step) -> bool:
    def byte_level(step: Step, use_regex: bool) -> bool:
        return step.get("type") == "ByteLevel" and not step["add_prefix_space"] and step["use_regex"] == use_regex

    steps = step.get("pretokenizers", [])
    return byte_level(step, True) or (steps[:-1] in SPLITS.values() and byte_level(steps[-1], False))


def _added_tokens_are_ambiguous(added: list[dict[str, Any]]) -> bool:
    """Whether matching depends on word borders, or a control token that stays text could hide another added token."""
    controls = [token["content"] for token in added if token["special"]]
    tails = {control[at:] for control in controls for at in range(len(control))}
    listed = "\0".join(controls)
    others = [token["content"] for token in added if not token["special"]]
    overlap = any(text in listed or any(text[:end] in tails for end in range(1, len(text))) for text in others)
    return overlap or any(token["single_word"] for token in added)
