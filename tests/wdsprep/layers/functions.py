"""Functions for `embed`, whose values follow from a row's number."""

import io

import numpy as np
import torch
from PIL import Image


def outputs_of(number):
    """One of each type and kind of shape."""
    return {
        "twice": torch.tensor(2 * number, dtype=torch.int32),
        "score": torch.tensor(number % 10 / 10),
        "even": torch.tensor(number % 2 == 0),
        "grid": torch.arange(6).view(2, 3).add(number / 7).bfloat16(),
        "steps": torch.full((number % 3, 2), number / 3, dtype=torch.float16),
    }


def of_number(device, log=None):
    def run(batch):
        rows = [outputs_of(number) for number in batch["number"].tolist()]
        if log:
            with open(log, "a") as file:
                print(*batch["number"].tolist(), file=file)
        outputs = {name: [row[name] for row in rows] for name in rows[0]}
        return {name: values if name == "steps" else torch.stack(values) for name, values in outputs.items()}

    return run


def evaluated(device, expression):
    """`expression` may use the batch's fields by their names."""
    return lambda batch: eval(expression, {"torch": torch, "np": np, **batch})


def pixels(row):
    return {"pixels": np.asarray(Image.open(io.BytesIO(row["jpg"]))), "noise": torch.rand(())}
