"""Tune a model by DPO with Accelerate, on the shards of configs/preferences.yaml. It runs under torchrun too.

python examples/train_dpo.py out/preferences out/dpo

The reference is a frozen copy of --model. After each epoch it prints the share of validation pairs in which the model
has moved towards the chosen answer. It does not resume: train_accelerate.py shows how.
"""

import argparse
import copy
import os

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from train_io import Loader

CHOSEN = ["input_ids", "attention_mask", "labels"]
REJECTED = ["rejected", "rejected_attention_mask", "rejected_labels"]
USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


def log_probability(model: nn.Module, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
    """Of each row's answer. Its prompt and padding have the label -100, and add nothing."""
    logits = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits[:, :-1]
    losses = functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(labels), -1).sum(1)


def preference(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """For each row, the log of how much likelier the chosen answer is than the rejected one."""
    chosen, rejected = (log_probability(model, *(batch[name] for name in side)) for side in (CHOSEN, REJECTED))
    return chosen - rejected


def margins(policy: nn.Module, reference: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """How far the policy has moved towards each chosen answer. Filler is left out, as its loss would be log 2."""
    with torch.no_grad():
        before = preference(reference, batch)
    return (preference(policy, batch) - before)[batch["valid"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for the model")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with the recipe's tokenizer"
    )
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="pairs of each rank")
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--beta", type=float, default=0.1, help="higher keeps the policy nearer to the reference")
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not USES_GPUS)
    settings = {"fields": [*CHOSEN, *REJECTED, "valid"], "device": accelerator.device}
    train = Loader(options.url, options.batch_size, **settings)
    validation = Loader(options.url, options.batch_size, split="validation", **settings)
    # It stays in eval mode: with dropout, it would differ from the reference before it has learnt anything.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(accelerator.device).eval()
    reference = copy.deepcopy(model)
    policy, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=options.learning_rate))

    for epoch in range(1, options.epochs + 1):
        for step, batch in enumerate(train):
            # A mean over the pairs of all ranks, as some have few or none on an epoch's last steps.
            pairs = accelerator.reduce(batch["valid"].sum(), "sum")
            share = -functional.logsigmoid(options.beta * margins(policy, reference, batch)).sum() / pairs
            accelerator.backward(share * accelerator.num_processes)
            accelerator.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 100 == 0:
                accelerator.print(f"epoch {epoch}, step {step}: loss {accelerator.reduce(share.detach(), 'sum'):.3f}")

        with torch.no_grad():
            right = sum((margins(model, reference, batch) > 0).sum() for batch in validation)
        accuracy = accelerator.reduce(right, "sum") / validation.epoch_rows
        accelerator.print(f"epoch {epoch}: validation accuracy {accuracy:.3f}")

    if accelerator.is_main_process:
        model.save_pretrained(options.output)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(options.output)


if __name__ == "__main__":
    main()
    PartialState().destroy_process_group()  # Only once DDP's model is freed, or gloo can hang.
