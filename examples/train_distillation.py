"""Train a student on a teacher's stored top k, from configs/distillation.yaml. It runs under torchrun too.

python examples/train_distillation.py out/distillation out/student
"""

import argparse
import os

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor
from transformers import AutoModelForCausalLM

from train_io import Loader

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


def divergence(logits: Tensor, teacher_logits: Tensor, teacher_ids: Tensor) -> Tensor:
    """For each token: how far the student is from the teacher, whose k likeliest tokens stand for all."""
    teacher = teacher_logits.float().log_softmax(-1)
    student = logits.log_softmax(-1).gather(-1, teacher_ids)
    return (teacher.exp() * (teacher - student)).sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for the model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one with the teacher's tokenizer")
    parser.add_argument("--apart", action="store_true", help="if the teacher had position_ids")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not USES_GPUS)
    fields = ["input_ids", "targets", "teacher_logits", "teacher_ids", *(["position_ids"] if options.apart else [])]
    loader = Loader(options.url, options.batch_size, fields=fields, device=accelerator.device)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    student, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=options.learning_rate))

    for epoch in range(1, options.epochs + 1):
        total = torch.zeros((), device=accelerator.device)
        for batch in loader:
            is_learnt = batch.pop("targets") != -100  # Not on padding, prompts and filler.
            teacher = batch.pop("teacher_logits"), batch.pop("teacher_ids")
            tokens = accelerator.reduce(is_learnt.sum(), "sum").clamp(min=1)
            share = divergence(student(**batch).logits, *teacher)[is_learnt].sum() / tokens
            accelerator.backward(share * accelerator.num_processes)
            optimizer.step()
            optimizer.zero_grad()
            total += share.detach()
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(total, 'sum') / len(loader):.3f}")

    if accelerator.is_main_process:
        model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
    PartialState().destroy_process_group()  # Only once DDP's model is freed, or gloo can hang.
