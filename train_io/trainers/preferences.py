"""A Loader's batch of preference pairs, as TRL's DPOTrainer takes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from train_io.fields.sequences import MAIN, stored_name
from train_io.fields.tokens import IGNORED

_PER_SIDE = (MAIN, "attention_mask", "labels")


def stacked_pairs(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The chosen rows and then the rejected ones, padded on the right, with a `completion_mask`."""
    if "completion_mask" in batch:  # The Loader's transform has made it.
        return batch
    chosen, rejected = (_rows_of(batch, name) for name in ("chosen" if "chosen" in batch else MAIN, "rejected"))
    starts = [_completion_starts(*pair) for pair in zip(chosen, rejected, strict=True)]
    rows = [ids for ids, _ in chosen + rejected]
    input_ids = pad_sequence(rows, batch_first=True)
    slots = torch.arange(input_ids.shape[1], device=input_ids.device)
    is_real = slots < slots.new_tensor([len(ids) for ids in rows])[:, None]
    is_completion = is_real & (slots >= slots.new_tensor(starts).T.reshape(-1, 1))
    return {
        "input_ids": input_ids,
        "attention_mask": is_real.long(),
        "completion_mask": is_completion.long(),
        "valid": is_completion[: len(chosen)].any(dim=1),
    }


def _rows_of(batch: Mapping[str, Any], sequence_name: str) -> list[tuple[Tensor, int]]:
    """Each row's ids without padding, and its first learnt token. Filler has none, and gets its length."""
    names = [stored_name(sequence_name, each) for each in _PER_SIDE]
    if missing := [name for name in names if name not in batch]:
        raise ValueError(
            f"DPOTrainer needs the field {missing[0]}, and the Loader gives {', '.join(batch)}. Write the chosen "
            "answer as the main sequence and keep the other as `rejected`, as configs/preferences.yaml does; and give "
            "the Loader neither fields nor flatten."
        )
    rows = []
    for ids, mask, labels in zip(*(batch[name] for name in names), strict=True):
        is_prompt = (labels[mask > 0] == IGNORED).cumprod(dim=0)
        rows.append((ids[mask > 0], int(is_prompt.sum())))
    return rows


def _completion_starts(chosen: tuple[Tensor, int], rejected: tuple[Tensor, int]) -> tuple[int, int]:
    """A token that spans the end of the prompt on one side starts the completions of both, as in TRL."""
    (chosen_ids, chosen_start), (rejected_ids, rejected_start) = chosen, rejected
    earlier = min(chosen_start, rejected_start)
    is_filler = chosen_start == len(chosen_ids)
    if not is_filler and torch.equal(chosen_ids[:earlier], rejected_ids[:earlier]):
        return earlier, earlier
    return chosen_start, rejected_start
