"""Hugging Face Trainer on a Loader: torchrun --nproc-per-node 2 examples/train_hf_trainer.py URL OUT [CHECKPOINT]"""

import sys
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

from train_io import Loader


class LoaderState(TrainerCallback, ExportableState):
    """Keeps the loader's place in each checkpoint's trainer_state.json."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def state(self) -> dict[str, Any]:
        return {"loader": self.loader.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step:
            self.loader.load_state_dict(state.stateful_callbacks["LoaderState"]["loader"])


class LoaderTrainer(Trainer):
    """Trainer would otherwise shard the loader a second time, and skip batches again when it resumes."""

    def __init__(self, loader: Loader, **settings: Any) -> None:
        super().__init__(train_dataset=loader, **settings)
        self.add_callback(LoaderState(loader))

    def get_train_dataloader(self) -> Loader:
        return self.train_dataset

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader


def train(url: str, output: str, checkpoint: str | None = None, *, vocabulary: int = 50257) -> None:
    arguments = TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=2,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    loader = Loader(
        url,
        arguments.train_batch_size,
        global_batch_size=arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size,
        fields=["input_ids", "attention_mask", "labels"],
    )
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    LoaderTrainer(loader, model=LlamaForCausalLM(config), args=arguments).train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    train(*sys.argv[1:4])
