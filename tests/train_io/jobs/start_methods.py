"""Read a counting dataset through workers of each start method, and exit with an iterator still open."""

import multiprocessing
import sys

from torch.utils.data import DataLoader

from tests.train_io.helpers import epoch_ids
from train_io import Loader, pipeline

if __name__ == "__main__":
    url = sys.argv[1]
    plain = Loader(url, 8)
    expected = [epoch_ids(plain), epoch_ids(plain)]
    multiprocessing.set_forkserver_preload(["train_io.loader", "train_io.samples", "s3fs"])
    for method in ("fork", "spawn", "forkserver"):
        multiprocessing.set_start_method(method, force=True)
        loader = Loader(url, 8, num_workers=1, sample_transform=dict, transform=lambda batch: batch)
        assert [epoch_ids(loader), epoch_ids(loader)] == expected
        samples = pipeline(url, 8).decode().to_tuple("input_ids.npy").batched(8)
        batches = DataLoader(samples, batch_size=None, num_workers=1, persistent_workers=True)
        for epoch in range(2):
            samples.set_epoch(epoch)
            assert [row for (ids,) in batches for row in ids[:, 0].tolist()] == expected[epoch]
        del batches
        print(method)
    left_open = plain.forever()
    next(left_open)
