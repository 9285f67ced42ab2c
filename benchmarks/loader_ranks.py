"""A torchrun job that fails unless every batch on a rank's device equals the one on the host.

    torchrun --nproc-per-node GPUS -m benchmarks.loader_ranks DATASET cuda

With `cpu` in place of `cuda`, it runs over gloo.
"""

import json
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.peers.read import BATCH, DERIVED
from train_io import Loader

SETTINGS: list[dict[str, Any]] = [{"fields": DERIVED}, {"flatten": True}, {"fields": DERIVED, "num_workers": 2}]


def compare_epoch(url: str, device: torch.device, settings: dict[str, Any]) -> int:
    """The batches of this rank. All are made before any is read back, so that the host can run ahead of the device."""
    batches = []
    for batch in Loader(url, BATCH, device=device, **settings):
        dist.all_reduce(batch["labels"].sum())  # A collective in every step, as in training.
        batches.append(batch)
    for batch, expected in zip(batches, Loader(url, BATCH, **settings), strict=True):
        if batch["input_ids"].device != device:
            raise AssertionError(f"a batch for {device} is on {batch['input_ids'].device}")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_device=False)
    return len(batches)


def main(url: str, device_type: str) -> None:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    batches = torch.tensor(sum(compare_epoch(url, device, settings) for settings in SETTINGS), device=device)
    dist.all_reduce(batches)
    if dist.get_rank() == 0:
        print("RESULT", json.dumps({"backend": dist.get_backend(), "batches": int(batches)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
