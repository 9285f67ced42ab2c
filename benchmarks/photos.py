"""Tars of JPEGs with captions, as img2dataset writes them."""

import hashlib
import io
import itertools
from pathlib import Path

import numpy as np

from benchmarks import corpus
from benchmarks.bench import Bench
from benchmarks.corpus import captions

SMALL, LARGE = (256, 256), (5000, 4000)  # About 25 KB, and 4 MB.
_DRAWN_PIXELS = 20 * 10**6  # Further photos repeat these pixels, and differ in a comment.
_COMMENT = b"\xff\xfe\x00\x0b%09d"  # A JPEG's marker, the length of the rest, and a number.


def tars(bench: Bench, count: int, photos_a_tar: int, size: tuple[int, int] = SMALL) -> list[Path]:
    def build(folder: Path) -> None:
        from webdataset import ShardWriter

        drawn = itertools.cycle(_jpeg(seed, *size) for seed in range(_DRAWN_PIXELS // (size[0] * size[1])))
        with ShardWriter(f"{folder}/%05d.tar", maxcount=photos_a_tar, verbose=0) as sink:
            for number, (caption, jpeg) in enumerate(zip(captions(count * photos_a_tar), drawn, strict=False)):
                sink.write(_sample(f"{number:09d}", jpeg[:2] + _COMMENT % number + jpeg[2:], caption, size))

    return sorted(corpus.built(bench.work / f"photo-tars-{count}x{photos_a_tar}-{size[0]}px", build).glob("*.tar"))


def _jpeg(seed: int, width: int, height: int) -> bytes:
    """Smooth shapes with grain, which take about as many bytes as a photograph does."""
    from PIL import Image

    noise, jpeg = np.random.default_rng(seed), io.BytesIO()
    shapes = Image.fromarray(noise.integers(0, 224, (24, 24, 3), np.uint8)).resize((width, height))
    grain = noise.integers(0, 10, (height, width, 1), np.uint8)
    Image.fromarray(np.asarray(shapes) + grain).save(jpeg, "JPEG", quality=93)
    return jpeg.getvalue()


def _sample(key: str, jpeg: bytes, caption: str, size: tuple[int, int]) -> dict:
    sides = dict(zip(("width", "height", "original_width", "original_height"), size * 2, strict=True))
    about = {"caption": caption, "url": f"https://example.org/{key}.jpg", "key": key, "status": "success"}
    about |= {"error_message": None, "exif": "{}", "sha256": hashlib.sha256(jpeg).hexdigest()}
    return {"__key__": key, "jpg": jpeg, "json": about | sides, "txt": caption}
