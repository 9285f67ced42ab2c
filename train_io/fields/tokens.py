"""The fields that follow from a row's tokens: masks, labels, targets and positions."""

from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from train_io.fields.widening import IGNORED, NOWHERE, Narrow
from train_io.format.manifest import Sequence
from train_io.ragged import Ragged, length_mask, offsets_of
from train_io.reading.columns import Columns

DERIVED_FIELDS = ("attention_mask", "labels", "targets", "position_ids")  # Any dataset of tokens can give these.

BatchValues = dict[str, Iterable[Any]]  # For each field, its value in each of some batches.


def columns_for_tokens(names: Collection[str], flatten: bool) -> list[str]:
    """The stored fields that the token fields `names` follow from, where a dataset has them."""
    if flatten or any(name not in ("input_ids", "attention_mask") for name in names):
        types = ["token_type_ids"] if "token_type_ids" in names else []
        return ["input_ids", "attention_mask", "loss_mask", "document_starts", *types]
    return list({"input_ids", *names}) if names else []


def sequence_traits(sequence: Sequence) -> dict[str, Any]:
    """The settings that must agree between datasets whose rows share a batch."""
    sizes = {name: getattr(sequence, name) for name in ("length", "targets", "prompt_length")}
    if is_packed(sequence):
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


def is_packed(sequence: Sequence) -> bool:
    return sequence.mode in ("pack", "fit")


class Tokens:
    """Some rows' tokens. With `restart`, positions restart at each document, and no label joins two of them."""

    def __init__(self, columns: Columns, valid: np.ndarray, sequence: Sequence, restart: bool) -> None:
        self._valid, self._sequence = valid, sequence
        self._packed = is_packed(sequence)
        self._restart = restart and self._packed
        self._real = columns.get("attention_mask")
        self._loss_mask = columns.get("loss_mask")
        self._start_bits = columns.get("document_starts")
        self._types: Any = columns.get("token_type_ids")
        self._ids = columns["input_ids"]
        if isinstance(self._ids, Ragged):
            lengths, pad_id = self._ids.lengths, sequence.pad_id or 0
            self._real = length_mask(lengths, int(lengths.max()), sequence.padding_side)
            dtype = np.promote_types(self._ids.values.dtype, np.min_scalar_type(pad_id))
            self._ids = self._ids.padded(self._real, pad_id, dtype)
            if self._loss_mask is not None:
                self._loss_mask = self._loss_mask.padded(self._real, 0)
            if self._types is not None:
                self._types = self._types.padded(self._real, 0)
        self._length = self._ids.shape[1] - (1 if sequence.targets else 0)
        self._inputs = self._ids[:, : self._length]

    def field(self, name: str) -> Narrow:
        """One of DERIVED_FIELDS, or a stored field with a value for each token."""
        return getattr(self, f"_get_{name}")()

    def flattened(self, names: list[str], batch_rows: list[int]) -> BatchValues:
        """For batches of `batch_rows` rows: the named fields as one row without padding, and where documents start."""
        real = None if self._real is None else self._get_attention_mask().values != 0
        flat = _Unpadded(real, self._inputs.shape)
        starts = flat.document_starts(self._starts if self._packed else NOWHERE)
        token_edges = flat.row_edges[offsets_of(batch_rows)]
        labels = self._get_labels()
        labels = Narrow(flat.of(labels.values), flat.of_mask(labels.ignored), starts)
        fields = {
            "input_ids": Narrow(labels.values),
            "labels": labels,
            "position_ids": Narrow(_positions(starts, labels.values.size)),
        }
        if "loss_mask" in names:
            fields["loss_mask"] = Narrow(flat.of(self._get_loss_mask().values))
        if "token_type_ids" in names:
            fields["token_type_ids"] = Narrow(flat.of(self._types))
        if "targets" in names and self._sequence.targets:
            targets = self._get_targets()
            fields["targets"] = Narrow(
                flat.of(targets.values), flat.of_mask(targets.ignored), flat.at(targets.ignored_at)
            )
        elif "targets" in names:  # Shift only now that any hole in a row is closed.
            fields["targets"] = labels.shifted()
        sizes = np.diff(token_edges).tolist()
        as_one_row: BatchValues = {name: (batch[None] for batch in fields[name].batches(sizes)) for name in names}
        return as_one_row | _document_lengths(starts, token_edges)

    def _starts_from(self, first_slot: int) -> np.ndarray:
        """The flat indices at which documents start, in a field that begins at `first_slot` of each row."""
        bits = np.zeros((len(self._ids), 1), np.uint8) if self._start_bits is None else self._start_bits.copy()
        bits[:, 0] |= 0x80  # A document that runs on from the previous row has lost its context.
        starts, row_bits = _set_bits(bits), bits.shape[1] * 8
        if first_slot == 0 and row_bits == self._length:
            return starts
        rows = starts // row_bits
        slots = starts - rows * row_bits - first_slot
        return (rows * self._length + slots)[(slots >= 0) & (slots < self._length)]

    @cached_property
    def _starts(self) -> np.ndarray:
        return self._starts_from(0)

    @cached_property
    def _ignored(self) -> np.ndarray | None:
        """True on padding, prompts and filler; or None, if there can be none."""
        masks = [mask for mask in (self._real, self._loss_mask) if mask is not None]
        if not masks and not self._sequence.prompt_length and self._valid.all():
            return None
        ignored = np.zeros(self._ids.shape, bool)
        for mask in masks:
            ignored |= mask == 0
        ignored[:, : self._sequence.prompt_length or 0] = True
        ignored[~self._valid] = True
        return ignored

    def _get_input_ids(self) -> Narrow:
        return Narrow(self._inputs)

    def _get_attention_mask(self) -> Narrow:
        return Narrow(np.ones(self._inputs.shape, np.uint8) if self._real is None else self._real[:, : self._length])

    def _get_loss_mask(self) -> Narrow:
        assert self._loss_mask is not None
        # In a Mix, a dataset that stores none has ones on its padding too.
        return Narrow(self._loss_mask[:, : self._length] * self._get_attention_mask().values * self._valid[:, None])

    def _get_token_type_ids(self) -> Narrow:
        return Narrow(self._types)

    def _get_labels(self) -> Narrow:
        ignored = None if self._ignored is None else self._ignored[:, : self._length]
        return Narrow(self._inputs, ignored, self._starts if self._restart else NOWHERE)

    def _get_targets(self) -> Narrow:
        if not self._sequence.targets:
            return self._get_labels().shifted()
        ignored = None if self._ignored is None else self._ignored[:, 1:]
        return Narrow(self._ids[:, 1:], ignored, self._starts_from(1) if self._restart else NOWHERE)

    def _get_position_ids(self) -> Narrow:
        if self._packed:
            return Narrow(_positions(self._starts, self._inputs.size).reshape(self._inputs.shape))
        real_so_far = np.cumsum(self._get_attention_mask().values, axis=1, dtype=np.int32)
        return Narrow(np.maximum(real_so_far - 1, 0))  # Padding repeats the position before it.


class _Unpadded:
    """Rows of `shape`, joined into one without their padding. `real` is false on padding, or None if there is none."""

    def __init__(self, real: np.ndarray | None, shape: tuple[int, int]) -> None:
        self._real = real
        rows, length = shape
        self.row_edges = np.arange(rows + 1) * length if real is None else offsets_of(real.sum(axis=1, dtype=np.int32))

    def of(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1) if self._real is None else rows[self._real]

    def of_mask(self, mask: np.ndarray | None) -> np.ndarray | None:
        return None if mask is None else self.of(mask)

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Where the real tokens among the rows' flat `indices` come to lie."""
        if self._real is None or not len(indices):
            return indices
        marks = np.zeros(self._real.shape, bool)
        marks.reshape(-1)[indices] = True
        return np.flatnonzero(self.of(marks))

    def document_starts(self, starts_in_rows: np.ndarray) -> np.ndarray:
        """Where the packed rows' documents start; or without any, each row that has a token."""
        if len(starts_in_rows):
            return self.at(starts_in_rows)
        return self.row_edges[:-1][self.row_edges[:-1] < self.row_edges[1:]]


def _positions(starts: np.ndarray, tokens: int) -> np.ndarray:
    """Counts from 0 at each of `starts`, the first of which is 0.

    >>> _positions(np.array([0, 3]), 5).tolist()
    [0, 1, 2, 0, 1]
    """
    lengths = np.diff(starts, append=tokens)
    # A narrow type is several times as fast. Indices wrap round in it, but their differences are still right.
    dtype = np.dtype(np.uint16 if lengths.max(initial=0) <= 1 << 16 else np.uint32)
    own_starts = starts.astype(dtype).repeat(lengths)
    return np.subtract(_indices(tokens.bit_length(), dtype)[:tokens], own_starts, out=own_starts)


@lru_cache(maxsize=4)
def _indices(bits: int, dtype: np.dtype) -> np.ndarray:
    return np.arange(1 << bits, dtype=np.uint32).astype(dtype)


def _set_bits(bits: np.ndarray) -> np.ndarray:
    """`np.flatnonzero(np.unpackbits(bits))`, but several times as fast where most bytes are 0."""
    used_bytes = np.flatnonzero(bits != 0)
    found = np.flatnonzero(np.unpackbits(bits.take(used_bytes)).view(bool))
    return used_bytes[found >> 3] * 8 + (found & 7)


def _document_lengths(starts: np.ndarray, token_edges: np.ndarray) -> BatchValues:
    """What flash attention needs to keep the documents apart, for the batches between `token_edges`."""
    bounds = np.append(starts, token_edges[-1]).astype(np.int32)
    lengths = bounds[1:] - bounds[:-1]
    documents = list(pairwise(np.searchsorted(starts, token_edges).tolist()))
    edges = [bounds[first : stop + 1] - bounds[first] for first, stop in documents]
    longest = [int(lengths[first:stop].max(initial=0)) for first, stop in documents]
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": map(np.copy, edges),
        "max_length_q": longest,
        "max_length_k": longest,
    }
