"""Lightning on a Loader: torchrun --nproc-per-node 2 examples/train_lightning.py URL OUT [CHECKPOINT]"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import LlamaConfig, LlamaForCausalLM

from train_io import Loader

PROCESSES = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
USES_GPUS = torch.cuda.device_count() >= PROCESSES  # Each process needs its own.


class LanguageModel(lightning.LightningModule):
    def __init__(self, url: str, vocabulary: int) -> None:
        super().__init__()
        self.url = url
        config = LlamaConfig(
            vocab_size=vocabulary, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
        )
        self.model = LlamaForCausalLM(config)

    def train_dataloader(self) -> Loader:
        # Built here, where the process group exists. Lightning saves and restores its state by itself.
        return Loader(self.url, batch_size=4)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # A mean over the labels of all ranks, as some have fewer than others.
        labels = self.all_gather((batch["labels"][:, 1:] != -100).sum()).sum().clamp(min=1)
        return self.model(**batch, num_items_in_batch=labels).loss * self.trainer.world_size

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(url: str, output: str, checkpoint: str | None = None, *, vocabulary: int = 50257) -> None:
    saver = ModelCheckpoint(
        output, "checkpoint-{step}", every_n_train_steps=2, save_top_k=-1, auto_insert_metric_name=False
    )
    hardware = "gpu" if USES_GPUS else "cpu"
    trainer = lightning.Trainer(max_epochs=2, accelerator=hardware, devices=PROCESSES, callbacks=[saver], logger=False)
    trainer.fit(LanguageModel(url, vocabulary), ckpt_path=checkpoint)


if __name__ == "__main__":
    train(*sys.argv[1:4])
