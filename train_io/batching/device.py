"""Batches on a device: narrow arrays are copied to it, and are widened and derived there, a chunk at a time.

Nothing here reads a value on the device, so the host never waits for it. All work is queued by the consumer's thread,
on its current stream.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, assert_never

import numpy as np
import torch

from train_io.batching.batches import PlannedBatch, as_tensors, batches_of
from train_io.fields.deferred import (
    IGNORED,
    Deferred,
    DocumentPositions,
    Joined,
    Labels,
    Plan,
    Ready,
    RowPositions,
    Widened,
)

# Others get finished batches. On the CPU, NumPy is faster than this code, which tests run there by adding "cpu". MPS
# shares the host's memory, and XLA would compile anew for each count of documents.
DERIVING_DEVICES = {"cuda", "meta"}
# Only a copy from pinned memory overlaps with the work on the device.
PINNING_DEVICES = ("cuda", "xpu")


def to_device(value: Any, device: torch.device) -> Any:
    """Copy the tensors in a finished batch, without waiting for an accelerator."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and device.type in PINNING_DEVICES:
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, Mapping):
        return {name: to_device(each, device) for name, each in value.items()}
    if isinstance(value, list | tuple):
        moved = [to_device(each, device) for each in value]
        return getattr(value, "_make", type(value))(moved)  # A named tuple has _make.
    return value


def made_on(device: torch.device, planned: Iterable[PlannedBatch]) -> Iterator[dict[str, Any]]:
    """The batches, each as good as if it had been made by the call that asks for it.

    A plan's batches are made together. If the consumer changes its stream or inference mode, they are made again.
    """
    made_plan, made_context, batches = None, None, []
    for plan, number in planned:
        context = _current_stream(device), torch.is_inference_mode_enabled()
        if plan is not made_plan or context != made_context:
            made_plan, made_context, batches = plan, context, _Maker(device).batches(plan)
        yield batches[number]


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class _Maker:
    """Makes the fields of one plan. An array that several of them need is copied once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[int, torch.Tensor] = {}  # By the id of an array, which the plan keeps alive.

    def batches(self, plan: Plan) -> list[dict[str, Any]]:
        return list(batches_of({name: self._parts(field) for name, field in plan.items()}))

    def _parts(self, field: Joined | list[Any]) -> list[Any]:
        if not isinstance(field, Joined):
            return to_device(as_tensors(field), self._device)
        # The parts of `split` share a version counter: changing one batch would fail the backward pass of another.
        parts = self._make(field.whole).unsafe_split_with_sizes(field.sizes)
        return [part.unsqueeze(0) for part in parts] if field.is_one_row else list(parts)

    def _make(self, field: Deferred) -> torch.Tensor:
        match field:
            case Ready(array):
                return self._copy(array)
            case Widened(narrow):
                return self._widened(narrow)
            case Labels(ids, ignored, ignored_at):
                labels = self._widened(ids)
                if ignored is not None:
                    labels.masked_fill_(self._shared_copy(ignored), IGNORED)
                if len(ignored_at):
                    labels.view(-1).index_fill_(0, self._shared_copy(ignored_at), IGNORED)
                return labels
            case DocumentPositions(starts, shape):
                # A position is one more than the last, except at a start, where it falls back to 0.
                falls = 1 - np.diff(starts, prepend=-1)
                steps = torch.ones(math.prod(shape), dtype=torch.int64, device=self._device)
                return steps.scatter_(0, self._shared_copy(starts), self._copy(falls)).cumsum_(0).view(shape)
            case RowPositions(real):
                return self._widened(real).cumsum_(1).sub_(1).clamp_min_(0)
            case _:
                assert_never(field)

    def _widened(self, narrow: np.ndarray) -> torch.Tensor:
        wide = self._shared_copy(narrow).to(torch.int64, copy=True)
        if narrow.dtype in (np.uint16, np.uint32):  # They came as signed numbers.
            wide.bitwise_and_(np.iinfo(narrow.dtype).max)
        return wide

    def _shared_copy(self, array: np.ndarray) -> torch.Tensor:
        """Only to be read. Few of torch's kernels take unsigned types above uint8, so those come as signed ones."""
        if id(array) not in self._copies:
            is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
            self._copies[id(array)] = self._copy(array.view(f"i{array.itemsize}") if is_wide_unsigned else array)
        return self._copies[id(array)]

    def _copy(self, array: np.ndarray) -> torch.Tensor:
        """torch's pool of pinned memory reuses a block only after the event that it records behind the copy.

        So the block must be copied as the tensor that the pool gave, and not as one made from its NumPy view.
        """
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=self._device.type in PINNING_DEVICES)
        staged.numpy()[...] = array
        return staged.to(self._device, non_blocking=True)
