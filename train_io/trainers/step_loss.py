"""The part of LoaderMixin that makes a step's loss the mean over all its real labels or rows, without filler."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from train_io.fields.tokens import IGNORED
from train_io.loading.resumable import Resumable
from train_io.trainers.evaluation import without_valid
from train_io.trainers.model_checks import is_causal

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class StepLossMixin(_Trainer):
    # Of the step and the batch under way, where the loss is each batch's own mean.
    _step_weight: torch.Tensor | None = None
    _batch_weight = 0
    _batch_is_filler = False

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        # Around a subclass's own compute_loss too, which is given no `valid`.
        self.compute_loss = functools.partial(self._loss_without_filler, self.compute_loss)  # type: ignore[method-assign]

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        batches, label_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._step_weight = None
        if isinstance(self.train_dataset, Resumable) and not self._loss_uses(label_count):
            own = torch.tensor(sum(map(self._weight_of, batches)), dtype=torch.float32, device=device)
            # DDP averages gradients over the ranks, so this is their mean and not their sum.
            self._step_weight = self.accelerator.reduce(own, "mean") if self.args.average_tokens_across_devices else own
        return batches, label_count

    def _get_num_items_in_batch(self, batch_samples: list[Any], *arguments: Any, **settings: Any) -> Any:
        counted = [_uncounted_if_filler(batch) for batch in batch_samples]
        return super()._get_num_items_in_batch(counted, *arguments, **settings)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **settings: Any) -> Any:
        if isinstance(self.train_dataset, Resumable):
            self._batch_is_filler = _is_filler(inputs)
            self._batch_weight = 0 if self._step_weight is None else self._weight_of(inputs)
            inputs = without_valid(inputs)
        return super().training_step(model, inputs, *arguments, **settings)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """A loss that is the batch's own mean gets the batch's share of the step."""
        if self._step_weight is None or not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        result = super().compute_loss(model, inputs, return_outputs)
        mean, outputs = result if return_outputs else (result, None)
        share = self._batch_weight / self._step_weight if self._batch_weight else 0
        loss = (mean if self._batch_weight else mean.nan_to_num()) * share * self._later_divisor(num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _loss_without_filler(self, compute_loss: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
        """Filler still takes its backward pass, which the other ranks wait for."""
        is_filler, self._batch_is_filler = self._batch_is_filler, False
        loss = compute_loss(*arguments, **settings)
        return loss.nan_to_num() * 0 if is_filler else loss

    def _loss_uses(self, label_count: Any) -> bool:
        """Of transformers' models, only causal language models all use the count. BERT and T5 discard it."""
        discards = hasattr(self.model, "can_generate") and not is_causal(self.model)
        return self.compute_loss_func is not None or (label_count is not None and not discards)

    def _weight_of(self, batch: Any) -> int:
        """The count of what a batch's loss is a mean over: its labels, or else its rows."""
        if not isinstance(batch, Mapping):
            return 1
        if _is_filler(batch):
            return 0
        labels = batch.get("labels")
        if not torch.is_tensor(labels):
            return find_batch_size(batch) or 1
        learnt = labels[..., 1:] if labels.ndim > 1 and self._loss_shifts_labels else labels
        return int((learnt != IGNORED).sum())

    def _later_divisor(self, label_count: Any) -> int:
        """What Trainer will divide a loss by, where it does not take that for a share of the step already."""
        is_share = self.loss_is_scaled_for_ga
        if is_share is None:
            is_share = self.model_accepts_loss_kwargs and label_count is not None
        return 1 if is_share else self.current_gradient_accumulation_steps


def _is_filler(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "valid" in batch and not batch["valid"].any()


def _uncounted_if_filler(batch: Any) -> Any:
    """A label that is a fraction stays that of the row that fills in, and Trainer would count it."""
    if _is_filler(batch) and torch.is_tensor(batch.get("labels")):
        return {**batch, "labels": torch.full_like(batch["labels"], IGNORED)}
    return batch
