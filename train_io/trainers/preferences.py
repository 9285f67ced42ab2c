"""A Loader's batch of preference pairs, as TRL's DPOTrainer takes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from train_io.fields.sequences import MAIN, stored_name
from train_io.fields.tokens import IGNORED

_SIDES = (MAIN, "rejected")
_PER_SIDE = (MAIN, "attention_mask", "labels")
_FIELDS = [stored_name(side, each) for side in _SIDES for each in _PER_SIDE]
_LOSS_MASKS = [stored_name(side, "loss_mask") for side in _SIDES]  # The labels say the same.


def stacked_pairs(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The chosen rows and then the rejected ones, padded on the right, with a `completion_mask`."""
    _require_only_pairs(batch)
    chosen, rejected = (_rows_of(batch, name) for name in _SIDES)
    starts = [_completion_start(*pair) for pair in zip(chosen, rejected, strict=True)]
    rows = [ids for ids, _ in chosen + rejected]
    input_ids = pad_sequence(rows, batch_first=True)
    slots = torch.arange(input_ids.shape[1], device=input_ids.device)
    is_real = slots < slots.new_tensor([len(ids) for ids in rows])[:, None]
    is_completion = is_real & (slots >= slots.new_tensor(starts + starts)[:, None])
    return {
        "input_ids": input_ids,
        "attention_mask": is_real.long(),
        "completion_mask": is_completion.long(),
        "valid": is_completion[: len(chosen)].any(dim=1),
    }


def _require_only_pairs(batch: Mapping[str, Any]) -> None:
    """A text or a number beside a pair is a note on it. Anything else, such as an image, would be a model's input."""
    if missing := [name for name in _FIELDS if name not in batch]:
        raise ValueError(
            f"DPOTrainer needs the field {missing[0]}, and the Loader gives {', '.join(batch)}. Write the chosen "
            "answer as the main sequence and keep the other as `rejected`, as configs/preferences.yaml does; and give "
            "the Loader neither fields nor flatten."
        )
    for name, values in batch.items():
        is_note = values.ndim == 1 if isinstance(values, Tensor) else all(isinstance(each, str) for each in values)
        if name not in (*_FIELDS, *_LOSS_MASKS) and not is_note:
            raise ValueError(
                f"DPOTrainer gets only the pairs' tokens, and the Loader also gives {name}. To train without it, "
                f"give the Loader fields={_FIELDS}."
            )


def _rows_of(batch: Mapping[str, Any], side: str) -> list[tuple[Tensor, int]]:
    """Each row's ids without padding, and its first learnt token. Filler has none, and gets its length."""
    rows = []
    for ids, mask, labels in zip(*(batch[stored_name(side, each)] for each in _PER_SIDE), strict=True):
        rows.append((ids[mask > 0], _leading(labels[mask > 0] == IGNORED)))
    return rows


def _completion_start(chosen: tuple[Tensor, int], rejected: tuple[Tensor, int]) -> int:
    """As in TRL, both sides have one prompt. It ends where they differ, or where either is learnt."""
    (chosen_ids, chosen_start), (rejected_ids, rejected_start) = chosen, rejected
    if chosen_start == len(chosen_ids):  # Filler.
        return max(len(chosen_ids), len(rejected_ids))
    if (chosen_start == 0) != (rejected_start == 0):
        raise ValueError(
            f"a pair's {'rejected' if chosen_start else 'chosen'} side has no prompt, and the other has one. Write "
            "both with the same prompt, as configs/preferences.yaml does."
        )
    comparable = min(len(chosen_ids), len(rejected_ids)) - 1  # Even of equal sides, a token is left.
    shared = _leading(chosen_ids[:comparable] == rejected_ids[:comparable])
    return min(shared, chosen_start, rejected_start) if chosen_start else shared  # Plain texts are learnt whole.


def _leading(mask: Tensor) -> int:
    """How many values are true before the first that is not."""
    return int(mask.cumprod(dim=0).sum())
