"""Under torchrun: an epoch through each proxy, side by side, with a collective every step. Rank 0 prints the batches.

train.py URL STORAGE_OPTIONS_AS_JSON...
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from tests.outages import clock
from train_io import Loader
from train_io.loading import schedule


def epoch(options, group):
    loader, steps = Loader(sys.argv[1], 4, shuffle_buffer=120, storage_options=json.loads(options)), []
    dist.barrier(group)  # The store has answered both ranks before either brings on its outage.
    for batch in loader:
        ids = batch["input_ids"]
        gathered = [ids.clone(), ids.clone()]
        dist.all_gather(gathered, ids, group)
        steps.append([each.tolist() for each in gathered])
    return steps


if __name__ == "__main__":
    if not clock.IS_FULL_LENGTH:
        clock.shorten(setattr)
    schedule.WINDOW_BYTES = 60 << 10  # So that the outage comes in mid-epoch.
    dist.init_process_group("gloo")
    all_options = sys.argv[2:]
    with ThreadPoolExecutor(len(all_options)) as threads:
        epochs = list(threads.map(epoch, all_options, [dist.new_group() for _ in all_options]))
    if dist.get_rank() == 0:
        print(json.dumps(epochs))
    dist.destroy_process_group()
