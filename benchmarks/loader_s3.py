"""The loader on a local MinIO: its rate against bare s3fs, and its start and a loop's waits under added latency.

    python -m benchmarks.loader_s3 [DATASET]

It needs `minio` on PATH. Without a dataset it writes two of random tokens: one of the benchmark corpus's size, which
is a single window, and a larger one.
"""

import contextlib
import functools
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

from benchmarks.loader_scale import random_dataset, repeat_shards
from tests.support.processes import free_port, wait_for_port
from tests.support.proxy import Proxy
from tests.support.shards import write_counting
from train_io import Loader, Mix

URL = "s3://benchmark/data"
FIELDS = ["input_ids"]
KEYS = {"key": "dummy-access-key", "secret": "dummy-secret-key"}
REPEATS = 7
MIXED_DATASETS = 200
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
    fs = s3fs.S3FileSystem(**options_for(port))
    loader = Loader(URL, 32, fields=FIELDS, storage_options=options_for(port))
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
        while parent.recv():
            parent.send((len(proxy.log), proxy.bytes_down()))


@contextlib.contextmanager
def latency(port: int) -> Iterator[tuple[dict[str, Any], Callable[[], tuple[int, int]]]]:
    """The options for a slow way to the server, and a function that gives the requests and bytes so far."""
    ours, theirs = multiprocessing.Pipe()
    # In a process of its own, so that it does not compete for the interpreter with the loop.
    multiprocessing.get_context("spawn").Process(target=serve_with_latency, args=(port, theirs), daemon=True).start()

    def traffic() -> tuple[int, int]:
        ours.send(True)
        return ours.recv()

    yield options_for(ours.recv()), traffic
    ours.send(False)


def measure_first_batch(port: int, folder: Path) -> None:
    """On 40 shards of the default size, so that every lane needs an index of its own."""
    (folder / "long").mkdir()
    repeat_shards(random_dataset(folder, 100_000_000, shard_size="256MB"), folder / "long", 10**10)
    fs = s3fs.S3FileSystem(**options_for(port))
    fs.put(f"{folder}/random/", f"{URL}-long", recursive=True)
    fs.put(f"{folder}/long/manifest.json", f"{URL}-long/manifest.json")
    for name, url in {"one dataset": f"{URL}-long", "a Mix": Mix({f"{URL}-long": 3, URL: 1}, 10**6)}.items():
        with latency(port) as (options, traffic):
            batches = iter(Loader(url, 32, fields=FIELDS, storage_options=options))
            wait, (_, size) = seconds(batches.__next__), traffic()
            batches.close()
        print(
            f"with 30 ms on each request, {name}: the first batch of 32 comes after {wait:.2f} s and "
            f"{size / 1e6:.1f} MB (at most 40)"
        )


def measure_opening(port: int, folder: Path) -> None:
    for number in range(MIXED_DATASETS):
        write_counting(folder / "mix" / str(number), [8], first=8 * number)
    s3fs.S3FileSystem(**options_for(port)).put(f"{folder}/mix/", f"{URL}-mix", recursive=True)
    mix, times = Mix({f"{URL}-mix/{number}": 1 for number in range(MIXED_DATASETS)}, 10**6), []
    for _ in range(3):
        with latency(port) as (options, traffic):  # A new port, and so a new client.
            times.append(seconds(functools.partial(Loader, mix, 32, storage_options=options)))
            requests, _ = traffic()
    print(
        f"with 30 ms on each of {requests} requests, a Mix of {MIXED_DATASETS} opens in "
        f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}; at most 3)"
    )


def measure_waits(options: dict[str, Any], traffic: Callable[[], tuple[int, int]]) -> None:
    batches = Loader(URL, 32, fields=FIELDS, storage_options=options).forever()
    first, waits, start = seconds(batches.__next__), [], time.perf_counter()
    for _ in range(STEPS):
        time.sleep(STEP_SECONDS)
        waits.append(seconds(batches.__next__))
    share = sum(waits) / (time.perf_counter() - start)
    del batches
    print(
        f"with 30 ms on each of {traffic()[0]} requests, {STEPS} steps of 20 ms wait {share:.2%} of the time "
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
        with latency(port) as (options, traffic):
            measure_waits(options, traffic)
        measure_first_batch(port, Path(folder))
        measure_opening(port, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
