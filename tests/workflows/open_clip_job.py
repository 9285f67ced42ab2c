"""Takes open_clip's flags, runs its data code for an epoch, and saves each sample's grey and caption in read.json."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import torch


def allow_torchvision_without_its_kernels():
    """Its usual wheel is built for CUDA. Beside a CPU build of torch, its import fails for two unused operators."""
    (folder,) = importlib.util.find_spec("torchvision").submodule_search_locations
    try:
        torch.ops.load_library(Path(folder, "_C.so"))
    except OSError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def main():
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip.tokenizer import SimpleTokenizer
    from open_clip_train.data import get_data
    from open_clip_train.params import parse_args

    arguments, tokenizer = parse_args(sys.argv[1:]), SimpleTokenizer()
    arguments.world_size = 1  # Its own main sets this from the process group.
    data = get_data(arguments, (np.array, np.array), CLIP_TRAITS, tokenizer=tokenizer)
    read = {"epoch_samples": data["train"].dataloader.num_samples}
    for split, each in data.items():
        read[split] = [
            (int(image[0, 0, 0]), tokenizer.decode(ids[ids > 0][1:-1].tolist()).replace(" ", ""))
            for batch in each.dataloader
            for image, ids in zip(batch["image"], batch["text"], strict=True)
        ]
    Path("read.json").write_text(json.dumps(read))


allow_torchvision_without_its_kernels()  # Also in workers that import this file anew.
if __name__ == "__main__":
    main()
