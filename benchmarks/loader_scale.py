"""The loader at scale: planning 10^10 rows, the order for large batches, and memory over a long epoch. Linux only.

    python -m benchmarks.loader_scale [DATASET]

Without a dataset it writes one of random tokens.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

import wdsprep
from tests.support.planning import batch_mates_met_again, planned_requests, write_manifest
from train_io import Loader, Mix
from train_io.arithmetic import ceil_div
from train_io.format.manifest import MANIFEST_NAME, Split, read_manifest
from train_io.store.files import Store

SHARDS = SHARD_ROWS = 100_000
LONG_EPOCH_BYTES = 5 * 10**9
MIX_WEIGHTS = (0.7, 0.25, 0.05)
SAMPLED_RANKS = range(0, 4096, 195)


def random_dataset(folder: Path, tokens: int, shard_size: str = "64MB") -> Path:
    """Rows of 2,048 ids from GPT-2's range."""
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(0, 50257, tokens, dtype=np.uint16))
    recipe = {
        "sources": {"random": {"tokens": str(folder / "tokens.npy")}},
        "sequence": {"mode": "pack", "length": 2048, "eos": False},
        "output": {"url": str(folder / "random"), "shard_size": shard_size},
    }
    wdsprep.write(recipe, workers=1)
    return folder / "random"


def megabytes(name: str) -> float:
    """VmRSS is this process's memory now, and VmHWM the most that it has had."""
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def in_new_process(function: Any, *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(process.submit(function, *arguments).result(), flush=True)


def plan_a_resumed_step(folder: Path) -> str:
    before, start, cpu_start = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    loader = Loader(folder, batch_size=4, rank=517, world_size=1024)
    loader.load_state_dict(loader.state_dict() | {"rows": len(loader) * 9 // 10 * 4096})
    windows, split_by_node, *_ = loader.pipeline().pipeline
    share = next(split_by_node(windows()))
    rows = share.order.rows(share.positions)
    return (
        f"open 10^10 rows in 100,000 shards, and plan {len(rows)} rows at 90% for one of 1,024 ranks: "
        f"{time.perf_counter() - start:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU; at most 2), "
        f"{megabytes('VmHWM') - before:.0f} MB (at most 200)"
    )


def dataset_and_mix(folder: Path, rows: int) -> dict[str, Path | Mix]:
    parts = {write_manifest(folder / f"{rows}-{weight}", round(rows * weight)): weight for weight in MIX_WEIGHTS}
    return {"one dataset": write_manifest(folder / str(rows), rows), "a Mix of three": Mix(parts, rows)}


def judge_large_batches(folder: Path) -> None:
    for name, url in dataset_and_mix(folder, 4_000_000).items():
        for ranks, batch_size in ((1024, 32), (256, 128)):
            old, new = (batch_mates_met_again(url, ranks, batch_size, version) for version in (1, 2))
            print(
                f"{name}, 4 million rows, {ranks} ranks x {batch_size}: {new:.2%} of batch-mates meet again in the "
                f"next epoch (under 2%); {old:.0%} under state version 1",
                flush=True,
            )
    for name, url in dataset_and_mix(folder, 10**9).items():
        requests = [planned_requests(url, 8, rank, 4096) for rank in SAMPLED_RANKS]
        shares, mebibytes = max(map(sum, requests)) / (10**9 * 5120 / 4096), min(map(np.mean, requests)) / 2**20
        print(
            f"{name}, 10^9 rows, the worst of {len(requests)} of 4,096 ranks x 8: {shares:.3f} times its share "
            f"(at most 1.15), in requests of {mebibytes:.1f} MiB on average (at least 1)",
            flush=True,
        )


def judge_a_warm_up(folder: Path) -> None:
    for name, url in dataset_and_mix(folder, 10**7).items():
        for ranks, batch_size in ((8, 8), (64, 32)):
            warm_up = Loader(url, batch_size // 8, rank=0, world_size=ranks)
            warm_up.skip(5)
            shares = sum(planned_requests(url, batch_size, 1, ranks, warm_up.state_dict())) / (10**7 * 5120 / ranks)
            print(
                f"{name}, 10^7 rows, {ranks} ranks x {batch_size} after five steps of an eighth of that: "
                f"{shares:.3f} times its share (at most 1.3)",
                flush=True,
            )


def repeat_shards(dataset: Path, folder: Path, size: int = LONG_EPOCH_BYTES) -> None:
    """A long epoch that needs no disk: a manifest that lists the same shards again and again."""
    manifest = read_manifest(Store(dataset))
    shards = manifest.shards("train")
    shards *= ceil_div(size, sum(shard.filesize for shard in shards))
    for entry in dataset.absolute().iterdir():
        if entry.name != MANIFEST_NAME:
            (folder / entry.name).symlink_to(entry)
    splits = {"train": Split(sum(shard.rows for shard in shards))}
    (folder / MANIFEST_NAME).write_bytes(replace(manifest, shardlist=shards, other_shards=[], splits=splits).to_bytes())


def watch_an_epoch(folder: Path, batch_size: int) -> str:
    before, loader = megabytes("VmRSS"), Loader(folder, batch_size)
    fifth = len(loader) // 5
    fifths = [f"{megabytes('VmRSS') - before:.0f}" for step, _ in enumerate(loader, 1) if step % fifth == 0]
    return (
        f"default settings, batches of {batch_size}: MB beyond torch's after each fifth of a long epoch: "
        f"{', '.join(fifths)}; peak {megabytes('VmHWM') - before:.0f} (at most 1,000)"
    )


def main(dataset: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as huge, tempfile.TemporaryDirectory() as long:
        write_manifest(Path(huge), SHARDS * SHARD_ROWS, shard_rows=SHARD_ROWS)
        in_new_process(plan_a_resumed_step, Path(huge))
        judge_large_batches(Path(huge))
        judge_a_warm_up(Path(huge))
        repeat_shards(Path(dataset) if dataset else random_dataset(Path(huge), 30_000_000), Path(long))
        for batch_size in (32, 256, 2048):  # From 256 on, the default shuffle buffer is at its largest.
            in_new_process(watch_an_epoch, Path(long), batch_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
