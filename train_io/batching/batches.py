"""How rows become batches of tensors."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from train_io.fields.deferred import Joined, Plan
from train_io.fields.selection import Fields
from train_io.reading.columns import Columns, Rows, detached, take_rows
from train_io.reading.values import is_numeric


class PlannedBatch(NamedTuple):
    """Batch `number` of `plan`, for device.py to make."""

    plan: Plan
    number: int


def discourage_heap_trimming() -> None:
    """Stop glibc from giving each batch's memory back to the system, as fresh pages cost several times the batch.

    It keeps twice the largest block that was ever freed. This one is never touched, so it costs no memory.
    """
    np.empty(16 << 20, np.uint8)


def collate(fields: Fields, rows: Rows) -> Iterator[dict[str, Any]]:
    """The batches that `rows` holds, each made when it is asked for."""
    for plan, _ in _plans(fields, rows.columns, rows):
        yield from batches_of({name: _parts(field) for name, field in plan.items()})


def plan_batches(fields: Fields, rows: Rows) -> list[PlannedBatch]:
    """The batches that `rows` holds, with the widening and deriving left for a device."""
    plans = _plans(fields, detached(rows.columns), rows)  # A plan outlives its chunk.
    return [PlannedBatch(plan, number) for plan, count in plans for number in range(count)]


def _plans(fields: Fields, columns: Columns, rows: Rows) -> Iterator[tuple[Plan, int]]:
    """Each plan with its number of batches: one plan for all of them, unless their shapes differ."""
    edges, valid = rows.edges.tolist(), rows.valid
    if fields.shapes_vary:
        for start, stop in pairwise(edges):
            yield fields.plan(take_rows(columns, slice(start, stop)), valid[start:stop], [stop - start]), 1
    else:
        yield fields.plan(columns, valid, [stop - start for start, stop in pairwise(edges)]), len(rows.sizes)


def _parts(field: Joined | list[Any]) -> Iterable[Any]:
    return map(torch.from_numpy, field.parts()) if isinstance(field, Joined) else as_tensors(field)


def batches_of(parts: dict[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """The batches, given each field's value in each of them."""
    for values in zip(*parts.values(), strict=True):
        yield dict(zip(parts, values))  # noqa: B905 (They match, and a keyword slows small batches.)


def with_tensors(values: dict[str, Any]) -> dict[str, Any]:
    return {name: as_tensors(value) for name, value in values.items()}


def as_tensors(value: Any) -> Any:
    """With a tensor in place of an array of numbers, also within lists."""
    if isinstance(value, list):
        return [as_tensors(each) for each in value]
    return torch.from_numpy(value) if is_numeric(value) else value
