"""LoaderMixin: a trainer takes its batches from a Loader, and keeps the loader's state in its checkpoints."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from transformers import TrainerCallback

from train_io.interleaved import Interleaved
from train_io.loader import Loader
from train_io.loading.ranks import SEQUENCE_PARALLEL, DataParallelRank
from train_io.loading.resumable import Resumable
from train_io.order.state import TRAINER_KEY
from train_io.trainers.evaluation import Evaluation
from train_io.trainers.gathering import RowGatherer
from train_io.trainers.model_checks import require_documents_apart
from train_io.trainers.preferences import stacked_pairs
from train_io.trainers.step_loss import StepLossMixin
from train_io.trainers.trl_support import is_dpo, parameter_names, stand_in_for_loader, with_countable_tokens


class LoaderMixin(StepLossMixin):
    """Lets a trainer take Loaders as `train_dataset` and `eval_dataset`. It treats other datasets as before.

    The trainer neither shards nor batches a Loader again, and its checkpoints keep the training loader's state.

    >>> class Trainer(LoaderMixin, trl.SFTTrainer): ...
    >>> Trainer(model=model, args=arguments, train_dataset=Loader(url, 8)).train()
    """

    _evaluation: Evaluation | None = None  # The one under way.
    _stand_in: Any = None

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        classes = type(self).__mro__
        names = parameter_names(classes[classes.index(LoaderMixin) :])
        given = dict(zip(names, arguments, strict=False)) | settings
        if isinstance(given.get("train_dataset"), Resumable) and hasattr(super(), "_prepare_dataset"):
            self._stand_in = stand_in_for_loader(given.get("args"))
            if "train_dataset" in settings:
                settings["train_dataset"] = self._stand_in
            else:
                at = names.index("train_dataset")
                arguments = (*arguments[:at], self._stand_in, *arguments[at + 1 :])
        super().__init__(*arguments, **settings)
        if self._stand_in is not None:
            self.train_dataset = given["train_dataset"]
        self._keep_state = _KeepState(self)
        self.add_callback(self._keep_state)

    # Training.

    def train(self, *arguments: Any, allow_new_data: bool = False, **settings: Any) -> Any:
        """With `allow_new_data`, the checkpoint may be from other weights or datasets."""
        self._keep_state.allow_new_data = allow_new_data
        return super().train(*arguments, **settings)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Resumable):
            return super().get_train_dataloader()
        self._require_our_ranks(loader)
        accumulation = self.args.gradient_accumulation_steps
        if accumulation % loader.micro_batches:
            raise ValueError(
                f"the Loader's step has {loader.micro_batches} batches, and gradient_accumulation_steps is "
                f"{accumulation}, so a checkpoint could fall within a step. Give the Loader "
                f"global_batch_size={self.get_total_train_batch_size(self.args)}."
            )
        return _Stream(loader, self._adapted)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Stream):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        loader = self.train_dataset
        if not isinstance(loader, Resumable):
            return super().get_total_train_batch_size(args)
        return loader.step_rows // loader.micro_batches * args.gradient_accumulation_steps

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Stream | Evaluation):
            return dataloader.loader.epoch_rows
        return super().num_examples(dataloader)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **settings: Any) -> Any:
        if not isinstance(self.train_dataset, Resumable):
            return super().training_step(model, inputs, *arguments, **settings)
        self._require_documents_apart(self.train_dataset, inputs)
        inputs = inputs if self._stand_in is None else with_countable_tokens(inputs)
        with self._gathering_pairs(self.train_dataset, inputs):
            return super().training_step(model, inputs, *arguments, **settings)

    def _adapted(self, batch: Any) -> Any:
        return stacked_pairs(batch) if is_dpo(self) else batch

    def _gathering_pairs(self, loader: Resumable, batch: Any) -> AbstractContextManager[None]:
        """DPOTrainer gathers a reward for each pair, and expects as many from every rank."""
        if not is_dpo(self):
            return contextlib.nullcontext()
        pairs = len(batch["input_ids"]) // 2 if batch["completion_mask"].any() else 0
        return RowGatherer(self.accelerator, loader.rank, pairs).in_place_of_accelerators()

    def _require_our_ranks(self, loader: Resumable) -> None:
        if self.get_sp_size() > 1:
            raise ValueError(SEQUENCE_PARALLEL)
        peers = self.get_tp_size() * self.get_cp_size()
        expected = DataParallelRank.of_peers("the trainer", self.args.process_index, self.args.world_size, peers)
        expected.require(loader.rank, loader.world_size)

    def _require_documents_apart(self, loader: Resumable, batch: Any) -> None:
        if not isinstance(batch, Mapping) or "use_cache" not in batch:  # Its positions do not restart.
            return
        if "cu_seq_lens_q" in batch and self.args.n_gpu > 1:
            raise ValueError(
                f"one process has {self.args.n_gpu} GPUs, and DataParallel would cut up the lengths of a flattened "
                "batch. Start the job with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        if not loader.attend_across:
            require_documents_apart(self.model, batch)

    # Evaluation.

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        _refuse_interleaved(dataset)
        if not isinstance(dataset, Loader):
            return super().get_eval_dataloader(eval_dataset)
        self._require_our_ranks(dataset)
        return Evaluation(dataset, self.accelerator, in_stored_order=False, adapt=self._adapted)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        _refuse_interleaved(test_dataset)
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        self._require_our_ranks(test_dataset)
        if test_dataset.micro_batches > 1:
            raise ValueError("predictions would not come in the order of the rows. Leave global_batch_size unset.")
        return Evaluation(test_dataset, self.accelerator, in_stored_order=True, adapt=self._adapted)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self._evaluation, self.gather_function = None, self.accelerator.gather_for_metrics
        if f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        return output

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **settings: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *arguments, **settings)
        self._require_documents_apart(self._evaluation.loader, inputs)
        weight = self._weight_of(inputs)  # Before a trainer can take the labels out.
        with self._gathering_pairs(self._evaluation.loader, inputs):
            loss, *outputs = super().prediction_step(model, inputs, *arguments, **settings)
        if loss is not None:
            self._evaluation.add_loss(loss, weight)
        return loss, *outputs

    def _get_num_items_in_batch(self, *arguments: Any, **settings: Any) -> Any:
        """Without a count over all ranks, a batch's loss is its own mean, which is what `add_loss` takes."""
        return None if self._evaluation is not None else super()._get_num_items_in_batch(*arguments, **settings)

    # TRL would tokenize, pack and inspect a dataset.

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **settings: Any) -> Any:
        if isinstance(dataset, Resumable) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **settings)

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, Any], *arguments: Any) -> None:
        others = {name: dataset for name, dataset in datasets.items() if not isinstance(dataset, Resumable)}
        super()._reject_skip_prepare_without_labels(others, *arguments)


def _refuse_interleaved(dataset: Any) -> None:
    if isinstance(dataset, Interleaved):
        raise ValueError("a trainer evaluates one Loader at a time. Give a Loader of all the rows, or a dict of them.")


class _Stream:
    """The training loader, as the trainer sees it: each of its epochs is the next `len` batches of one endless stream.

    A trainer works out its epoch from its count of steps. After a skip or a change of data, that is not the loader's.
    """

    def __init__(self, loader: Resumable, adapt: Callable[[Any], Any]) -> None:
        self.loader, self._adapt = loader, adapt
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._batches = self._batches or self.loader.forever()
        return map(self._adapt, itertools.islice(self._batches, len(self)))


class _KeepState(TrainerCallback):
    """Keeps the training loader's state in the trainer's state, which every checkpoint holds."""

    def __init__(self, trainer: LoaderMixin) -> None:
        self._trainer = trainer
        self.allow_new_data = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self._trainer.train_dataset
        if not isinstance(loader, Resumable) or not state.global_step:
            return
        if TRAINER_KEY in state.stateful_callbacks:
            saved = state.stateful_callbacks[TRAINER_KEY]
            _require_same_steps(saved, loader, self._trainer.get_total_train_batch_size(args))
            loader.load_state_dict(saved["loader"], allow_new_data=self.allow_new_data)
        elif not args.ignore_data_skip:
            raise ValueError(
                "the checkpoint has no Loader's place, so rows would be repeated. Resume from one that was saved with "
                "LoaderMixin, or set ignore_data_skip=True to start its epoch again."
            )
        elif not loader.data_changes:
            loader.set_epoch(int(state.epoch or 0))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self._trainer.train_dataset
        if isinstance(loader, Resumable):
            step_rows = self._trainer.get_total_train_batch_size(args)
            state.stateful_callbacks[TRAINER_KEY] = {"loader": loader.state_dict(), "step_rows": step_rows}


def _require_same_steps(saved: Mapping[str, Any], loader: Resumable, step_rows: int) -> None:
    """A trainer counts epochs in steps."""
    if saved.get("step_rows", step_rows) != step_rows:
        raise ValueError(
            f"the checkpoint was saved with {saved['step_rows']:,} rows a step, and this run has {step_rows:,}. "
            "The trainer counts epochs in steps, so rows would be lost or repeated. Change batch_size or "
            "gradient_accumulation_steps to make them equal."
        )
    if isinstance(loader, Interleaved):
        before = [state["global_batch_size"] for state in saved["loader"].get("loaders", [])]
        if before and before != [each.step_rows for each in loader.loaders]:
            raise ValueError(f"the checkpoint's loaders had the global batches {before}. Give each the same again.")
        return
    rows, global_batch = saved["loader"]["rows"], saved["loader"]["global_batch_size"]
    is_within_short_steps = rows % step_rows and 0 < loader.epoch_rows - rows < global_batch
    if is_within_short_steps and loader.step_rows < global_batch:
        raise ValueError(
            "the checkpoint lies between an epoch's two short steps, and this Loader would cut the last one into more "
            f"batches than the trainer takes. Give it global_batch_size={step_rows}."
        )
