"""Under torchrun: an epoch of each dataset, with a collective every step. Rank 0 prints the global batches."""

import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.train_io.helpers import real_ids
from train_io import Loader

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    epochs = []
    for url in sys.argv[1:]:
        loader, steps = Loader(url, 24 // dist.get_world_size(), num_workers=dist.get_rank() % 2), []
        for batch in loader:
            # A rank that had ended early would leave this waiting, or pair it with another dataset's step.
            counts = torch.bincount(torch.tensor(real_ids(batch), dtype=torch.int64), minlength=1003)
            dist.all_reduce(counts)
            steps.append(torch.repeat_interleave(counts).tolist())
        assert len(steps) == len(loader)
        epochs.append(steps)
    if dist.get_rank() == 0:
        print(json.dumps(epochs))
    dist.destroy_process_group()
