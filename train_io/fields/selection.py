"""Which fields a user may ask for, and their values for some rows. It does not import torch."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np

from train_io.fields.attention import (
    NO_CACHE,
    keeps_documents_apart,
    require_masked_padding,
    require_packed_answers_apart,
)
from train_io.fields.sequences import MAIN, default_kept_fields, stored_name, token_fields_of
from train_io.fields.tokens import BatchValues, Tokens, columns_for_tokens, is_packed
from train_io.fields.widening import IGNORED, cuts_of
from train_io.reading.codecs import Codec
from train_io.reading.columns import Columns, take_rows


class Fields:
    """The fields that were asked for, checked against what `codec` can give.

    Messages name the dataset's `place`, and the `argument` that lists the fields.
    """

    def __init__(
        self,
        codec: Codec,
        names: Iterable[str] | None,
        place: str,
        *,
        flatten: bool = False,
        attend_across: bool = False,
        pads_ragged_rows: bool = True,
        argument: str = "fields",
    ) -> None:
        self._codec, self._flatten = codec, flatten
        self.sequence, self.token_fields = codec.sequence, token_fields_of(codec)
        if isinstance(names, str):
            raise ValueError(f"fields is the string {names!r}. Give a list, such as [{names!r}].")
        self.names = self._default_names(attend_across) if names is None else list(dict.fromkeys(names))
        self._check(place, argument)
        if not attend_across:
            # A flattened sequence has no padding.
            padded = [name for name in self.names if name != MAIN or not flatten]
            has_loss = any(name in self.names for name in ("labels", "targets", "loss_mask"))
            require_packed_answers_apart(codec, self.names, place, argument, needs_positions=has_loss)
            require_masked_padding(codec, padded, place, argument, pads_ragged_rows)
        has_packed_positions = self.sequence is not None and is_packed(self.sequence) and "position_ids" in self.names
        self.options = NO_CACHE if flatten or has_packed_positions else {}  # For the model, in every batch.
        # By sequence: the fields that are asked of it, each with the name that the main sequence has for it.
        self._token_names: dict[str, dict[str, str]] = {MAIN: {}} if flatten else {}
        for name in self.names:
            if token_field := self.token_fields.get(name):
                self._token_names.setdefault(token_field.sequence_name, {})[name] = token_field.main_name
        self._token_columns = {
            sequence: {stored_name(sequence, each): each for each in columns_for_tokens(names.values(), flatten)}
            for sequence, names in self._token_names.items()
        }
        self.columns = codec.columns_for(set(self.names).union(*self._token_columns.values()))
        # Otherwise a row has the same values in any batch, so those of many batches can be made at once.
        self.shapes_vary = codec.shapes_vary

    @property
    def marks_filler(self) -> bool:
        """Whether a field tells filler from a real row."""
        main_names = {self.token_fields[name].main_name for name in self.names if name in self.token_fields}
        return (
            "valid" in self.names
            or ("labels" in self.names and self._has_kept_whole_labels)
            or not main_names.isdisjoint(["labels", "targets", "loss_mask"])
        )

    @property
    def _has_kept_whole_labels(self) -> bool:
        """No loss ignores a fraction, so such a label stays that of the row that fills in."""
        return "int" in self._codec.stored.get("labels", "")

    def _default_names(self, attend_across: bool) -> list[str]:
        if self._flatten:
            return ["input_ids", "labels", "position_ids"]
        kept = {name for name, token_field in self.token_fields.items() if token_field.sequence_name != MAIN}
        names = [name for name in self._codec.default_fields() if name not in kept]
        if keeps_documents_apart(self._codec) and not attend_across:
            names = [*(name for name in names if name != "attention_mask"), "position_ids"]
        if self.sequence:
            derived = {
                "attention_mask": self.sequence.mode == "ragged",
                "labels": "labels" not in self._codec.stored,
                "targets": self.sequence.targets,
            }
            names += [name for name, is_wanted in derived.items() if is_wanted]
        return [*names, *default_kept_fields(self._codec.kept_sequences), "valid"]

    def _check(self, place: str, argument: str) -> None:
        if self._flatten and not self.sequence:
            raise ValueError(f"flatten=True needs tokens that wdsprep wrote, and {place} has none.")
        if self._flatten and "attention_mask" in self.names:
            raise ValueError(
                "flatten=True leaves no padding, and with an attention_mask a model lets documents attend to each "
                "other. Remove it from fields."
            )
        known = list(dict.fromkeys([*self._codec.field_names(), *self.token_fields, "valid", "__index__"]))
        for name in self.names:
            if name not in known:
                guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(str(name), known, 1))
                raise ValueError(f"{place} has no field {name!r}. Its fields: {', '.join(known)}.{guess}")
        if not self.names:
            raise ValueError(f"{argument} is empty. Name some of: {', '.join(known)}.")

    def batch_values(self, columns: Columns, valid: np.ndarray, batch_rows: list[int]) -> BatchValues:
        """The rows as batches of `batch_rows` rows: only one, if `shapes_vary`. `valid` is false for filler."""
        tokens = self._token_values(columns, valid, batch_rows)
        named = {name: tokens.get(name) or self._other_field(name, columns, valid, batch_rows) for name in self.names}
        options = {name: [value] * len(batch_rows) for name, value in self.options.items()}
        return named | tokens | options  # `tokens` also has the lengths of a flattened batch, which nobody names.

    def rows(self, columns: Columns, valid: np.ndarray) -> list[dict[str, Any]]:
        """Each row as in a batch of its own, so a `ragged` row has no padding."""
        if not self.shapes_vary:
            values = self._values(columns, valid)
            return [_row(values, row) for row in range(len(valid))]
        cuts = [slice(row, row + 1) for row in range(len(valid))]
        return [_row(self._values(take_rows(columns, cut), valid[cut]), 0) for cut in cuts]

    def listed_names(self, columns: Columns) -> set[str]:
        """The fields that come as a list in a batch, however alike its rows are."""
        values = self._values(take_rows(columns, slice(0, 1)), np.ones(1, bool))
        return {name for name in values if isinstance(values[name], list)}

    def _values(self, columns: Columns, valid: np.ndarray) -> dict[str, Any]:
        """The rows' fields as one batch of arrays and lists."""
        values = self.batch_values(columns, valid, [len(valid)])
        return {name: next(iter(values[name])) for name in self.names}

    def _token_values(self, columns: Columns, valid: np.ndarray, batch_rows: list[int]) -> BatchValues:
        values: BatchValues = {}
        for sequence_name, names in self._token_names.items():
            stored = self._token_columns[sequence_name]
            own = {main_name: columns[name] for name, main_name in stored.items() if name in columns}
            sequence = self._codec.kept_sequences.get(sequence_name, self.sequence)
            assert sequence is not None
            is_flat = self._flatten and sequence_name == MAIN
            tokens = Tokens(own, valid, sequence, restart=is_flat or "position_ids" in names)
            if is_flat:
                values |= tokens.flattened(list(names), batch_rows)
            else:
                values |= {name: tokens.field(main_name).batches(batch_rows) for name, main_name in names.items()}
        return values

    def _other_field(self, name: str, columns: Columns, valid: np.ndarray, batch_rows: list[int]) -> list[Any]:
        values: np.ndarray | list[Any]
        if name == "valid":
            values = valid
        elif name == "__index__":
            values = columns[name]
        else:
            values = self._codec.values(name, columns)
        if name == "labels" and self._has_kept_whole_labels:
            values = _with_filler_ignored(values, valid)
        return [values[cut].copy() for cut in cuts_of(batch_rows)]  # A view would keep the whole window.


def _with_filler_ignored(labels: np.ndarray | list[Any], valid: np.ndarray) -> np.ndarray | list[Any]:
    if isinstance(labels, list):
        return [row if is_real else np.full_like(row, IGNORED) for row, is_real in zip(labels, valid, strict=True)]
    labels = labels.copy()
    labels[~valid] = IGNORED
    return labels


def _row(batch: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: values[row] if isinstance(values, list) else values[row, ...] for name, values in batch.items()}
