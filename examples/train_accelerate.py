"""Accelerate on a Loader: torchrun --nproc-per-node 2 examples/train_accelerate.py URL OUT [CHECKPOINT]"""

import sys

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

from train_io import Loader


def train(url: str, output: str, checkpoint: str | None = None, *, vocabulary: int = 50257) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    # The loader is split by rank already, so it needs no `prepare`.
    loader = Loader(url, batch_size=4, fields=["input_ids", "attention_mask", "labels"], device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    if checkpoint:
        accelerator.load_state(checkpoint)

    for _ in range(loader.epoch, 2):
        for batch in loader:
            # A mean over the labels of all ranks, as some have few or none on an epoch's last step.
            labels = accelerator.reduce((batch["labels"][:, 1:] != -100).sum(), "sum").clamp(min=1)
            accelerator.backward(model(**batch, num_items_in_batch=labels).loss * accelerator.num_processes)
            optimizer.step()
            optimizer.zero_grad()
            step = int(next(iter(optimizer.state.values()))["step"])
            if step % 2 == 0:
                accelerator.save_state(f"{output}/checkpoint-{step}")


if __name__ == "__main__":
    train(*sys.argv[1:4])
