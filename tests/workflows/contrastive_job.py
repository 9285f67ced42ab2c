"""Under torchrun on two ranks: the example's loss and gradients are those of one process with only the real rows."""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from tests.train_io.helpers import load_example

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for counts in [(3, 3), (3, 2), (1, 0)]:
        vectors = torch.randn(2, sum(counts), 4, requires_grad=True)
        logits, matches = vectors[0] @ vectors[1].T, torch.arange(sum(counts))
        expected = (cross_entropy(logits, matches) + cross_entropy(logits.T, matches)) / 2
        (expected_gradients,) = torch.autograd.grad(expected, vectors)

        own = vectors.split(counts, 1)[dist.get_rank()]
        is_filler = own.shape[1] == 0
        images, texts = vectors[:, :1] if is_filler else own
        valid = torch.full([len(images)], not is_filler)
        loss, rows = load_example("train_contrastive").contrastive_loss(images, texts, valid)
        (loss / rows).backward()
        mean = loss.detach() / rows
        dist.all_reduce(mean)
        dist.all_reduce(vectors.grad)
        torch.testing.assert_close(mean, expected)
        torch.testing.assert_close(vectors.grad, expected_gradients)
    dist.destroy_process_group()
