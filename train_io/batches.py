"""How rows become batches of tensors."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from train_io.fields import Fields
from train_io.reading.columns import Rows, take_rows
from train_io.reading.values import is_numeric


def collate(fields: Fields, rows: Rows) -> list[dict[str, Any]]:
    """The batches that `rows` holds."""
    cuts = [slice(start, stop) for start, stop in pairwise(rows.edges.tolist())]
    valid = rows.valid
    if fields.depend_on_batch:
        return [with_tensors(fields.values(take_rows(rows.columns, cut), valid[cut])) for cut in cuts]
    # Deriving each field once for many batches matters where they are small.
    batches: list[dict[str, Any]] = [{} for _ in cuts]
    for name, values in fields.values(rows.columns, valid).items():
        is_array = isinstance(values, np.ndarray)
        for batch, cut in zip(batches, cuts, strict=True):
            batch[name] = torch.from_numpy(values[cut]) if is_array else values[cut]
    return batches


def with_tensors(values: dict[str, Any]) -> dict[str, Any]:
    """With a tensor in place of each array of numbers, also within a list."""
    return {name: _tensor(value) for name, value in values.items()}


def _tensor(value: Any) -> Any:
    if isinstance(value, list):
        return [_tensor(each) for each in value]
    return torch.from_numpy(value) if is_numeric(value) else value


def to_device(value: Any, device: torch.device) -> Any:
    """Copy the tensors in a batch, without waiting for an accelerator."""
    if isinstance(value, torch.Tensor):
        # Only a copy from pinned memory overlaps with the work on the device.
        if value.is_cpu and device.type in ("cuda", "xpu"):
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, Mapping):
        return {name: to_device(each, device) for name, each in value.items()}
    if isinstance(value, list | tuple):
        moved = [to_device(each, device) for each in value]
        return getattr(value, "_make", type(value))(moved)  # A named tuple has _make.
    return value
