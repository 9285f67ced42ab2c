"""Embedding images in a whole write, against its two floors: the model alone, and decoding alone."""

import io
import multiprocessing
import statistics
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import corpus, photos
from benchmarks.bench import Bench
from benchmarks.embed_gpu import note_rates
from benchmarks.measure import CORES
from benchmarks.results import Results
from benchmarks.write_images import write

SIDE = 224
START_UP_PHOTOS = 8
DECODED_A_CORE = 1000


class Setting(NamedTuple):
    device: str
    precision: str
    tars: int
    photos_a_tar: int
    batch_sizes: tuple[int, ...]  # The model alone gets the fastest of these.
    model_photos: int  # Its cost an image does not depend on their number, so it gets fewer.


ON_CPU = Setting("cpu", "float32", 2, 112, (8, 32), 64)
ON_GPU = Setting("cuda:0", "half", 40, 3250, (256, 1024), 32_768)


def model_folder(bench: Bench) -> Path:
    """A seeded random CLIP whose image tower has ViT-B/32's shape."""
    from transformers import CLIPImageProcessorPil

    from tests.support.encoders import ALL_MERGES, save_clip

    def build(folder: Path) -> None:
        save_clip(folder, width=512, vision={}, merges=ALL_MERGES)
        CLIPImageProcessorPil().save_pretrained(folder)

    return corpus.built(bench.work / "image-clip", build)


def embed_images(bench: Bench, repeats: int, results: Results) -> None:
    """CLIP image embeddings, against the model alone and decoding alone. On a GPU if there is one."""
    import torch

    setting = ON_GPU if torch.cuda.is_available() else ON_CPU
    model, tars = model_folder(bench), photos.tars(bench, setting.tars, setting.photos_a_tar)
    timers = {
        "wdsprep write, beyond its start-up": _write_timer(bench, model, tars, setting),
        "the model alone": _model_timer(model, setting),
        "decoding and resizing alone": _decoding_timer(tars[0]),
    }
    rates = np.array([[timer() for timer in timers.values()] for _ in range(repeats)]).T.tolist()
    count = setting.tars * setting.photos_a_tar
    results.say(
        f"\nEmbed {count:,} JPEGs on {setting.device}, in {setting.precision} ({CORES} cores; median of {repeats})\n"
    )
    for name, each in zip(timers, rates, strict=True):
        note_rates(results, name, each)
    ours, model_alone, decoding = map(statistics.median, rates)
    if setting.device == "cpu":  # The two share the cores.
        results.at_least("against the sum of the floors' times", ours * (1 / model_alone + 1 / decoding), 0.9)
    else:
        results.at_least("against the slower floor", ours / min(model_alone, decoding), 0.9)


def _write_timer(bench: Bench, model: Path, tars: list[Path], setting: Setting) -> Callable[[], float]:
    """A function that times the whole command, less the same command for a few images."""
    embed = {"vector": {"model": str(model), "image": "{jpg}", "precision": setting.precision}}
    few = photos.tars(bench, 1, START_UP_PHOTOS)
    bench.warm_up()

    def rate() -> float:
        long, short = (write(bench, each, "--device", setting.device, embed=embed) for each in (tars, few))
        print(f"  {long.seconds:.1f} s, with a start-up of {short.seconds:.1f} s", flush=True)
        return (long.said["rows"] - short.said["rows"]) / (long.seconds - short.seconds)

    return rate


def _model_timer(folder: Path, setting: Setting) -> Callable[[], float]:
    """Its pixels wait on the device, and it stores nothing."""
    import torch
    from transformers import CLIPModel

    dtype = torch.float16 if setting.precision == "half" else torch.float32
    model: Any = CLIPModel.from_pretrained(folder, dtype=dtype)
    model.to(setting.device).eval()

    @torch.inference_mode()
    def rate_in_batches(size: int, count: int) -> float:
        pixels = torch.randn(size, 3, SIDE, SIDE).to(setting.device, dtype)
        start = time.perf_counter()
        vectors = [model.get_image_features(pixel_values=pixels).pooler_output for _ in range(count // size)]
        vectors[-1].cpu()  # It waits for the device.
        return count / (time.perf_counter() - start)

    rate_in_batches(setting.batch_sizes[0], setting.batch_sizes[0])
    return lambda: max(rate_in_batches(size, setting.model_photos) for size in setting.batch_sizes)


def _decoding_timer(tar: Path) -> Callable[[], float]:
    """A process a core, with the JPEGs in memory."""

    def rate() -> float:
        with multiprocessing.get_context("spawn").Pool(CORES) as pool:
            return sum(pool.map(_decoding_rate, [tar] * CORES))

    return rate


def _decoding_rate(path: Path) -> float:
    from PIL import Image

    with tarfile.open(path) as tar:
        files = [tar.extractfile(member) for member in tar if member.name.endswith(".jpg")]
        jpegs = [file.read() for file in files if file]
    start = time.perf_counter()
    for number in range(DECODED_A_CORE):
        image = Image.open(io.BytesIO(jpegs[number % len(jpegs)])).convert("RGB")
        np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return DECODED_A_CORE / (time.perf_counter() - start)
