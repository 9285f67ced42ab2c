"""Store tiny datasets and loader states of format version 3: python -m tests.stored.make_v3"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import wdsprep
from tests.stored.make_v2 import next_rows
from tests.support.images import drawn, encoded
from tests.support.media import save_members
from tests.support.shards import npy
from train_io import Loader

KEEP = {
    "jpg": {"image": "{number}.png"},
    "cls": {"number": "{parity}", "classes": "auto"},
    "txt": "{parity}",
    "json": "{grid}",
    "wav": {"bytes": "{number}.png"},
    "grid": {"array": "{grid}", "dtype": "float16"},
    "flags": {"array": "{flags}"},
    "pages": {"images": "{pages}.png"},
}


def loader_for(folder):
    return Loader(folder, batch_size=2, seed=3, fields=["__index__", "grid", "valid"])


def make(folder):
    with open("rows.jsonl", "w") as file:
        for number in range(5):
            Path(f"{number}.png").write_bytes(encoded(drawn("red", "square", 4 + number), "PNG"))
            row = {"number": number, "parity": ["even", "odd"][number % 2], "grid": [[number, 0.5], [1, 2]]}
            print(json.dumps(row | {"flags": [True] * number, "pages": list(range(number % 3))}), file=file)
    wdsprep.write({"sources": {"a": {"files": "rows.jsonl"}}, "keep": KEEP, "dedup": True}, folder / "media")
    (folder / "tars").mkdir()
    members = {f"{number}.grid.npy": npy(np.full(2, number, np.int8)) for number in range(5)}
    wdsprep.index(save_members(folder / "tars/0.tar", members), folder / "indexed")
    states = {}
    for name in ("media", "indexed"):
        loader = loader_for(folder / name)
        batches = loader.forever()
        next_rows(batches, 4)
        states[name] = {"state": loader.state_dict(), "next": next_rows(batches, 4)}
    (folder / "states.json").write_text(json.dumps(states) + "\n")


if __name__ == "__main__":
    target = Path(__file__).parent.absolute() / "v3"
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make(target)
