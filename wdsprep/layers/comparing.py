"""Whether two sets of outputs for the same rows differ by more than rounding explains."""

from collections.abc import Sequence

import numpy as np

from train_io.format.bfloat16 import BFLOAT16, without_bfloat16

Arrays = Sequence[np.ndarray]  # One for each row.
# As shares of an output's length.
FLOAT32_NOISE = 1e-4
MOST_NOISE = 0.05  # Another batch changes a model in half precision by about a fifth of that.
_MOST_FLIPS = 0.1  # Of whole numbers, where rounding decides between near ties.


def is_whole(arrays: Arrays) -> bool:
    return arrays[0].dtype.kind in "biu"


def difference(first: Arrays, second: Arrays) -> float:
    """As a share of the first's length; for whole numbers, the share that differ."""
    if [(each.shape, each.dtype) for each in first] != [(each.shape, each.dtype) for each in second]:
        return np.inf
    ones, others = _flat(first), _flat(second)
    if np.array_equal(ones, others):
        return 0.0
    if is_whole(first):
        return float(np.mean(ones != others))
    return float(np.linalg.norm(ones - others) / max(np.linalg.norm(ones), np.linalg.norm(others)))


def resolution(arrays: Arrays) -> float:
    """How far float32's arithmetic, or one step of their own type, can move them."""
    if is_whole(arrays):
        return 0.0
    return max(FLOAT32_NOISE, 2.0**-7 if arrays[0].dtype == BFLOAT16 else float(np.finfo(arrays[0].dtype).eps))


def depends_on_batch(alone: Arrays, together: Arrays) -> bool:
    """For arrays of the same shapes."""
    changed, numbers = difference(alone, together), _flat(alone)
    if is_whole(alone):
        return changed > _MOST_FLIPS and round(changed * len(numbers)) > 1
    if changed > MOST_NOISE or changed <= resolution(alone) or len({each.shape for each in alone}) > 1:
        return changed > MOST_NOISE
    # Where all rows share a large offset, even another row's value is close.
    spread = np.linalg.norm(numbers.reshape(len(alone), -1).std(axis=0)) * np.sqrt(len(alone))
    return bool(resolution(alone) < spread / np.linalg.norm(numbers) < 2 * changed)


def _flat(arrays: Arrays) -> np.ndarray:
    flat = np.concatenate([without_bfloat16(each).ravel() for each in arrays])
    return flat if is_whole(arrays) else flat.astype(float)
