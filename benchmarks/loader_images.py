"""Decode and crop JPEGs in 2 workers: `sample_transform` against stock webdataset, on the same tars.

python -m benchmarks.loader_images READER FOLDER    times one reader
"""

import functools
import io
import itertools
import json
import random
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.bench import Bench
from benchmarks.measure import measure
from benchmarks.results import Results, alternate

PHOTOS, SHARD_PHOTOS, HEIGHT, WIDTH = 6000, 750, 256, 341
BATCH, WORKERS, CROP = 32, 2, 224
WARM_UP_SECONDS, TIMED_SECONDS = 1.0, 6.0
RATE = "images a second"


def write_photos(folder: Path) -> None:
    """Smooth shapes with grain, which make JPEGs about as large as photographs do."""
    import webdataset
    from PIL import Image

    import wdsprep

    noise = np.random.default_rng(0)
    with webdataset.ShardWriter(f"{folder}/%03d.tar", maxcount=SHARD_PHOTOS, verbose=0) as sink:
        for number in range(PHOTOS):
            shapes = Image.fromarray(noise.integers(0, 224, (24, 32, 3), np.uint8)).resize((WIDTH, HEIGHT))
            jpeg = io.BytesIO()
            grain = noise.integers(0, 24, (HEIGHT, WIDTH, 1), np.uint8)
            Image.fromarray(np.asarray(shapes) + grain).save(jpeg, "JPEG", quality=90)
            sink.write({"__key__": f"{number:06d}", "jpg": jpeg.getvalue(), "txt": f"photo number {number}"})
    wdsprep.index(f"{folder}/*.tar", folder)


def decode_and_crop(row: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    image = Image.open(io.BytesIO(row["jpg"])).convert("RGB")
    left, top = (random.randint(0, size - CROP) for size in image.size)
    return {"pixels": np.array(image.crop((left, top, left + CROP, top + CROP))), "txt": row["txt"].decode()}


def read_train_io(folder: str) -> Iterable[Any]:
    from train_io import Loader

    return Loader(folder, BATCH, fields=["jpg", "txt"], num_workers=WORKERS, sample_transform=decode_and_crop)


def read_webdataset(folder: str) -> Iterable[Any]:
    from torch.utils.data import DataLoader
    from webdataset import WebDataset

    samples = WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=100).shuffle(1000)
    return DataLoader(samples.map(decode_and_crop), BATCH, num_workers=WORKERS, persistent_workers=True)


def _rate(batches: Iterator[Any], seconds: float) -> float:
    images, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        pixels = next(batches)["pixels"]
        assert pixels.shape[1:] == (CROP, CROP, 3)
        images += len(pixels)
    return images / (time.perf_counter() - start)


READERS = {"train_io": read_train_io, "webdataset": read_webdataset}


def images(bench: Bench, repeats: int, results: Results) -> None:
    """Decoding and cropping JPEGs in 2 workers, against stock webdataset."""
    command = [sys.executable, "-m", "benchmarks.loader_images"]
    folder = corpus.built(bench.work / "photos", write_photos)
    runs = alternate({name: functools.partial(measure, [*command, name, folder]) for name in READERS}, repeats)
    rates = results.table(f"Decode and crop JPEGs in {WORKERS} workers, in batches of {BATCH}", runs, RATE)
    results.at_least("against stock webdataset", rates["train_io"] / rates["webdataset"], 1)


if __name__ == "__main__":
    reader, folder = sys.argv[1:]
    batches = itertools.chain.from_iterable(itertools.repeat(READERS[reader](folder)))
    _rate(batches, WARM_UP_SECONDS)
    print("RESULT", json.dumps({RATE: round(_rate(batches, TIMED_SECONDS))}))
