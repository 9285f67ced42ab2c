"""Rewriting tars of images with a global shuffle: with tokens and checked images, or as bytes alone."""

import functools
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import photos
from benchmarks.bench import WDSPREP, Bench
from benchmarks.measure import CORES, Run, measure
from benchmarks.results import Results, alternate, median_of

TARS, PHOTOS_A_TAR, LARGE_PHOTOS_A_TAR = 20, 3250, 8
LENGTH = 77
FLUSHED_BYTES = 256 << 20
AS_BYTES = {
    "tokenizer": None,
    "sequence": None,
    "keep": {name: {"bytes": f"{{{name}}}"} for name in ("jpg", "json", "txt")},
}
OURS, STOCK = "wdsprep", "stock webdataset, unshuffled"


def write(bench: Bench, tars: list[Path], *flags: str, **more: Any) -> Run:
    """`wdsprep write`, with its defaults. `more` has further keys of the recipe."""
    recipe = {
        "tokenizer": str(bench.tokenizer),
        "sources": {"photos": {"shards": list(map(str, tars))}},
        "sequence": {"mode": "pad", "length": LENGTH, "overflow": "truncate"},
        "keep": {"photo": {"image": "{jpg}"}},
    }
    (path := bench.work / "images.yaml").write_text(json.dumps(recipe | more))
    output, cache = bench.emptied("output"), {"WDSPREP_CACHE": str(bench.work / "cache")}
    run = measure([*WDSPREP, "write", path, "-o", output, "--workers", CORES, *flags], environment=cache)
    run.said["rows"] = json.loads((output / "manifest.json").read_text())["splits"]["train"]["samples"]
    bench.emptied("output")
    return run


def _stock_write(bench: Bench, tars: list[Path]) -> Run:
    command = [sys.executable, "-m", "benchmarks.peers.images", bench.emptied("output"), bench.tokenizer]
    return bench.measure_write([*command, CORES, LENGTH, *tars])


def _stock_copy(bench: Bench, tars: list[Path]) -> Run:
    return bench.measure_write(
        [sys.executable, "-m", "benchmarks.peers.copy_tars", bench.emptied("output"), CORES, *tars]
    )


def inputs(bench: Bench) -> tuple[list[Path], list[Path]]:
    return photos.tars(bench, TARS, PHOTOS_A_TAR), photos.tars(bench, TARS, LARGE_PHOTOS_A_TAR, photos.LARGE)


def _described(tars: list[Path], photos_a_tar: int) -> str:
    return f"{len(tars) * photos_a_tar:,} JPEGs in {sum(tar.stat().st_size for tar in tars) / 1e6:,.0f} MB of tars"


def write_images(bench: Bench, repeats: int, results: Results) -> None:
    """2 GB of tars of 25 KB JPEGs, against stock webdataset; and memory with fewer and with larger images."""
    small, _ = inputs(bench)
    bench.warm_up()
    runs = alternate({OURS: functools.partial(write, bench, small)}, repeats)
    runs[STOCK] = [_stock_write(bench, small)]  # Once, as it takes longer than all the rest.
    seconds = results.table(f"Rewrite {_described(small, PHOTOS_A_TAR)}, with tokens", runs)
    results.at_least("against stock webdataset", seconds[STOCK] / seconds[OURS], 3)
    _note_disk_and_memory(bench, results, runs[OURS])


def write_bytes(bench: Bench, repeats: int, results: Results) -> None:
    """The same tars shuffled as bytes, with all three members, against stock webdataset; and the same memory."""
    small, _ = inputs(bench)
    bench.warm_up()
    writers = {
        OURS: functools.partial(write, bench, small, **AS_BYTES),
        STOCK: functools.partial(_stock_copy, bench, small),
    }
    runs = alternate(writers, repeats)
    seconds = results.table(f"Shuffle {_described(small, PHOTOS_A_TAR)}, as bytes", runs)
    results.at_least("against stock webdataset", seconds[STOCK] / seconds[OURS], 4)
    _note_disk_and_memory(bench, results, runs[OURS], **AS_BYTES)


def _note_disk_and_memory(bench: Bench, results: Results, runs: list[Run], **more: Any) -> None:
    """`runs` are those on all the small photos."""
    small, large = inputs(bench)
    tenth = small[: TARS // 10]
    durable_rate = FLUSHED_BYTES / bench.seconds_to_flush(FLUSHED_BYTES)
    results.note(f"the disk stores {durable_rate / 1e6:,.0f} MB a second durably; only wdsprep waits for that")

    others = {_described(tenth, PHOTOS_A_TAR): tenth, _described(large, LARGE_PHOTOS_A_TAR): large}
    by_input = {_described(small, PHOTOS_A_TAR): runs} | {
        name: [write(bench, tars, **more)] for name, tars in others.items()
    }
    for name, each in by_input.items():
        everything, largest = (median_of(each, quantity) / 1e6 for quantity in ("tree_bytes", "process_bytes"))
        results.note(f"memory for {name}: {everything:,.0f} MB in all processes, and {largest:,.0f} MB in the largest")
