"""Train a small GPT to write a row's tokens from its CLIP embedding, on the shards of configs/clip_translation.yaml.

python examples/train_clip_conditioned.py out/clip_translation
"""

import argparse
import itertools

import torch
from torch import Tensor, nn

from train_io import Loader


class ConditionedGpt(nn.Module):
    """The projected embedding takes the first position, so position i predicts token i and labels need no shift."""

    def __init__(self, vocab_size: int, length: int, embedding_width: int, width: int = 64) -> None:
        super().__init__()
        self.condition = nn.Sequential(nn.LayerNorm(embedding_width), nn.Linear(embedding_width, width))
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, clip_embedding: Tensor, input_ids: Tensor, labels: Tensor) -> Tensor:
        learned = labels != -100
        length = int(learned.any(0).nonzero().max()) + 1  # Columns that hold only padding change nothing.
        inputs = torch.cat(
            [self.condition(clip_embedding.float())[:, None], self.tokens(input_ids[:, : length - 1])], 1
        )
        causal = nn.Transformer.generate_square_subsequent_mask(length, inputs.device)
        states = self.layers(inputs + self.positions[:length], causal, is_causal=True)
        return nn.functional.cross_entropy(self.head(states[learned[:, :length]]), labels[learned])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--vocab-size", type=int, default=50256, help="the recipe's filter.vocab_size")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = Loader(options.url, batch_size=16, fields=["clip_embedding", "input_ids", "labels"], device=device)
    first = next(iter(loader))
    model = ConditionedGpt(options.vocab_size, first["input_ids"].shape[1], first["clip_embedding"].shape[1]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step, batch in enumerate(itertools.islice(loader.forever(), options.steps)):
        loss = model(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # A model that uses the embedding does worse with another row's.
    with torch.no_grad():
        own, other = model(**first), model(**first | {"clip_embedding": first["clip_embedding"].roll(1, 0)})
    print(f"loss with each row's own embedding {own:.3f}, with another row's {other:.3f}")


if __name__ == "__main__":
    main()
