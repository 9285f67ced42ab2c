"""How rows become batches of tensors."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from train_io.fields.selection import Fields
from train_io.format.bfloat16 import BFLOAT16
from train_io.reading.columns import Columns, Rows, take_rows
from train_io.reading.values import is_numeric


def discourage_heap_trimming() -> None:
    """Stop glibc from giving each batch's memory back to the system, as fresh pages cost several times the batch.

    It keeps twice the largest block that was ever freed. This one is never touched, so it costs no memory.
    """
    np.empty(16 << 20, np.uint8)


def collate(fields: Fields, rows: Rows) -> Iterator[dict[str, Any]]:
    """The batches that `rows` holds, each made when it is asked for."""
    edges, valid = rows.edges.tolist(), rows.valid
    if fields.shapes_vary:
        for start, stop in pairwise(edges):
            yield from _batches(fields, take_rows(rows.columns, slice(start, stop)), valid[start:stop], [stop - start])
    else:
        yield from _batches(fields, rows.columns, valid, np.diff(edges).tolist())


def _batches(fields: Fields, columns: Columns, valid: np.ndarray, batch_rows: list[int]) -> Iterator[dict[str, Any]]:
    by_field = fields.batch_values(columns, valid, batch_rows)
    tensors = [
        map(torch.from_numpy if name in fields.token_fields else as_tensors, by_field[name]) for name in by_field
    ]
    for values in zip(*tensors, strict=True):
        yield dict(zip(by_field, values))  # noqa: B905 (They match, and a keyword slows small batches.)


def with_tensors(values: dict[str, Any]) -> dict[str, Any]:
    return {name: as_tensors(value) for name, value in values.items()}


def as_tensors(value: Any) -> Any:
    """With a tensor in place of an array of numbers, also within lists."""
    if isinstance(value, list):
        return [as_tensors(each) for each in value]
    if not is_numeric(value):
        return value
    if value.dtype == BFLOAT16:
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)
