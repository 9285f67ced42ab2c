"""The functions of text_to_image.yaml. Models are imported where they load, since workers need only the first one."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

BUCKETS = [(256, 256), (320, 192), (192, 320)]  # Widths and heights.
Batch = dict[str, Any]


def fit_to_bucket(row: dict[str, Any]) -> dict[str, Any]:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(row["jpg"]))).convert("RGB")
    distances = [abs(math.log(image.width / image.height * height / width)) for width, height in BUCKETS]
    bucket = distances.index(min(distances))
    return {"pixels": np.asarray(ImageOps.fit(image, BUCKETS[bucket])), "bucket": bucket}


def image_encoder(device: torch.device, model: str) -> Callable[[Batch], dict[str, torch.Tensor]]:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(model).to(device)

    def run(batch: Batch) -> dict[str, torch.Tensor]:
        pixels = batch["pixels"].permute(0, 3, 1, 2) / 127.5 - 1  # A batch's rows have one shape.
        latents = vae.encode(pixels).latent_dist.mode() * vae.config.scaling_factor
        return {"latent": latents.bfloat16(), "bucket": batch["bucket"]}

    return run


def text_encoder(device: torch.device, model: str, max_tokens: int) -> Callable[[Batch], list[torch.Tensor]]:
    from transformers import AutoTokenizer, T5EncoderModel

    tokenizer, encoder = AutoTokenizer.from_pretrained(model), T5EncoderModel.from_pretrained(model).to(device)

    def run(batch: Batch) -> list[torch.Tensor]:
        captions = [caption.decode() for caption in batch["txt"]]
        tokens = tokenizer(captions, padding=True, truncation=True, max_length=max_tokens, return_tensors="pt")
        lengths = tokens.attention_mask.sum(1).tolist()
        states = encoder(**tokens.to(device)).last_hidden_state.bfloat16()
        return [row[:length] for row, length in zip(states, lengths, strict=True)]

    return run
