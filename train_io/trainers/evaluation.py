"""One pass of a Hugging Face trainer over a Loader, in which each row counts once and filler does not count."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from train_io.loader import Loader


def without_valid(batch: Any) -> Any:
    """No model takes `valid`, and a batch has it by default."""
    if isinstance(batch, Mapping) and "valid" in batch:
        return {name: value for name, value in batch.items() if name != "valid"}
    return batch


class Evaluation(DataLoaderStateMixin):
    """Stands in for a prepared DataLoader. `gather` and `add_loss` concern the batch that it gave last."""

    def __init__(self, loader: Loader, accelerator: Any, in_stored_order: bool) -> None:
        self.loader, self._accelerator, self._in_stored_order = loader, accelerator, in_stored_order
        self.gradient_state = GradientState()
        self._rows = 0  # That count, in this process's batch.
        self._rows_by_process = torch.zeros(0, dtype=torch.int64)
        self._loss_sum, self._loss_weight = 0.0, 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            with contextlib.closing(self.loader.evaluation_batches(self._in_stored_order)) as batches:
                for count, (batch, is_filler) in enumerate(batches, 1):
                    self._share_row_counts(0 if is_filler else find_batch_size(batch))
                    self.end_of_dataloader = count == len(self)  # For `batch_eval_metrics`.
                    yield without_valid(batch)
        finally:
            self.end()

    def _share_row_counts(self, rows: int) -> None:
        ranks, counts = self._from_all_processes([self.loader.rank, rows], torch.int64).T
        # Under tensor parallelism, several processes have the same rank and rows.
        first_processes = {rank: process for process, rank in reversed(list(enumerate(ranks.tolist())))}
        chosen = list(first_processes.values())
        self._rows_by_process = torch.zeros_like(counts)
        self._rows_by_process[chosen] = counts[chosen]
        self._rows = int(self._rows_by_process[self._accelerator.process_index])

    def gather(self, tensors: Any) -> Any:
        """The rows of all ranks, although ranks have unequal numbers of them in the last step."""
        return recursively_apply(self._gather_rows, tensors)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(max(1, int(self._rows_by_process.max())))
        evened = torch.atleast_1d(tensor)
        evened = evened[rows % len(evened)]  # Repeating suits a loss too, which comes as copies of the batch's mean.
        counted = rows < self._rows_by_process[:, None]
        return self._accelerator.gather(evened)[counted.flatten()]

    def add_loss(self, loss: torch.Tensor, weight: int) -> None:
        """`loss` is a mean over `weight` labels or rows."""
        if self._rows and weight:
            self._loss_sum += float(loss) * weight
            self._loss_weight += weight

    def mean_loss(self) -> float:
        """Over the labels of all batches, so it does not depend on the number of ranks or on the batch size."""
        sums = self._from_all_processes([self._loss_sum, self._loss_weight], torch.float32)
        loss_sum, weight = sums.double().sum(0)
        return float(loss_sum / weight)

    def _from_all_processes(self, numbers: list[float], dtype: torch.dtype) -> torch.Tensor:
        own = torch.tensor([numbers], dtype=dtype, device=self._accelerator.device)
        return self._accelerator.gather(own).cpu()
