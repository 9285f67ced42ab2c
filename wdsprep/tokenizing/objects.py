"""A tokenizer that is given as an object. It decides the ids as it is now, with any change since its loading."""

import contextlib
from typing import Any

from msgspec.structs import asdict, replace

from wdsprep.errors import RecipeError
from wdsprep.tokenizing.pipeline_json import outline
from wdsprep.tokenizing.resolve import ResolvedTokenizer, cached_resolution, inspect_tokenizer, with_fingerprint
from wdsprep.tokenizing.saved_files import load_files, with_generic_class

_STEPS = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor")
_NOT_COMPARED = ("fingerprint", "json", "saved_files", "decoder_json")


def resolve_object(tokenizer: Any, name: str) -> ResolvedTokenizer:
    """`name` is for messages and the manifest."""
    _require_transformers_own(tokenizer)
    own = inspect_tokenizer(tokenizer, name)
    resolved = cached_resolution(f"object {own.fingerprint}", lambda: _with_faithful_files(own, name))
    return replace(resolved, name=name, is_object=True)


def _require_transformers_own(tokenizer: Any) -> None:
    from transformers import PreTrainedTokenizerBase

    kind = type(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise RecipeError(
            f"tokenizer is a {kind.__name__}, and must be a name or a tokenizer of transformers. Of a processor, give "
            "its .tokenizer. Wrap one of tokenizers as PreTrainedTokenizerFast(tokenizer_object=..., eos_token=...)."
        )
    if not kind.__module__.startswith("transformers."):
        raise RecipeError(
            f"tokenizer is a {kind.__name__}, whose code a dataset cannot keep. Give a class of transformers itself, "
            "such as PreTrainedTokenizerFast, and change the texts with a map."
        )


def _with_faithful_files(own: ResolvedTokenizer, name: str) -> ResolvedTokenizer:
    """Those from which AutoTokenizer loads this very tokenizer, as the dataset's users will."""
    for files in (own.saved_files, with_generic_class(own.saved_files)):
        candidate = replace(own, saved_files=files)
        with contextlib.suppress(Exception):  # transformers raises a dozen kinds.
            if _behaviour(inspect_tokenizer(load_files(candidate.files), name)) == _behaviour(own):
                return with_fingerprint(candidate)
    raise RecipeError(
        f"the tokenizer {name} has been changed in a way that save_pretrained does not keep, so the dataset could not "
        "keep it either. Give those settings to from_pretrained instead."
    )


def _behaviour(resolved: ResolvedTokenizer) -> list[Any]:
    """Without a Unigram model's scores, which a file does not give back exactly."""
    pipeline = outline(resolved.json) if resolved.json else {}
    traits = {key: value for key, value in asdict(resolved).items() if key not in _NOT_COMPARED}
    return [traits, [pipeline.get(step) for step in _STEPS]]
