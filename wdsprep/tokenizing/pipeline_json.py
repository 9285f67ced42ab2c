"""Reading a tokenizer.json quickly. With 200,000 tokens, the plain ways take longer than tokenizing 100 MB."""

import functools
from typing import Any

import msgspec

_sections = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_LONG_PARTS = ("vocab", "merges")
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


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
