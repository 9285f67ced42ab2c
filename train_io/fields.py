"""Which fields a user may ask for, and their values for some rows. It does not import torch."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np

from train_io.reading.codecs import Codec
from train_io.reading.columns import Columns, take_rows
from train_io.tokens import DERIVED_FIELDS, TOKEN_FIELDS, Tokens, columns_for_tokens, default_token_fields


class Fields:
    """The fields that were asked for, checked against what `codec` can give. `place` is for messages."""

    def __init__(self, codec: Codec, names: Iterable[str] | None, place: str, flatten: bool = False) -> None:
        self._codec, self._flatten = codec, flatten
        self.sequence = codec.sequence
        if isinstance(names, str):
            raise ValueError(f"fields is the string {names!r}. Give a list, such as [{names!r}].")
        self.names = self._default_names() if names is None else list(dict.fromkeys(names))
        self._check(place)
        self._token_names = [name for name in self.names if name in TOKEN_FIELDS] if self.sequence else []
        self.columns = codec.columns_for({*self.names, *columns_for_tokens(self._token_names, flatten)})
        # Otherwise a row has the same values in any batch, so those of many batches can be made at once.
        self.depend_on_batch = flatten or codec.shapes_vary

    def _default_names(self) -> list[str]:
        if self._flatten:
            return ["input_ids", "labels", "position_ids"]
        derived = default_token_fields(self.sequence) if self.sequence else []
        return [*self._codec.default_fields(), *derived, "valid"]

    def _check(self, place: str) -> None:
        if self._flatten and not self.sequence:
            raise ValueError(f"flatten=True needs tokens that wdsprep wrote, and {place} has none.")
        if self._flatten and "attention_mask" in self.names:
            raise ValueError(
                "flatten=True leaves no padding, and with an attention_mask a model lets documents attend to each "
                "other. Remove it from fields."
            )
        derived = DERIVED_FIELDS if self.sequence else ()
        known = list(dict.fromkeys([*self._codec.field_names(), *derived, "valid", "__index__"]))
        for name in self.names:
            if name not in known:
                guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(str(name), known, 1))
                raise ValueError(f"{place} has no field {name!r}. Its fields: {', '.join(known)}.{guess}")
        if not self.names:
            raise ValueError(f"fields is empty. Name some of: {', '.join(known)}.")

    def values(self, columns: Columns, valid: np.ndarray) -> dict[str, Any]:
        """The rows as one batch of arrays and lists. `valid` is false for filler."""
        tokens = self._token_values(columns, valid)
        ready = {"valid": valid, "__index__": columns["__index__"]} | tokens
        values = {name: ready[name] if name in ready else self._codec.values(name, columns) for name in self.names}
        return values | tokens  # With the lengths of a flattened batch, which nobody names.

    def rows(self, columns: Columns, valid: np.ndarray) -> list[dict[str, Any]]:
        """Each row as in a batch of its own, so a `ragged` row has no padding."""
        if not self.depend_on_batch:
            values = self.values(columns, valid)
            return [_row(values, row) for row in range(len(valid))]
        cuts = [slice(row, row + 1) for row in range(len(valid))]
        return [_row(self.values(take_rows(columns, cut), valid[cut]), 0) for cut in cuts]

    def _token_values(self, columns: Columns, valid: np.ndarray) -> dict[str, Any]:
        if self.sequence is None or not (self._token_names or self._flatten):
            return {}
        tokens = Tokens(columns, valid, self.sequence, restart=self._flatten or "position_ids" in self.names)
        if self._flatten:
            return tokens.flattened(self._token_names)
        return {name: tokens.field(name) for name in self._token_names}


def _row(batch: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: values[row] if isinstance(values, list) else values[row, ...] for name, values in batch.items()}
