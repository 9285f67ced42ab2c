"""The loader at scale: planning 10^10 rows, and memory over a long epoch. Linux only.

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
from train_io.format.checksums import file_checksum
from train_io.format.manifest import MANIFEST_NAME, Field, Manifest, Sequence, Shard, Split, read_manifest
from train_io.storage import Store

SHARDS = SHARD_ROWS = 100_000
LONG_EPOCH_BYTES = 5 * 10**9


def random_dataset(folder: Path, tokens: int) -> Path:
    """Rows of 2,048 ids from GPT-2's range."""
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(0, 50257, tokens, dtype=np.uint16))
    recipe = {
        "sources": {"random": {"tokens": str(folder / "tokens.npy")}},
        "sequence": {"mode": "pack", "length": 2048, "eos": False},
        "output": {"url": str(folder / "random"), "shard_size": "64MB"},
    }
    wdsprep.write(recipe, workers=1)
    return folder / "random"


def megabytes(name: str) -> float:
    """VmRSS is this process's memory now, and VmHWM the most that it has had."""
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def in_new_process(function: Any, *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(process.submit(function, *arguments).result(), flush=True)


def write_huge_manifest(folder: Path) -> None:
    checksums = [file_checksum(b"%d" % number) for number in range(SHARDS)]
    shards = [
        Shard(f"train-{number:06d}.tar", SHARD_ROWS, SHARD_ROWS * 5120 + 1024, "train", SHARD_ROWS, checksum, checksum)
        for number, checksum in enumerate(checksums)
    ]
    manifest = Manifest(
        fields=[Field("input_ids", "uint16", (2048,))],
        sequence=Sequence("pack", 2048),
        splits={"train": Split(SHARDS * SHARD_ROWS)},
        shardlist=shards,
    )
    (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())


def plan_a_resumed_step(folder: Path) -> str:
    from train_io import Loader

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


def repeat_shards(dataset: Path, folder: Path) -> None:
    """A long epoch that needs no disk: a manifest that lists the same shards again and again."""
    manifest = read_manifest(Store(dataset))
    shards = manifest.shards("train")
    shards *= -(-LONG_EPOCH_BYTES // sum(shard.filesize for shard in shards))
    for entry in dataset.absolute().iterdir():
        if entry.name != MANIFEST_NAME:
            (folder / entry.name).symlink_to(entry)
    splits = {"train": Split(sum(shard.rows for shard in shards))}
    (folder / MANIFEST_NAME).write_bytes(replace(manifest, shardlist=shards, other_shards=[], splits=splits).to_bytes())


def watch_an_epoch(folder: Path, batch_size: int) -> str:
    from train_io import Loader

    before, loader = megabytes("VmRSS"), Loader(folder, batch_size)
    fifth = len(loader) // 5
    fifths = [f"{megabytes('VmRSS') - before:.0f}" for step, _ in enumerate(loader, 1) if step % fifth == 0]
    return (
        f"default settings, batches of {batch_size}: MB beyond torch's after each fifth of a long epoch: "
        f"{', '.join(fifths)}; peak {megabytes('VmHWM') - before:.0f} (at most 1,000)"
    )


def main(dataset: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as huge, tempfile.TemporaryDirectory() as long:
        write_huge_manifest(Path(huge))
        in_new_process(plan_a_resumed_step, Path(huge))
        repeat_shards(Path(dataset) if dataset else random_dataset(Path(huge), 30_000_000), Path(long))
        for batch_size in (32, 256, 2048):  # From 256 on, the default shuffle buffer is at its largest.
            in_new_process(watch_an_epoch, Path(long), batch_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
