"""Shuffled epochs from the page cache: our loader, checksums on, against each peer on the same rows."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import PACKED, PADDED, Bench
from benchmarks.environments import python_of
from benchmarks.measure import CORES, Run, measure
from benchmarks.results import Results, alternate

PEERS = {"litdata": "litdata", "mosaic": "mosaic", "datasets": None}  # Each driver's environment.
OURS, GROUPED, FOREVER, STOCK = "train_io", "train_io, group: 64", "train_io, forever()", "webdataset"
RATE = "rows a second"


class Reader:
    """A contender. Its first run tries every count of workers, and later runs keep the best."""

    def __init__(self, python: str, driver: str, folder: Path, length: int, workers: tuple[int, ...]) -> None:
        self.command = [python, "-m", "benchmarks.peers.read", "time", driver, folder, length]
        self.workers = workers
        _cache_anew(folder)

    def __call__(self) -> Run:
        run = measure([*self.command, *self.workers])
        self.workers = (run.said["workers"],)
        return run


def _cache_anew(folder: Path) -> None:
    """The kernel's pages are larger or smaller by how a file came into its cache, which changes a read by a sixth."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.read(1 << 20):
                pass


def shards(bench: Bench, sequence: dict[str, Any], group: int = 1) -> Path:
    """Written anew by every run, since the format may have changed."""
    folder = bench.emptied(f"shards-{sequence['length']}-{group}")
    # Several shards, so that stock webdataset can use its workers.
    bench.write(bench.text, sequence, output={"url": str(folder), "shard_size": "16MB", "group": group})
    return folder


def converted(bench: Bench, ours: Path, sequence: dict[str, Any]) -> dict[str, Path]:
    """The same rows in each peer's own format."""
    length = sequence["length"]

    def save_rows(folder: Path) -> None:
        from train_io import Loader

        batches = Loader(str(ours), batch_size=1024, shuffle=False, fields=["input_ids"])
        np.save(
            folder / "rows.npy", np.concatenate([batch["input_ids"].numpy().astype(np.uint16) for batch in batches])
        )

    def convert(folder: Path, driver: str) -> None:
        rows = bench.input(f"rows-{length}", save_rows) / "rows.npy"
        measure([python_of(PEERS[driver], bench.work), "-m", "benchmarks.peers.read", "convert", driver, folder, rows])

    return {driver: bench.input(f"{driver}-{length}", convert, driver) for driver in PEERS}


def _rates(bench: Bench, sequence: dict[str, Any], repeats: int, results: Results) -> dict[str, float]:
    length, ours, python = sequence["length"], shards(bench, sequence), functools.partial(python_of, work=bench.work)
    # Ours runs with its default, no workers; every peer gets the better of none and one a core.
    readers = {OURS: Reader(python(None), "train_io", ours, length, (0,))}
    if sequence is PADDED:
        readers[GROUPED] = Reader(python(None), "train_io", shards(bench, sequence, group=64), length, (0,))
    else:  # These epochs are short, and only forever() reads ahead across their ends.
        readers[FOREVER] = Reader(python(None), "forever", ours, length, (0,))
    for driver, folder in converted(bench, ours, sequence).items():
        readers[driver] = Reader(python(PEERS[driver]), driver, folder, length, (0, CORES))
    readers[STOCK] = Reader(python(None), "webdataset", ours, length, (0, CORES))
    runs = alternate(readers, repeats)
    rates = results.table(f"Read rows of {length:,} tokens, shuffled, in batches of 32", runs, RATE)
    results.at_most("our memory beyond torch's", max(run.said["MB beyond torch"] for run in runs[OURS]) / 1e3, 1, " GB")
    return rates


def packed(bench: Bench, repeats: int, results: Results) -> None:
    """Rows of 2,048 tokens, against litdata, Mosaic, datasets and stock webdataset."""
    rates = _rates(bench, PACKED, repeats, results)
    best = max(PEERS, key=rates.__getitem__)
    results.at_least(f"against the fastest peer, {best}", rates[OURS] / rates[best], 4)
    results.note(f"with forever(): {rates[FOREVER] / rates[best]:.2f}x")
    results.at_least("against stock webdataset on the same shards", rates[OURS] / rates[STOCK], 35)


def padded(bench: Bench, repeats: int, results: Results) -> None:
    """Rows of 128 tokens, grouped and not, against the same peers."""
    rates = _rates(bench, PADDED, repeats, results)
    best = max(PEERS, key=rates.__getitem__)
    results.at_least(f"against the fastest peer, {best}", rates[OURS] / rates[best], 8)
    results.at_least(f"grouped, against {best}", rates[GROUPED] / rates[best], 20)
    results.note(f"against stock webdataset on the same shards: {rates[OURS] / rates[STOCK]:.0f}x")
