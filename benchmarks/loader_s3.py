"""The loader on a local MinIO: its rate against bare s3fs, and a training loop's waits under added latency.

    python -m benchmarks.loader_s3 [DATASET]

It needs `minio` on PATH. Without a dataset it writes two of random tokens: one of the benchmark corpus's size, which
is a single window, and a larger one.
"""

import contextlib
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import s3fs

from benchmarks.loader_scale import random_dataset
from tests.support.processes import free_port, wait_for_port
from tests.support.proxy import Proxy
from train_io import Loader

URL = "s3://benchmark/data"
KEYS = {"key": "dummy-access-key", "secret": "dummy-secret-key"}
REPEATS = 7
RANGE_BYTES = 8 << 20
LATENCY_SECONDS, STEP_SECONDS, STEPS = 0.03, 0.02, 2000


def options_for(port: int) -> dict[str, Any]:
    return {**KEYS, "endpoint_url": f"http://127.0.0.1:{port}"}


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    if not shutil.which("minio"):
        raise SystemExit("minio is not on PATH. Install conda-forge's minio-server.")
    port = free_port()
    settings = {"ROOT_USER": KEYS["key"], "ROOT_PASSWORD": KEYS["secret"], "UPDATE": "off", "BROWSER": "off"}
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(port)
            yield port
        finally:
            server.kill()


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compare_with_s3fs(port: int) -> None:
    fs, loader = s3fs.S3FileSystem(**options_for(port)), Loader(URL, 32, storage_options=options_for(port))
    shards = loader.manifest.shards("train")
    ranges = [
        (f"{URL}/{shard.url}", start, min(start + RANGE_BYTES, shard.filesize))
        for shard in shards
        for start in range(0, shard.filesize, RANGE_BYTES)
    ]
    contenders = {
        "train_io, shuffled and verified": lambda: sum(1 for _ in loader),
        "s3fs, one 8 MiB range at a time": lambda: sum(len(fs.cat_file(url, start=a, end=b)) for url, a, b in ranges),
        "s3fs, 8 ranges at a time": lambda: fs.cat_ranges(*map(list, zip(*ranges, strict=True)), batch_size=8),
    }
    rounds = [[seconds(contender) for contender in contenders.values()] for _ in range(1 + REPEATS)][1:]
    size = sum(shard.filesize for shard in shards) / 1e6
    for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        print(
            f"{name}: {size / statistics.median(times):.0f} MB/s ({size / max(times):.0f} to {size / min(times):.0f})"
        )
    serial, concurrent = (statistics.median(times[peer] / times[0] for times in rounds) for peer in (1, 2))
    print(f"on {size:.0f} MB, against those two: {serial:.0%} and {concurrent:.0%} (at least 70%)", flush=True)


def serve_with_latency(port: int, parent: Connection) -> None:
    with Proxy(port, latency=LATENCY_SECONDS) as proxy:
        parent.send(proxy.server_port)
        parent.recv()
        parent.send(len(proxy.log))


def measure_waits(port: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    # In a process of its own, so that it does not compete for the interpreter with the loop.
    multiprocessing.get_context("spawn").Process(target=serve_with_latency, args=(port, theirs), daemon=True).start()
    batches = Loader(URL, 32, storage_options=options_for(ours.recv())).forever()
    first, waits, start = seconds(batches.__next__), [], time.perf_counter()
    for _ in range(STEPS):
        time.sleep(STEP_SECONDS)
        waits.append(seconds(batches.__next__))
    share = sum(waits) / (time.perf_counter() - start)
    del batches
    ours.send("stop")
    print(
        f"with 30 ms on each of {ours.recv()} requests, {STEPS} steps of 20 ms wait {share:.2%} of the time "
        f"(at most 1%); longest wait {max(waits) * 1000:.1f} ms; first batch {first:.2f} s"
    )


def random_datasets() -> Iterator[Path]:
    for tokens in (30_000_000, 160_000_000):
        with tempfile.TemporaryDirectory() as folder:
            yield random_dataset(Path(folder), tokens)


def main(dataset: str | None = None) -> None:
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    with tempfile.TemporaryDirectory() as folder, minio(Path(folder, "minio")) as port:
        fs = s3fs.S3FileSystem(**options_for(port))
        fs.mkdir(URL)
        for local in [Path(dataset)] if dataset else random_datasets():
            fs.put(f"{local}/", URL, recursive=True)
            compare_with_s3fs(port)
        measure_waits(port)


if __name__ == "__main__":
    main(*sys.argv[1:])
