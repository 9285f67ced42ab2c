"""Learn an image's CLIP vector from its caption's, on the rows of configs/matching_pairs.yaml.

python examples/train_prior.py out/matching_pairs out/prior.pt

It asks only for the two vectors, so no image is read.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

from train_io import Loader

TEXT, IMAGE = "clip_embedding", "image_embedding"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a file for the weights")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=256)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = Loader(options.url, options.batch_size, fields=[TEXT, IMAGE], device=device)
    width = next(iter(loader))[TEXT].shape[1]  # A peek, which the first epoch gives again.
    torch.manual_seed(0)
    prior = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    optimizer = torch.optim.AdamW(prior.to(device).parameters(), lr=1e-3)
    for epoch in range(1, options.epochs + 1):
        total = torch.zeros((), device=device)
        for batch in loader:
            losses = 1 - functional.cosine_similarity(prior(batch[TEXT].float()), batch[IMAGE].float())
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            total += losses.detach().sum()
        print(f"epoch {epoch}: loss {total / loader.epoch_rows:.3f}")
    torch.save(prior.state_dict(), options.output)


if __name__ == "__main__":
    main()
