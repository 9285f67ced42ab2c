"""Store states of version 4, of runs whose global batch has changed: python -m tests.stored.make_v4_states

It refuses to replace states/v4.json. Never change that file.
"""

import json
import tempfile
from pathlib import Path

from tests.stored.make_states import FOLDER, next_rows
from tests.support.shards import write_counting
from train_io import Loader, Mix

FILE = FOLDER / "v4.json"
RUNS = [f"{kind} {width}" for kind in ("dataset", "list", "mix") for width in ("narrow", "wide")]
STEPS_A_PHASE, STORED_STEPS = 5, 45


def loaders_in(folder, name):
    """One rank's loader for each batch size. The last is for a change of data after the stored state."""
    kind, width = name.split()
    large = write_counting(folder / "large", [2000, 3000, 1000], group=500)
    small = write_counting(folder / "small", [700], first=50_000, group=100)
    data = {"dataset": large, "list": [large, small], "mix": Mix({large: 6, small: 1}, 5000)}[kind]
    ranks = [3, 20, 100 if width == "narrow" else 150]
    settings = {"rank": 1, "seed": 3, "shuffle_buffer": 1000}
    loaders = [Loader(data, 2, world_size=count, **settings) for count in ranks]
    return [*loaders, Loader(Mix({large: 1, small: 1}, 3000), 2, world_size=ranks[-1], **settings)]


def stored_run(folder, name):
    *loaders, further = loaders_in(folder, name)
    state = loaders[0].state_dict()
    for loader in loaders:
        loader.load_state_dict(state)
        loader.skip(STEPS_A_PHASE)
        state = loader.state_dict()
    further.load_state_dict(state, allow_new_data=True)
    rows = {"next": loaders[-1].forever(), "further": further.forever()}
    return {"state": state} | {key: next_rows(batches, STORED_STEPS) for key, batches in rows.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = {name: stored_run(Path(scratch), name) for name in RUNS}
    with open(FILE, "x") as file:
        print(json.dumps(runs), file=file)
