"""Accelerate on a Loader: torchrun --nproc-per-node 2 examples/train_accelerate.py URL OUT [CHECKPOINT]"""

import os
import sys

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

from train_io import Loader

EPOCHS = 2
USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


def train(url: str, output: str, checkpoint: str | None = None, *, vocabulary: int = 50257) -> None:
    accelerator = Accelerator(cpu=not USES_GPUS)
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    # Neither is prepared. The loader is split by rank already, and so `len(loader)` counts steps. A prepared scheduler
    # would take a step for each process, and end early.
    loader = Loader(url, batch_size=4, device=accelerator.device)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=EPOCHS * len(loader))
    accelerator.register_for_checkpointing(loader, scheduler)
    if checkpoint:
        accelerator.load_state(checkpoint)

    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            # A mean over the labels of all ranks, as some have fewer than others.
            labels = accelerator.reduce((batch["labels"][:, 1:] != -100).sum(), "sum").clamp(min=1)
            accelerator.backward(model(**batch, num_items_in_batch=labels).loss * accelerator.num_processes)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step = scheduler.last_epoch
            if step % 2 == 0:
                accelerator.save_state(f"{output}/checkpoint-{step}")


if __name__ == "__main__":
    train(*sys.argv[1:4])
