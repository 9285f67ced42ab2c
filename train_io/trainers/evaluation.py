"""One pass of a Hugging Face trainer over a Loader, in which each row counts once and filler does not count."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from transformers.trainer_pt_utils import find_batch_size

from train_io.loader import Loader
from train_io.trainers.gathering import RowGatherer


def without_valid(batch: Any) -> Any:
    """No model takes `valid`, and a batch has it by default."""
    if isinstance(batch, Mapping) and "valid" in batch:
        return {name: value for name, value in batch.items() if name != "valid"}
    return batch


class Evaluation(DataLoaderStateMixin):
    """Stands in for a prepared DataLoader. `gather` and `add_loss` concern the batch that it gave last."""

    def __init__(self, loader: Loader, accelerator: Any, in_stored_order: bool, adapt: Callable[[Any], Any]) -> None:
        self.loader, self._accelerator, self._in_stored_order = loader, accelerator, in_stored_order
        self.gradient_state = GradientState()
        self._adapt = adapt
        self._gatherer: RowGatherer
        self._loss_sum, self._loss_weight = 0.0, 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            with contextlib.closing(self.loader.evaluation_batches(self._in_stored_order)) as batches:
                for count, (loaded, is_filler) in enumerate(batches, 1):
                    batch = self._adapt(loaded)
                    rows = 0 if is_filler else find_batch_size(batch)
                    self._gatherer = RowGatherer(self._accelerator, self.loader.rank, rows)
                    self.end_of_dataloader = count == len(self)  # For `batch_eval_metrics`.
                    yield without_valid(batch)
        finally:
            self.end()

    def gather(self, tensors: Any) -> Any:
        return self._gatherer.gather(tensors)

    def add_loss(self, loss: torch.Tensor, weight: int) -> None:
        """`loss` is a mean over `weight` labels or rows."""
        if self._gatherer.own_rows and weight:
            self._loss_sum += float(loss) * weight
            self._loss_weight += weight

    def mean_loss(self) -> float:
        """Over the labels of all batches, so it does not depend on the number of ranks or on the batch size."""
        own = torch.tensor([[self._loss_sum, self._loss_weight]], dtype=torch.float32, device=self._accelerator.device)
        loss_sum, weight = self._accelerator.gather(own).cpu().double().sum(0)
        return float(loss_sum / weight)
