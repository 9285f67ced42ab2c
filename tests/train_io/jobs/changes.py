"""Under torchrun: go on from CHECKPOINT with a Mix, and add each step's rows of all ranks to that file.

changes.py CHECKPOINT STEPS URL=WEIGHT...
"""

import itertools
import json
import sys
from pathlib import Path

import torch.distributed as dist

from tests.train_io.helpers import real_ids
from train_io import Loader, Mix

if __name__ == "__main__":
    dist.init_process_group("gloo")
    path, steps = Path(sys.argv[1]), int(sys.argv[2])
    weights = {url: float(weight) for url, _, weight in (each.rpartition("=") for each in sys.argv[3:])}
    loader, checkpoint = Loader(Mix(weights, epoch_size=500), 7), {"steps": []}
    if path.exists():
        checkpoint = json.loads(path.read_text())
        loader.load_state_dict(checkpoint["data"], allow_new_data=True)
    for batch in itertools.islice(loader.forever(), steps):
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (real_ids(batch), loader.state_dict()))
        assert all(state == loader.state_dict() for _, state in ranks)
        checkpoint["steps"].append([row for rows, _ in ranks for row in rows])
    if dist.get_rank() == 0:
        path.write_text(json.dumps(checkpoint | {"data": loader.state_dict()}))
    dist.destroy_process_group()
