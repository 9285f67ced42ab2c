"""Examples of dropped rows, for `report`."""

import contextlib

import numpy as np

from train_io.format.manifest import DroppedExample
from wdsprep.images.checks import BadImageError
from wdsprep.images.pixels import thumbnail

TEXT_BYTES = 300


def dropped_example(reason: str, origin: str, text: np.ndarray, image: bytes | None) -> DroppedExample:
    example = DroppedExample(reason, origin, text[:TEXT_BYTES].tobytes().decode(errors="ignore"))
    if image:
        with contextlib.suppress(BadImageError):
            example.thumbnail = thumbnail(image)
    return example
