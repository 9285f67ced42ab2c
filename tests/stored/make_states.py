"""The data of states/v1.json and v2.json, at a global batch above 256. Never change those files.

Each holds the state 10 steps before the end of the second epoch, and the next 20 batches of 4 rows of rank 17 of 80.
"""

from pathlib import Path

from tests.support.shards import write_counting
from train_io import Mix

FOLDER = Path(__file__).parent / "states"


def data_in(folder):
    """Counting rows that are the same wherever they are written."""
    large = write_counting(folder / "large", [9000, 12_000, 3000], group=500)
    small = write_counting(folder / "small", [700], first=50_000, group=100)
    return {"dataset": large, "mix": Mix({large: 9, small: 1}, epoch_size=25_000)}


def next_rows(batches, count):
    return [next(batches)["input_ids"][:, 0].tolist() for _ in range(count)]
