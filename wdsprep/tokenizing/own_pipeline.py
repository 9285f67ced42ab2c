"""A model's own tokenizer.json. For some classes of tokenizer, AutoTokenizer takes its vocabulary and not its steps."""

import json
import os
from pathlib import Path
from typing import Any

_FILE = "tokenizer.json"
_NO_MODEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
_MODEL_OPTIONS = ("byte_fallback", "ignore_merges")


def differing_own_json(name: str, revision: str | None, built: dict[str, Any]) -> str | None:
    """The model's file, if it has one whose steps from text to ids are not those of the pipeline `built`."""
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    # AutoTokenizer has just fetched it, if it exists.
    path = os.path.join(name, _FILE) if os.path.isabs(name) else try_to_load_from_cache(name, _FILE, revision=revision)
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
    from tokenizers import Tokenizer

    steps = {key: pipeline.get(key) for key in ("normalizer", "pre_tokenizer")}
    respelled = json.loads(Tokenizer.from_str(json.dumps(steps | {"model": _NO_MODEL})).to_str())
    options = [bool(pipeline["model"].get(key)) for key in _MODEL_OPTIONS]
    return [options, *(_flattened(respelled[key]) for key in steps)]


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        steps = step.get("normalizers", []) + step.get("pretokenizers", [])
        return [inner for each in steps for inner in _flattened(each)]
    return [step | {"trim_offsets": None}]  # That option changes no id.
