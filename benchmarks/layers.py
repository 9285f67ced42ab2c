"""Datasets on a base: computing columns, reading them, and opening a huge subset."""

import itertools
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.bench import PADDED, WDSPREP, Bench
from benchmarks.embed_gpu import note_rates
from benchmarks.measure import CORES, ROOT, Run, measure
from benchmarks.results import Results, alternate

TEACHER, TOP_K, LENGTH, BATCH_SIZE = "distilbert/distilgpt2", 32, 128, 8
START_UP_ROWS = BATCH_SIZE
TEACHER_ROWS = {"cpu": 400, "cuda": 100_000}
READ_ROWS, VECTOR_WIDTH = 100_000, 512
SUBSET_ROWS, SHARD_ROWS = 10**9, 50_000
RATE = "rows a second"


def random_vectors(device: Any, width: int) -> Callable[[dict[str, Any]], Any]:
    """A function for `embed` that costs next to nothing."""
    import torch

    table = torch.randn(1024, width).to(device)
    return lambda batch: table[batch["input_ids"][:, 0] % 1024]


def _base(bench: Bench, name: str, sequence: dict[str, Any], rows: int) -> Path:
    folder = bench.emptied(name)
    bench.write(
        bench.text, sequence, output={"url": str(folder), "shard_size": "64MB"}, keys={"limit": {"train": rows}}
    )
    return folder


def _write(bench: Bench, base: Path, entry: dict[str, Any], name: str = "output") -> Run:
    (path := bench.work / "layer.yaml").write_text(json.dumps({"base": str(base), "embed": {"new": entry}}))
    run = measure([*WDSPREP, "write", path, "-o", bench.emptied(name), "--workers", CORES])
    run.said["rows"] = json.loads((bench.work / name / "manifest.json").read_text())["splits"]["train"]["samples"]
    return run


def _rate_beyond_start_up(bench: Bench, bases: list[Path], entry: dict[str, Any]) -> float:
    long, short = (_write(bench, base, entry) for base in bases)
    print(f"  {long.seconds:.1f} s, with a start-up of {short.seconds:.1f} s", flush=True)
    return (long.said["rows"] - short.said["rows"]) / (long.seconds - short.seconds)


def _own(function: str, *arguments: Any) -> Run:
    """One of this file's, in a new process."""
    return measure([sys.executable, "-m", __name__, function, *arguments])


def _teacher_folder(bench: Bench) -> str:
    from huggingface_hub import snapshot_download

    def fetch(folder: Path) -> None:
        snapshot_download(TEACHER, allow_patterns=["config.json", "model.safetensors"], local_dir=folder)

    return str(corpus.built(bench.work / "teacher", fetch))


def function_rate(bench: Bench, repeats: int, results: Results) -> None:
    """A teacher's top k as new columns, against the function alone. On one GPU if there is one."""
    import torch

    device, packed = "cuda" if torch.cuda.is_available() else "cpu", {"mode": "pack", "length": LENGTH}
    bases = [_base(bench, f"base-{rows}", packed, rows) for rows in (TEACHER_ROWS[device], START_UP_ROWS)]
    model = _teacher_folder(bench)
    teacher = {"fn": f"{ROOT}/configs/teacher.py:top_k", "args": {"model": model, "k": TOP_K}}
    teacher |= {"inputs": ["input_ids"], "batch_size": BATCH_SIZE}
    cheap = {"fn": f"{__name__}:random_vectors", "args": {"width": VECTOR_WIDTH}, "inputs": ["input_ids"]}
    many_rows = [_base(bench, "base-many", packed, READ_ROWS), bases[1]]
    timers = {
        "wdsprep write, beyond its start-up": lambda: _rate_beyond_start_up(bench, bases, teacher),
        "the function alone": lambda: _own("time_teacher", model, bases[0], device).said[RATE],
        "wdsprep write of a function that costs nothing": lambda: _rate_beyond_start_up(bench, many_rows, cheap),
    }
    rates = np.array([[timer() for timer in timers.values()] for _ in range(repeats)]).T.tolist()
    results.say(f"\n{TEACHER}'s top {TOP_K} for rows of {LENGTH} on {device} ({CORES} cores; median of {repeats})\n")
    for name, each in zip(timers, rates, strict=True):
        note_rates(results, name, each)
    results.at_least("against the function alone", statistics.median(rates[0]) / statistics.median(rates[1]), 0.9)


def time_teacher(model: str, base: str, device: str) -> dict[str, Any]:
    """Its batches wait on the device, and it stores nothing. It keeps freed memory, as our processes do."""
    import torch

    from configs.teacher import top_k
    from train_io import Loader
    from wdsprep.execution.resources import keep_freed_memory

    keep_freed_memory()
    loader = Loader(base, BATCH_SIZE, fields=["input_ids"], device=device)
    run, batches = torch.no_grad(top_k(torch.device(device), model, TOP_K)), list(loader)
    run(batches[0])["ids"].cpu()
    start = time.perf_counter()
    for batch in batches:
        outputs = run(batch)
    outputs["ids"].cpu()  # It waits for the device.
    return {RATE: loader.epoch_rows / (time.perf_counter() - start)}


def read_layers(bench: Bench, repeats: int, results: Results) -> None:
    """Tokens from a base and vectors from a layer on it, against the same fields in one tar."""
    from tests.support.shards import write_dataset
    from train_io import Loader

    entry = {"fn": f"{__name__}:random_vectors", "args": {"width": VECTOR_WIDTH}, "inputs": ["input_ids"]}
    _write(bench, _base(bench, "base-padded", PADDED, READ_ROWS), entry, "layer")
    loader = Loader(bench.work / "layer", READ_ROWS, shuffle=False)
    (batch,) = loader
    columns = {field.name: batch[field.name].numpy().astype(field.dtype) for field in loader.manifest.fields}
    shard_rows = [shard.rows for shard in loader.manifest.all_shards]
    write_dataset(bench.emptied("one-tar"), columns, shard_rows, sequence=loader.manifest.sequence)
    readers = {
        f"train_io, {name}": lambda name=name: _own("time_reading", bench.work / name) for name in ("layer", "one-tar")
    }
    title = f"Read rows of 128 tokens and {VECTOR_WIDTH} floats, shuffled, in batches of 32"
    layered, in_one_tar = results.table(title, alternate(readers, repeats), RATE).values()
    results.at_least("against the same fields in one tar", layered / in_one_tar, 0.8)


def time_reading(url: str) -> dict[str, Any]:
    from train_io import Loader

    loader = Loader(url, 32, fields=["input_ids", "attention_mask", "new"])
    sum(1 for _ in loader)
    start = time.perf_counter()
    rows = sum(len(batch["new"]) for _ in range(5) for batch in loader)
    return {RATE: rows / (time.perf_counter() - start)}


def huge_subset(bench: Bench, repeats: int, results: Results) -> None:
    """Opening a subset of 10^9 rows, and finding a step's rows in its base."""
    _write_huge_subset(folder := bench.emptied("huge"))
    for ranks, batch_size in ((1, 256), (1024, 4)):
        runs = [_own("time_planning", folder / "subset", ranks, batch_size).said for _ in range(repeats)]
        what = f"half of 2 x 10^9 rows, resumed at 90% on one of {ranks:,} x {batch_size}"
        results.at_most(what, statistics.median(run["seconds"] for run in runs), 3, " s")
        results.at_most("its memory beyond torch's", max(run["MB"] for run in runs), 300, " MB")


def _write_huge_subset(folder: Path) -> None:
    """The base has no tars. Each shard's choice is one of 512 random ones."""
    from tests.support.planning import write_manifest
    from train_io.dataset import Dataset
    from train_io.format.choices import choice_name, encode_choice
    from train_io.format.manifest import MANIFEST_NAME, Base, BaseSplit, Choice, Manifest, Split

    folder.mkdir()
    base = write_manifest(folder / "base", 2 * SUBSET_ROWS, shard_rows=SHARD_ROWS)
    generator, kinds = np.random.default_rng(0), []
    for _ in range(512):
        choice, bits = encode_choice(np.sort(generator.permutation(SHARD_ROWS)[: SHARD_ROWS // 2]))
        (path := folder / "subset" / choice_name(choice.checksum or "")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bits)
        kinds.append(choice)
    shards = zip(range(0, 2 * SUBSET_ROWS, SHARD_ROWS), itertools.cycle(kinds))
    choices = [Choice(first + kind.first, kind.span, kind.rows, kind.checksum) for first, kind in shards]
    taken = Base("../base", {"train": BaseSplit(Dataset(base).fingerprint, choices)})
    manifest = Manifest(base=taken, splits={"train": Split(SUBSET_ROWS)}, shardlist=[])
    (folder / "subset" / MANIFEST_NAME).write_bytes(manifest.to_bytes())


def time_planning(url: str, ranks: str, batch_size: str) -> dict[str, Any]:
    from benchmarks.loader_scale import megabytes
    from train_io import Loader

    before, start = megabytes("VmRSS"), time.perf_counter()
    loader = Loader(url, int(batch_size), rank=int(ranks) // 2, world_size=int(ranks))
    loader.skip(len(loader) * 9 // 10)
    windows, split_by_node, _, read, *_ = loader.pipeline().pipeline
    share = next(split_by_node(windows()))
    rows = np.sort(share.order.rows(share.positions))
    lookups, _ = read.reader._look_up(rows, np.arange(len(rows)), threading.Event())
    assert sum(len(lookup.rows) for lookup in lookups) == len(rows) >= int(batch_size)
    return {"seconds": time.perf_counter() - start, "MB": megabytes("VmHWM") - before}


if __name__ == "__main__":
    print("RESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
