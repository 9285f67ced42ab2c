"""What TRL's trainers need beyond what Trainer does."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

# Options that act on a dataset's rows, each with what to do for a Loader.
_FIXES = {
    "packing": "Write the dataset with the mode pack or fit",
    "padding_free": "Give the Loader flatten=True",
    "assistant_only_loss": "A chat's labels hold only the assistant's turns already",
    "precompute_ref_log_probs": "Let the reference model run on each batch",
}


def is_dpo(trainer: Any) -> bool:
    """Without importing TRL."""
    return any(each.__name__ == "DPOTrainer" for each in type(trainer).__mro__)


def parameter_names(classes: tuple[type, ...]) -> list[str]:
    """Of the first constructor that names its training data. DPOTrainer's come in another order than Trainer's."""
    lists = (list(inspect.signature(each.__init__).parameters)[1:] for each in classes)  # type: ignore[misc]
    return next((names for names in lists if "train_dataset" in names), [])


def stand_in_for_loader(args: Any) -> Any:
    """TRL's constructor takes only Hugging Face's own datasets."""
    import datasets

    for option, fix in _FIXES.items():
        if getattr(args, option, False):
            raise ValueError(f"{option}=True cannot act on a Loader's batches. {fix}, and leave it off.")
    return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


def with_countable_tokens(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """TRL counts tokens by a mask or by positions. To a model, a mask of ones is the same as none."""
    if "attention_mask" in batch or "position_ids" in batch:
        return batch
    return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}
