"""Train small image and text towers with CLIP's loss, on the shards of configs/image_captions.yaml.

torchrun --standalone --nproc-per-node 2 examples/train_contrastive.py out/image_captions out/towers.pt

Put your own model in place of `Towers`. Each rank scores its rows against those of all ranks, and gradients flow back
through the gather, so the loss and the gradients are those of one process with the whole batch. Filler is never a
negative. It saves the weights after each epoch, and does not resume: train_ddp.py shows how.
"""

import argparse
import functools
import io
import itertools
import math
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # The optimizer would import it after the process group starts, and keep that alive.
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from train_io import Loader

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


def decode_and_crop(row: dict[str, Any], side: int, augment: bool) -> dict[str, Any]:
    """Replaces `photo` by the `pixels` of a square. The loader seeds `random` for each row."""
    image = Image.open(io.BytesIO(row.pop("photo")))
    image = ImageOps.exif_transpose(image).convert("RGB")
    crop = min(image.size) * (random.uniform(0.8, 1) if augment else 1)
    left, top = ((size - crop) * (random.random() if augment else 0.5) for size in image.size)
    square = image.resize((side, side), Image.Resampling.BICUBIC, (left, top, left + crop, top + crop))
    return row | {"pixels": np.array(square)}  # Still bytes, a quarter of what floats would take to hand over.


class Towers(nn.Module):
    """Each row's vectors depend on that row alone. A batch norm would let filler change the others."""

    def __init__(self, vocabulary: int, width: int = 64) -> None:
        super().__init__()
        self.image = nn.Sequential()
        for before, after in itertools.pairwise([3, width // 4, width // 2, width]):
            self.image.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.GELU()])
        self.image.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, width)])
        self.tokens = nn.Embedding(vocabulary, width)
        self.text = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, pixels: Tensor, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors for images and for texts, whose products are the logits."""
        images = self.image(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        texts = self.text((self.tokens(input_ids) * attention_mask[..., None]).sum(1))
        return functional.normalize(images) * self.log_scale.exp().clamp(max=100), functional.normalize(texts)


class AllGather(torch.autograd.Function):
    """The tensors of all ranks, stacked. Each rank gets back the gradients that all ranks have for its own."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, own)
        return torch.stack(everyones)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> Tensor:
        summed = gradients.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed[dist.get_rank()]


def contrastive_loss(images: Tensor, texts: Tensor, valid: Tensor) -> tuple[Tensor, int]:
    """The loss summed over this rank's real rows, against the real rows of all ranks; and the count of those."""
    # Filler copies a real row, so as a negative it would punish a right match.
    own = torch.stack([images, texts], 1)[valid]
    counts = AllGather.apply(torch.tensor(len(own), device=own.device)).tolist()
    # On an epoch's last steps the counts differ, and a gather needs one shape.
    gathered = AllGather.apply(functional.pad(own, (0, 0, 0, 0, 0, max(counts) - len(own))))
    all_images, all_texts = torch.cat([rows[:count] for rows, count in zip(gathered, counts, strict=True)]).unbind(1)

    own_images, own_texts = own.unbind(1)
    matches = sum(counts[: dist.get_rank()]) + torch.arange(len(own), device=own.device)
    image_to_text = functional.cross_entropy(own_images @ all_texts.T, matches, reduction="sum")
    text_to_image = functional.cross_entropy(own_texts @ all_images.T, matches, reduction="sum")
    return (image_to_text + text_to_image) / 2, sum(counts)


def run_epoch(model: nn.Module, loader: Loader, optimizer: torch.optim.Optimizer | None = None) -> Tensor:
    """The mean loss of an epoch's rows. It trains if it has an optimizer."""
    losses = []
    for batch in loader:
        valid = batch.pop("valid")
        loss, rows = contrastive_loss(*model(**batch), valid)
        losses.append(loss.detach())
        if optimizer:
            (loss * dist.get_world_size() / rows).backward()  # DDP divides gradients by the number of ranks.
            optimizer.step()
            optimizer.zero_grad()
    total = torch.stack(losses).sum()
    dist.all_reduce(total)
    return total / loader.epoch_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", type=Path, help="a file for the weights")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=128, help="of each rank")
    parser.add_argument("--side", type=int, default=224, help="of the crops, in pixels")
    parser.add_argument("--workers", type=int, default=4, help="processes that decode, for each rank")
    parser.add_argument("--vocabulary", type=int, default=49408, help="above the highest id; the default is CLIP's")
    options = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if USES_GPUS else "cpu")
    if USES_GPUS:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if USES_GPUS else "gloo")
    train, validation = (
        Loader(
            options.url,
            options.batch_size,
            split=split,
            shuffle=split == "train",
            fields=["photo", "input_ids", "attention_mask", "valid"],
            sample_transform=functools.partial(decode_and_crop, side=options.side, augment=split == "train"),
            num_workers=options.workers,
            device=device,
        )
        for split in ("train", "validation")
    )

    torch.manual_seed(0)
    model = Towers(options.vocabulary).to(device)
    parallel, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(1, options.epochs + 1):
        loss = run_epoch(parallel, train, optimizer)
        with torch.no_grad():
            validation_loss = run_epoch(model, validation)
        if train.rank == 0:
            print(f"epoch {epoch}: loss {loss:.3f}, validation loss {validation_loss:.3f}", flush=True)
            options.output.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), options.output)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # Only once DDP's model is freed, or gloo can hang.
