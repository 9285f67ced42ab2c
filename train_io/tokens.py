"""The fields that follow from a row's tokens: masks, labels, targets and positions."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from train_io.format.manifest import Sequence
from train_io.ragged import Ragged, length_mask, offsets_of
from train_io.reading.columns import Columns

IGNORED = -100
DERIVED_FIELDS = ("attention_mask", "labels", "targets", "position_ids")  # Any dataset of tokens can give these.
TOKEN_FIELDS = ("input_ids", "loss_mask", *DERIVED_FIELDS)


def default_token_fields(sequence: Sequence) -> list[str]:
    """The derived fields that a batch has if the user names none."""
    names = ["attention_mask"] if sequence.mode == "ragged" else []
    return [*names, "targets"] if sequence.targets else names


def columns_for_tokens(names: Collection[str], flatten: bool) -> list[str]:
    """The stored fields that the token fields `names` follow from, where a dataset has them."""
    if flatten or any(name not in ("input_ids", "attention_mask") for name in names):
        return ["input_ids", "attention_mask", "loss_mask", "document_starts"]
    return ["input_ids"] if names else []


def sequence_traits(sequence: Sequence) -> dict[str, Any]:
    """The settings that must agree between datasets whose rows share a batch."""
    sizes = {name: getattr(sequence, name) for name in ("length", "targets", "prompt_length")}
    if _is_packed(sequence):
        return {"mode": "pack or fit", **sizes}
    return {"mode": sequence.mode, **sizes, "padding_side": sequence.padding_side}


def padded_rows(name: str, rows: list[np.ndarray], sequence: Sequence) -> np.ndarray:
    """Rows of the token field `name` that differ in length, padded as they are in a batch of `ragged` rows."""
    ragged = Ragged(np.concatenate(rows), offsets_of([len(row) for row in rows]))
    real = length_mask(ragged.lengths, int(ragged.lengths.max()), sequence.padding_side)
    pad_value = {"input_ids": sequence.pad_id or 0, "labels": IGNORED, "targets": IGNORED}.get(name, 0)
    padded = ragged.padded(real, pad_value, np.int64)
    if name == "position_ids":  # Padding repeats the last position.
        return np.where(real, padded, np.maximum.accumulate(padded, axis=1))
    return padded


def _is_packed(sequence: Sequence) -> bool:
    return sequence.mode in ("pack", "fit")


class Tokens:
    """Some rows' tokens. With `restart`, positions restart at each document, and no label joins two of them."""

    def __init__(self, columns: Columns, valid: np.ndarray, sequence: Sequence, restart: bool) -> None:
        self._columns, self._valid, self._sequence = columns, valid, sequence
        self._packed = _is_packed(sequence)
        self._restart = restart and self._packed
        self._real = columns.get("attention_mask")
        self._loss_mask = columns.get("loss_mask")
        self._ids = columns["input_ids"]
        if isinstance(self._ids, Ragged):
            lengths = self._ids.lengths
            self._real = length_mask(lengths, int(lengths.max()), sequence.padding_side)
            self._ids = self._ids.padded(self._real, sequence.pad_id or 0, np.int64)
            if self._loss_mask is not None:
                self._loss_mask = self._loss_mask.padded(self._real, 0)
        self._length = self._ids.shape[1] - (1 if sequence.targets else 0)

    def field(self, name: str) -> np.ndarray:
        """One of TOKEN_FIELDS, as an int64 array that shares no memory with another."""
        return np.ascontiguousarray(getattr(self, f"_get_{name}")()[:, : self._length], np.int64)

    def flattened(self, names: list[str]) -> dict[str, Any]:
        """The named fields as one row without padding, and where its documents start."""
        real = self.field("attention_mask").astype(bool)
        flat = {name: self.field(name)[real] for name in {*names, "position_ids", "labels"}}
        starts = flat["position_ids"] == 0
        flat["labels"][starts] = IGNORED
        if "targets" in names and not self._sequence.targets:  # Shift only now that any hole in a row is closed.
            flat["targets"] = _shifted(flat["labels"][None])[0]
        edges = np.append(np.flatnonzero(starts), len(starts)).astype(np.int32)
        longest = int(np.diff(edges).max(initial=0))
        lengths = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
        return {name: flat[name][None] for name in names} | lengths

    @cached_property
    def _starts(self) -> np.ndarray:
        starts = np.zeros(self._ids.shape, bool)
        if "document_starts" in self._columns:
            starts = np.unpackbits(self._columns["document_starts"], axis=1, count=self._ids.shape[1]).view(bool)
        starts[:, 0] = True  # A document that runs on from the previous row has lost its context.
        return starts

    @cached_property
    def _all_labels(self) -> np.ndarray:
        labels = self._ids.astype(np.int64)
        for mask in (self._real, self._loss_mask):
            if mask is not None:
                np.putmask(labels, mask == 0, IGNORED)
        if self._restart:
            np.putmask(labels, self._starts, IGNORED)
        labels[:, : self._sequence.prompt_length or 0] = IGNORED
        labels[~self._valid] = IGNORED
        return labels

    def _get_input_ids(self) -> np.ndarray:
        return self._ids

    def _get_attention_mask(self) -> np.ndarray:
        return np.ones(self._ids.shape, np.uint8) if self._real is None else self._real

    def _get_loss_mask(self) -> np.ndarray:
        # In a Mix, a dataset that stores none has ones on its padding too.
        return self._loss_mask * self._get_attention_mask() * self._valid[:, None]

    def _get_labels(self) -> np.ndarray:
        return self._all_labels

    def _get_targets(self) -> np.ndarray:
        return _shifted(self._all_labels)

    def _get_position_ids(self) -> np.ndarray:
        if not self._packed:
            return np.maximum(np.cumsum(self._get_attention_mask(), axis=1, dtype=np.int64) - 1, 0)
        places = np.arange(self._ids.shape[1], dtype=np.int32)
        return places - np.maximum.accumulate(self._starts * places, axis=1)


def _shifted(labels: np.ndarray) -> np.ndarray:
    targets = np.full_like(labels, IGNORED)
    targets[:, :-1] = labels[:, 1:]
    return targets
