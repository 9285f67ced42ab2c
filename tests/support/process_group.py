"""The last step of a job under torchrun."""

import torch.distributed as dist


def end_process_group():
    """torch 2.6 hangs if one of gloo's threads is still freeing a collective's tensors when the group is destroyed.

    A barrier takes over the collectives that are under way, and holding it keeps their freeing in this thread.
    """
    barrier = dist.barrier(async_op=True)
    barrier.wait()
    dist.destroy_process_group()
