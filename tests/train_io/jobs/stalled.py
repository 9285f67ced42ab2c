"""Take a batch from four iterators whose next window stalls. Print the workers; after input, close two and exit."""

import multiprocessing
import sys

from train_io import Loader
from train_io.loading import schedule

schedule.WINDOW_BYTES = 600 << 10  # The second window is the first to reach the last shard.

if __name__ == "__main__":
    url, endpoint = sys.argv[1:]
    options = {"endpoint_url": endpoint, "config_kwargs": {"read_timeout": 100}}
    iterators = [
        iter(Loader(url, 8, shuffle=False, num_workers=workers, storage_options=options)) for workers in (1, 1, 0, 0)
    ]
    for iterator in iterators:
        next(iterator)
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    input()
    for iterator in iterators[::2]:
        iterator.close()
