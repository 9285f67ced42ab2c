"""Store tiny datasets of format version 4, on those of version 3, and their states: python -m tests.stored.make_v4"""

import json
from pathlib import Path

import torch

import wdsprep
from tests.stored.make_v2 import next_rows
from train_io import Interleaved, Loader

HERE = Path(__file__).parent.absolute()
FOLDER = HERE / "v4"
COLUMNS = {"fn": f"{__file__}:columns", "inputs": ["__index__"]}


def columns(device):
    def run(batch):
        numbers = batch["__index__"]
        return {"number": numbers, "half": (numbers / 2).bfloat16(), "ones": [torch.ones(n % 2 + 1) for n in numbers]}

    return run


def loader_for(name):
    if name == "interleaved":
        return Interleaved([loader_for("subset"), loader_for("on_tars")], seed=5)
    return Loader(FOLDER / name, batch_size=2, seed=3, fields=["__index__", "new_number", "new_half", "valid"])


def make():
    kept = {"where": {"__index__": [0, 1, 3, 4]}}
    wdsprep.write({"base": HERE / "v3/media", "embed": {"new": COLUMNS}, "filter": kept}, FOLDER / "columns")
    wdsprep.write({"base": FOLDER / "columns", "filter": {"where": {"cls": "even"}}}, FOLDER / "subset")
    wdsprep.write({"base": HERE / "v3/indexed", "embed": {"new": COLUMNS}}, FOLDER / "on_tars")
    states = {}
    for name in ("columns", "subset", "on_tars", "interleaved"):
        loader = loader_for(name)
        batches = loader.forever()
        next_rows(batches, 5)
        states[name] = {"state": loader.state_dict(), "next": next_rows(batches, 12)}
    (FOLDER / "states.json").write_text(json.dumps(states) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir()
    make()
