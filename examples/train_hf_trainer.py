"""Hugging Face Trainer on a Loader: torchrun --nproc-per-node 2 examples/train_hf_trainer.py URL OUT [CHECKPOINT]"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from train_io import Loader
from train_io.trainers import LoaderMixin

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


class LoaderTrainer(LoaderMixin, Trainer):
    """The mixin goes before Seq2SeqTrainer or TRL's SFTTrainer in the same way."""


def train(url: str, output: str, checkpoint: str | None = None, *, vocabulary: int = 50257) -> None:
    arguments = TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=2,
        use_cpu=not USES_GPUS,
        report_to="none",
    )
    step_rows = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    loader = Loader(url, arguments.train_batch_size, global_batch_size=step_rows)
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    trainer = LoaderTrainer(model=LlamaForCausalLM(config), args=arguments, train_dataset=loader)
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    train(*sys.argv[1:4])
