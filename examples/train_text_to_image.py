"""Train a small UNet by flow matching, on the buckets of configs/text_to_image.yaml. It runs under torchrun too.

python examples/train_text_to_image.py out/unet out/bucket-*

Each step comes from one bucket, so its latents are one tensor. Neither T5, the VAE nor any image is loaded.
"""

import argparse
import os
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from diffusers import UNet2DConditionModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from train_io import Interleaved, Loader

FIELDS = ["t5", "vae_latent", "valid"]
USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


def row_losses(unet: nn.Module, batch: dict[str, Any]) -> Tensor:
    """The error in the way from noise to each latent, from a random point between them. Filler is left out."""
    latents, states = batch["vae_latent"].float(), list(batch["t5"])
    mask = pad_sequence([row.new_ones(len(row)) for row in states], batch_first=True).float()
    noise, times = torch.randn_like(latents), torch.rand(len(latents), device=latents.device)
    between = torch.lerp(noise, latents, times.view(-1, 1, 1, 1))
    text = pad_sequence(states, batch_first=True).float()
    predicted = unet(between, 1000 * times, text, encoder_attention_mask=mask).sample
    return (predicted - (latents - noise)).square().mean((1, 2, 3))[batch["valid"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="a folder for the model")
    parser.add_argument("buckets", nargs="+", help="their URLs")
    parser.add_argument("--width", type=int, default=128, help="the channels of the UNet's first block")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not USES_GPUS)
    steps = Interleaved(
        [Loader(url, options.batch_size, fields=FIELDS, device=accelerator.device) for url in options.buckets]
    )
    first = next(iter(steps))  # A peek, which the first epoch gives again.
    torch.manual_seed(accelerator.process_index)  # For the noise. DDP gives every rank the weights of the first.
    model = UNet2DConditionModel(
        in_channels=first["vae_latent"].shape[1],
        out_channels=first["vae_latent"].shape[1],
        cross_attention_dim=first["t5"][0].shape[1],
        block_out_channels=(options.width, 2 * options.width),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
    )
    unet, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=options.learning_rate))

    for epoch in range(1, options.epochs + 1):
        total = torch.zeros((), device=accelerator.device)
        for batch in steps:
            rows, losses = accelerator.reduce(batch["valid"].sum(), "sum"), row_losses(unet, batch)
            accelerator.backward(losses.sum() / rows * accelerator.num_processes)
            optimizer.step()
            optimizer.zero_grad()
            total += losses.detach().sum()
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(total, 'sum') / steps.epoch_rows:.3f}")

    if accelerator.is_main_process:
        model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
    PartialState().destroy_process_group()  # Only once DDP's model is freed, or gloo can hang.
