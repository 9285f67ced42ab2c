"""`pad`: one document a row, padded to `length`."""

import numpy as np

from train_io.format.manifest import Field, Split
from train_io.ragged import length_mask
from wdsprep.modes.mode import Mode, token_members, with_width
from wdsprep.records import Columns, Records


class Pad(Mode):
    def stored_fields(self, per_token: list[Field]) -> list[Field]:
        ids, *masks = per_token
        return with_width([ids, Field("attention_mask", "uint8"), *masks], self.length)

    def to_rows(self, records: Records, skip: int, count: int) -> Columns:
        mask = self._attention_mask(records)
        rows = {"source": records.source, "attention_mask": mask.view(np.uint8)}
        for name, column in token_members(records).items():
            rows[name] = column.padded(mask, self.sequence.pad_id if name == "input_ids" else 0)
        return rows

    def describe_split(self, rows: int, documents: int, tokens: int) -> Split:
        return Split(rows, tokens, rows * self.length - tokens, documents)

    def _attention_mask(self, records: Records) -> np.ndarray:
        return length_mask(records.tokens.ids.lengths, self.length, self.sequence.padding_side)


class PadInSlots(Pad):
    """With `prompt_length`: the prompt and the target each have slots of their own, and are padded alone."""

    def stored_fields(self, per_token: list[Field]) -> list[Field]:
        lengths = [Field("prompt_token_len", "int32"), Field("target_token_len", "int32")]
        return super().stored_fields(per_token) + lengths

    def to_rows(self, records: Records, skip: int, count: int) -> Columns:
        prompt_lengths, target_lengths = _lengths(records)
        lengths = {"prompt_token_len": prompt_lengths, "target_token_len": target_lengths}
        return super().to_rows(records, skip, count) | lengths

    def _attention_mask(self, records: Records) -> np.ndarray:
        prompt_slots, side = self.sequence.prompt_length or 0, self.sequence.padding_side
        prompt_lengths, target_lengths = _lengths(records)
        prompt_mask = length_mask(prompt_lengths, prompt_slots, side)
        return np.hstack([prompt_mask, length_mask(target_lengths, self.length - prompt_slots, side)])


def _lengths(records: Records) -> tuple[np.ndarray, np.ndarray]:
    tokens = records.tokens
    assert tokens.prompt_lengths is not None
    return tokens.prompt_lengths, tokens.ids.lengths - tokens.prompt_lengths
