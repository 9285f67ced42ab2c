"""Refuse a transformers model that would not keep apart the documents of a batch whose positions restart."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

# Each carries a state from token to token, and so from one document into the next.
_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}


def require_documents_apart(model: Any, batch: Mapping[str, Any]) -> None:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # Within PEFT's wrapper.
    if not isinstance(model, PreTrainedModel):
        return
    is_flat = "cu_seq_lens_q" in batch
    if reason := _why_restarts_are_ignored(model, is_flat):
        raise ValueError(
            f"{type(model).__name__} {reason}, so the documents of a row would see each other. Write the dataset with "
            "the mode ragged, and do not flatten it. If that is meant, or the model's kernels keep them apart, give "
            "the Loader attend_across=True."
        )
    attention = model.config._attn_implementation or ""
    if "flash" in attention and not is_flat and len(batch["position_ids"]) > 1:
        raise ValueError(
            f"{attention} keeps packed documents apart only in a batch of one row. Give the Loader flatten=True."
        )


def is_causal(model: PreTrainedModel) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def _why_restarts_are_ignored(model: PreTrainedModel, is_flat: bool) -> str | None:
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if recurrent := sorted(_RECURRENT_LAYERS.intersection(layers)):
        return f"has layers of the type {recurrent[0]}"
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "takes no position_ids"
    if not is_flat and not is_causal(model):
        return "is no causal language model"
    return None
