"""Store states of the current version for a global batch above 256: python -m tests.stored.make_states

Run it once for each new state version, and never change what an earlier run stored.
"""

import json
import tempfile
from pathlib import Path

from tests.support.shards import write_counting
from train_io import Loader, Mix
from train_io.state import STATE_VERSION

FOLDER = Path(__file__).parent / "states"


def loaders_in(folder):
    """One of 80 ranks, on counting rows that are the same wherever they are written."""
    large = write_counting(folder / "large", [9000, 12_000, 3000], group=500)
    small = write_counting(folder / "small", [700], first=50_000, group=100)
    urls = {"dataset": large, "mix": Mix({large: 9, small: 1}, epoch_size=25_000)}
    return {name: Loader(url, 4, rank=17, world_size=80, seed=3) for name, url in urls.items()}


def next_rows(batches, count):
    return [next(batches)["input_ids"][:, 0].tolist() for _ in range(count)]


if __name__ == "__main__":
    states = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, loader in loaders_in(Path(scratch)).items():
            batches = loader.forever()
            next_rows(batches, 2 * len(loader) - 10)
            states[name] = {"state": loader.state_dict(), "next": next_rows(batches, 20)}  # On into the next epoch.
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"v{STATE_VERSION}.json", "x") as file:
        print(json.dumps(states), file=file)
