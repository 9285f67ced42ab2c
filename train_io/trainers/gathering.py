"""Gathering a value for each row from all ranks, which in an epoch's last steps have unequal numbers of rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply


class RowGatherer:
    """For one batch. All processes must make theirs together. `rows` is 0 for filler."""

    def __init__(self, accelerator: Any, rank: int, rows: int) -> None:
        self._accelerator, self._gather = accelerator, accelerator.gather
        ranks, counts = self._gather(torch.tensor([[rank, rows]], device=accelerator.device)).cpu().T
        # Under tensor parallelism, several processes have the same rank and rows.
        first_processes = {rank: process for process, rank in reversed(list(enumerate(ranks.tolist())))}
        chosen = list(first_processes.values())
        self._rows_by_process = torch.zeros_like(counts)
        self._rows_by_process[chosen] = counts[chosen]
        self.own_rows = int(self._rows_by_process[accelerator.process_index])  # Those that count.

    def gather(self, tensors: Any) -> Any:
        """Each row once, and no filler."""
        return recursively_apply(self._gather_rows, tensors)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(max(1, int(self._rows_by_process.max())))
        evened = torch.atleast_1d(tensor)
        evened = evened[rows % len(evened)]  # Repeating suits a loss too, which comes as copies of the batch's mean.
        counted = rows < self._rows_by_process[:, None]
        return self._gather(evened)[counted.flatten()]

    @contextlib.contextmanager
    def in_place_of_accelerators(self) -> Iterator[None]:
        """For a loss that gathers its own metrics. A single number is a sum, to which filler adds nothing anyway."""

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            return self.gather(tensor) if tensor.ndim and self._rows_by_process.any() else self._gather(tensor)

        self._accelerator.gather = gather
        try:
            yield
        finally:
            del self._accelerator.gather
