"""Which rank this process is, and of how many; and whether Accelerate or DeepSpeed, where they run the job, agree.

Neither is imported here: a job that has not imported one is not using it.
"""

import os
import sys
from typing import NamedTuple

import torch.distributed as dist

from train_io.errors import whole_number

# SLURM_NTASKS would not do: it is also set in a batch script that runs a single process.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
SEQUENCE_PARALLEL = (
    "DeepSpeed's sequence parallelism holds back batches that a Loader's state counts as trained, so a resumed run "
    "would lose them. Use context parallelism (cp_size) in its place, or train on a train_io.dataset.Dataset."
)


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """What was given; else torch.distributed's; else the environment's; else 0 of 1."""
    if (rank is None) != (world_size is None):
        raise ValueError("rank and world_size go together: give both, or neither.")
    if rank is None and _has_process_group():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif rank is None:
        _refuse_unjoined_tasks()
        try:
            world_size = int(os.environ.get("WORLD_SIZE", 1))
            rank = int(os.environ["RANK"]) if world_size > 1 else 0
        except (KeyError, ValueError):
            raise ValueError(
                f"the environment has WORLD_SIZE={os.environ['WORLD_SIZE']} and RANK={os.environ.get('RANK')}. "
                "Build the loader after init_process_group, or give rank and world_size."
            ) from None
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ValueError(f"rank is {rank}, but with world_size {world_size} it must be 0 to {world_size - 1}.")
    return rank, world_size


def _refuse_unjoined_tasks() -> None:
    """The numbers of srun's or mpirun's tasks are not taken as ranks, since the tasks may be separate experiments."""
    if "WORLD_SIZE" in os.environ:
        return
    for name in _TASK_COUNTS:
        tasks = os.environ.get(name, "")
        if tasks.isdecimal() and int(tasks) > 1:
            raise ValueError(
                f"{name} is {tasks}, but there is no process group, so every task would read all the rows. Call "
                "init_process_group first; or give rank and world_size, as 0 and 1 for tasks that are separate runs."
            )


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class DataParallelRank(NamedTuple):
    """This process's data-parallel rank and their count, by the library `name`."""

    name: str
    rank: int
    world_size: int

    @classmethod
    def of_peers(cls, name: str, process: int, processes: int, peers: int) -> "DataParallelRank":
        """Where each `peers` neighbouring processes share a batch."""
        return cls(name, process // peers, processes // peers)

    def require(self, rank: int, world_size: int) -> None:
        if (rank, world_size) != (self.rank, self.world_size):
            raise ValueError(
                f"the Loader is rank {rank} of {world_size}, and {self.name} has this process as the data-parallel "
                f"rank {self.rank} of {self.world_size}, so rows would be lost, repeated or mismatched. Build it once "
                f"the processes have joined; under tensor, context or pipeline parallelism, give it rank={self.rank} "
                f"and world_size={self.world_size} here."
            )


def require_data_parallel_rank(rank: int, world_size: int) -> None:
    """A loader that is not split suits any layout: every process gets all its rows."""
    expected = _accelerates_rank() or _deepspeeds_rank()
    if expected and world_size > 1:
        expected.require(rank, world_size)


def _accelerates_rank() -> DataParallelRank | None:
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    state = module.AcceleratorState()
    config = state.parallelism_config
    if config is not None and config.sp_size > 1:
        raise ValueError(SEQUENCE_PARALLEL)
    peers = 1 if config is None else config.tp_size * config.cp_size
    if peers == 1:
        return None
    return DataParallelRank.of_peers("Accelerate", state.process_index, state.num_processes, peers)


def _deepspeeds_rank() -> DataParallelRank | None:
    groups = sys.modules.get("deepspeed.utils.groups")
    if groups is None or (groups.mpu is None and groups.mesh_device is None):
        return None
    world_size = groups._get_data_parallel_world_size()
    if world_size is None:
        raise ValueError(SEQUENCE_PARALLEL)
    return DataParallelRank("DeepSpeed", groups._get_data_parallel_rank(), world_size)
