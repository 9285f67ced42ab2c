"""A base whose rows tell their number, and recipes on it."""

from pathlib import Path

import numpy as np
import torch

import wdsprep
from tests.wdsprep.layers.functions import outputs_of
from tests.wdsprep.support import jsonl
from train_io import Loader

FUNCTIONS = Path(__file__).with_name("functions.py")
ANIMALS = ["cat", "dog", "owl"]
ROWS = 90


def write_base(folder, url=None, rows=ROWS, first=0, **keys):
    """Without tokens, in several shards. The key train_N has the number `first` + N."""
    numbers = range(first, first + rows)
    table = [{"n": n, "animal": ANIMALS[n % 3], "stars": 1 + n % 5, "word": f"w{n % 4}"} for n in numbers]
    keep = {
        "number": {"number": "{n}", "dtype": "int32"},
        "animal": {"number": "{animal}", "classes": ANIMALS},
        "stars": {"number": "{stars}", "classes": "auto"},
        "word": "{word}",
    }
    recipe = {"sources": {"a": {"files": jsonl(folder / "a.jsonl", table)}}, "keep": keep, "shuffle": False, **keys}
    url = url or folder / "base"
    wdsprep.write({"output": {"shard_size": 100_000}} | recipe, url, workers=1, overwrite=True)
    return url


def of_number(**keys):
    return {"fn": f"{FUNCTIONS}:of_number", "inputs": ["number"], "batch_size": 4, **keys}


def evaluated(expression, *inputs, **keys):
    return {"fn": f"{FUNCTIONS}:evaluated", "args": {"expression": expression}, "inputs": inputs or ["number"], **keys}


def write_layer(base, url, where=None, workers=1, overwrite=False, **keys):
    wdsprep.write({"base": base, "filter": {"where": where}, **keys}, url, workers=workers, overwrite=overwrite)
    return url


def stored(url, field="number", **settings):
    """Its values, in the order of the rows."""
    values = [value for batch in Loader(url, 16, fields=[field], shuffle=False, **settings) for value in batch[field]]
    return [value.tolist() if torch.is_tensor(value) else value for value in values]


def checked_numbers(batch):
    """Of the real rows, each of whose fields `new_...` must be what the function gives for that row alone."""
    numbers = batch["number"].tolist()
    for row, number in enumerate(numbers):
        for name, expected in outputs_of(number).items():
            expected = expected.long() if expected.dtype == torch.int32 else expected
            torch.testing.assert_close(batch[f"new_{name}"][row], expected, rtol=0, atol=0)
    return np.array(numbers)[batch["valid"].numpy()].tolist()
