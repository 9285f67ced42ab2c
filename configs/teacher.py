"""The function of distillation.yaml."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def top_k(device: torch.device, model: str, k: int) -> Callable[[dict[str, Any]], dict[str, torch.Tensor]]:
    teacher = AutoModelForCausalLM.from_pretrained(model).to(device)

    def run(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        # As log-probabilities, since GPT-2's logits lie near -100, where half precision keeps only sixteenths.
        best = teacher(**batch).logits.float().log_softmax(-1).topk(k)
        return {"logits": best.values.half(), "ids": best.indices.int()}

    return run
