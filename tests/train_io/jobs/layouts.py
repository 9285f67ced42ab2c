"""Under torchrun, where pairs of processes share a batch: a Loader with the process's rank, and with the mesh's."""

import json
import sys

import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig

from tests.train_io.helpers import take
from train_io import Loader

if __name__ == "__main__":
    url, size_name = sys.argv[1:]
    config, refusal = ParallelismConfig(dp_shard_size=2, **{size_name: 2}), ""
    state = Accelerator(cpu=True).state
    state.parallelism_config = config  # The constructor takes it only on GPUs.
    try:
        iter(Loader(url, 2))
    except ValueError as error:
        refusal = str(error)
    mesh = config.build_device_mesh("cpu")["dp_shard"]
    rows = take(Loader(url, 2, shuffle=False, rank=mesh.get_local_rank(), world_size=mesh.size()), 1)
    outcomes = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (refusal, rows))
    state.print(json.dumps(outcomes))
    dist.destroy_process_group()
