"""Reading a tokenizer.json, and comparing a model's own with the pipeline that AutoTokenizer builds.

With 200,000 tokens, the plain ways to read one take longer than tokenizing 100 MB.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

import msgspec

from wdsprep.tokenizing.saved_files import PIPELINE_FILE

Step = dict[str, Any]  # A normalizer or a pre-tokenizer.
_sections = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_LONG_PARTS = ("vocab", "merges")
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
_STEP_KEYS = ("normalizer", "pre_tokenizer")
_MODEL_OPTIONS = ("byte_fallback", "ignore_merges")
SPACE_MARK = "▁"  # How a vocabulary that is not byte-level spells a space.


@functools.lru_cache(maxsize=1)
def _raw_sections(text: str) -> tuple[dict[str, msgspec.Raw], dict[str, msgspec.Raw]]:
    """All but the model, and the model's own. Loading a tokenizer asks three times."""
    content = _sections(text)
    return content, _sections(content.pop("model"))


def outline(text: str) -> dict[str, Any]:
    """Parsed, but for the model's vocab and merges. Those stay JSON, which msgspec can parse or write out again."""
    content, model = _raw_sections(text)
    options = {key: msgspec.json.decode(raw) for key, raw in model.items() if key not in _LONG_PARTS}
    return {key: msgspec.json.decode(raw) for key, raw in content.items()} | {"model": model | options}


def matched_tokens(pipeline: dict[str, Any], parse_specials: bool) -> list[dict[str, Any]]:
    """The added tokens that a text can spell out."""
    return [token for token in pipeline["added_tokens"] if parse_specials or not token["special"]]


def stripping_ids(added_tokens: list[dict[str, Any]]) -> list[int]:
    """Of those that take the white space beside them."""
    return [token["id"] for token in added_tokens if token["lstrip"] or token["rstrip"]]


def decoder_json(vocabulary: dict[str, int]) -> str:
    """A tokenizer.json that only decodes. SentencePiece's tokens are joined to text, and any others by spaces."""
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.WordLevel(vocabulary))
    if any(token.startswith(SPACE_MARK) for token in vocabulary):
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.to_str()


def load_tokenizer(text: str) -> Any:
    """The tokenizer that `to_str` was called on.

    `Tokenizer.from_str` reads a Unigram model's scores inexactly, which changes ids, and is slower for BPE.
    """
    from tokenizers import AddedToken, Tokenizer, models

    pipeline = outline(text)
    options = {key: value for key, value in pipeline["model"].items() if value is not None}
    kind = options.pop("type")
    model: models.Model
    if kind == "BPE":
        vocabulary = msgspec.json.decode(options.pop("vocab"))
        merges = msgspec.json.decode(options.pop("merges"), type=list[tuple[str, str]])
        model = models.BPE(vocabulary, merges, **options)
    elif kind == "Unigram":
        model = models.Unigram(msgspec.json.decode(options.pop("vocab"), type=list[tuple[str, float]]), **options)
    else:
        return Tokenizer.from_str(text)
    tokenizer = Tokenizer.from_str(msgspec.json.encode(pipeline | {"model": _NO_MODEL, "added_tokens": []}).decode())
    tokenizer.model = model
    # They come last, since their ids follow from the model's.
    added = pipeline["added_tokens"]
    tokenizer.add_tokens([AddedToken(**{key: token[key] for key in token if key != "id"}) for token in added])
    ids_are_kept = all(tokenizer.token_to_id(token["content"]) == token["id"] for token in added)
    if not ids_are_kept:
        tokenizer = Tokenizer.from_str(text)
        tokenizer.model = model
    return tokenizer


def differing_own_json(name: str, revision: str | None, built: dict[str, Any]) -> str | None:
    """The model's file, if it has one whose steps from text to ids are not those of the pipeline `built`.

    For some classes of tokenizer, AutoTokenizer takes the file's vocabulary and not its steps.
    """
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    # AutoTokenizer has just fetched it, if it exists.
    path = (
        os.path.join(name, PIPELINE_FILE)
        if os.path.isabs(name)
        else try_to_load_from_cache(name, PIPELINE_FILE, revision=revision)
    )
    if not isinstance(path, str):
        return None
    try:
        own = json.loads(Path(path).read_bytes())
        if _steps(own) == _steps(built):
            return None
        return Tokenizer.from_str(json.dumps(own | {"padding": None, "truncation": None})).to_str()
    except Exception:  # There is none, or none that anyone can use.
        return None


def _steps(pipeline: dict[str, Any]) -> list[Any]:
    """As the library spells them today. Old files leave out defaults, and loading the vocabulary would take seconds."""
    respelled = json.loads(without_vocabulary(pipeline).to_str())
    options = [bool(pipeline["model"].get(key)) for key in _MODEL_OPTIONS]
    return [options, *(flattened(respelled[key]) for key in _STEP_KEYS)]


def without_vocabulary(pipeline: dict[str, Any]) -> Any:
    """A tokenizer that has only its normalizer and pre-tokenizer."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps({key: pipeline.get(key) for key in _STEP_KEYS} | {"model": _NO_MODEL}))


def flattened(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        steps = step.get("normalizers", []) + step.get("pretokenizers", [])
        return [inner for each in steps for inner in flattened(each)]
    return [step | {"trim_offsets": None}]  # That option changes no id.
