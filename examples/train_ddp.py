"""Train a small GPT on a dataset from `wdsprep write`, on GPUs if each process can have one, and else on CPUs.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py out/demo --checkpoint out/demo.pt

Run it again, on any number of processes that divides the global batch, and it goes on from the checkpoint.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # The optimizer would import it after the process group starts, and keep that alive.
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from train_io import Loader

IGNORED = -100
USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 32, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, input_ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The loss summed over the targets."""
        length = input_ids.shape[1]
        hidden = self.tokens(input_ids) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, input_ids.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.norm(hidden) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> float:
    # Ranks may hold different numbers of targets, as on an epoch's short last steps. So that each counts the same,
    # divide by the count over all ranks, and undo DDP's averaging of gradients.
    loss = model(**batch)
    totals = torch.stack([loss.detach(), (batch["targets"] != IGNORED).sum()])
    dist.all_reduce(totals)
    targets = totals[1].clamp(min=1)
    optimizer.zero_grad()
    (loss * dist.get_world_size() / targets).backward()
    optimizer.step()
    return float(totals[0] / targets)


def save(path: Path, checkpoint: dict[str, Any]) -> None:
    """Through a second name, so that a kill leaves the previous checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    torch.save(checkpoint, draft)
    draft.replace(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the dataset: a folder, or s3://...")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--global-batch-size", type=int, default=6)
    parser.add_argument("--vocabulary", type=int, default=50257, help="above the highest id; the default is GPT-2's")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--every", type=int, default=10, help="steps between printing the mean loss and saving")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if USES_GPUS else "cpu")
    if USES_GPUS:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if USES_GPUS else "gloo")
    batch_size, odd_rows = divmod(arguments.global_batch_size, dist.get_world_size())
    if odd_rows:
        raise SystemExit(f"Give a --global-batch-size that is a multiple of the {dist.get_world_size()} processes.")
    loader = Loader(arguments.url, batch_size, fields=["input_ids", "targets"], device=device)
    if loader.manifest.sequence is None:
        raise SystemExit("The dataset has no sequence of tokens. Give one that `wdsprep write` made.")

    torch.manual_seed(0)
    model = GPT(arguments.vocabulary, loader.manifest.sequence.length).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-6)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": loader}
    done = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        checkpoint = torch.load(arguments.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]
        if loader.rank == 0:
            print(f"resuming after step {done}", flush=True)

    parallel, losses = DistributedDataParallel(model), []
    for step, batch in zip(range(done + 1, arguments.steps + 1), loader.forever(), strict=False):
        losses.append(train_step(parallel, optimizer, batch))
        if step % arguments.every == 0 or step in (1, arguments.steps):
            if loader.rank == 0 and arguments.checkpoint:
                save(arguments.checkpoint, {name: part.state_dict() for name, part in parts.items()} | {"step": step})
            if loader.rank == 0:
                print(f"step {step:4}  loss {sum(losses) / len(losses):.3f}", flush=True)
            losses.clear()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # Only once DDP's model is freed, or gloo can hang.
