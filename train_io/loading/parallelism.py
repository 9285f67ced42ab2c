"""Refuse a Loader's rank where Accelerate or DeepSpeed has processes that must get the same batch.

Neither is imported here: a job that has not imported one is not using it.
"""

import sys
from typing import NamedTuple

SEQUENCE_PARALLEL = (
    "DeepSpeed's sequence parallelism holds back batches that a Loader's state counts as trained, so a resumed run "
    "would lose them. Use context parallelism (cp_size) in its place, or train on a train_io.dataset.Dataset."
)


class Layout(NamedTuple):
    """This process's data-parallel rank and their count, by the library `name`."""

    name: str
    rank: int
    world_size: int

    @classmethod
    def of_peers(cls, name: str, process: int, processes: int, peers: int) -> "Layout":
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
    layout = _accelerates_layout() or _deepspeeds_layout()
    if layout and world_size > 1:
        layout.require(rank, world_size)


def _accelerates_layout() -> Layout | None:
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    state = module.AcceleratorState()
    config = state.parallelism_config
    if config is not None and config.sp_size > 1:
        raise ValueError(SEQUENCE_PARALLEL)
    peers = 1 if config is None else config.tp_size * config.cp_size
    return Layout.of_peers("Accelerate", state.process_index, state.num_processes, peers) if peers > 1 else None


def _deepspeeds_layout() -> Layout | None:
    groups = sys.modules.get("deepspeed.utils.groups")
    if groups is None or (groups.mpu is None and groups.mesh_device is None):
        return None
    world_size = groups._get_data_parallel_world_size()
    if world_size is None:
        raise ValueError(SEQUENCE_PARALLEL)
    return Layout("DeepSpeed", groups._get_data_parallel_rank(), world_size)
