"""Which rank this process is, and of how many."""

import os

import torch.distributed as dist

from train_io.errors import whole_number

# SLURM_NTASKS would not do: it is also set in a batch script that runs a single process.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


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
