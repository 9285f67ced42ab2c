"""Packed rows as they are trained on, with labels and positions: on the host, and on GPUs."""

import functools
import sys

from benchmarks.bench import PACKED, Bench
from benchmarks.measure import measure
from benchmarks.reading import OURS, RATE, shards
from benchmarks.results import Results, alternate
from tests.support.processes import free_port


def _rates(bench: Bench, drivers: dict[str, str], repeats: int, results: Results) -> None:
    """`drivers` are those of peers/read.py, each with its title."""
    folder, read = shards(bench, PACKED), [sys.executable, "-m", "benchmarks.peers.read", "time"]
    readers = {
        f"{OURS}, {title}": functools.partial(measure, [*read, driver, folder, PACKED["length"], 0])
        for driver, title in drivers.items()
    }
    results.table("Read packed rows of 2,048 in batches of 32", alternate(readers, repeats), RATE)


def on_host(bench: Bench, repeats: int, results: Results) -> None:
    """Ids, labels and positions, as rows and flattened, beside ids alone."""
    drivers = {"train_io": "ids alone", "positions": "with labels and positions", "flattened": "flatten=True"}
    _rates(bench, drivers, repeats, results)


def on_gpus(bench: Bench, repeats: int, results: Results) -> None:
    """The same with `device`, and a job with NCCL on every GPU. It needs one."""
    import torch

    ranks = torch.cuda.device_count()
    if not ranks:
        results.note("Skipped: this machine has no GPU.")
        return
    _rates(bench, {"positions": "on the host", "positions_on_cuda": "onto the GPU"}, repeats, results)
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]
    said = measure([*torchrun, "-m", "benchmarks.loader_ranks", shards(bench, PACKED), "cuda"]).said
    results.note(f"{ranks} ranks over {said['backend']}: all {said['batches']:,} batches equal those on the host")
