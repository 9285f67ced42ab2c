"""How tensors reach a device."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

PINNING_DEVICES = ("cuda", "xpu")  # Only a copy from pinned memory overlaps with the work on the device.


def to_device(value: Any, device: torch.device) -> Any:
    """Copy the tensors in a batch, on the current stream and without waiting for an accelerator."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and device.type in PINNING_DEVICES:
            return _pinned(value).to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, Mapping):
        return {name: to_device(each, device) for name, each in value.items()}
    if isinstance(value, list | tuple):
        moved = [to_device(each, device) for each in value]
        return getattr(value, "_make", type(value))(moved)  # A named tuple has _make.
    return value


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy makes the copy where it can, since `pin_memory` leaves a thread spinning on every core.

    torch reuses the pinned block, though not before the device has read it.
    """
    if type(tensor) is torch.Tensor:  # A subclass, such as torchvision's boxes, must keep its type.
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no bfloat16, sparse arrays or gradients.
            values, pinned = tensor.numpy(), torch.empty_like(tensor, pin_memory=True)
            np.copyto(pinned.numpy(), values)
            return pinned
    return tensor.pin_memory()
