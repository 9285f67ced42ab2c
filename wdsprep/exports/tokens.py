"""Stored rows of tokens without their padding: as rows with labels and positions, or as documents."""

from functools import cached_property

import numpy as np

from train_io.fields.sequences import stored_name
from train_io.fields.tokens import is_packed
from train_io.fields.widening import IGNORED
from train_io.format.manifest import Sequence
from train_io.ragged import Ragged, offsets_of
from train_io.reading.codecs import KEY_ROW
from train_io.reading.columns import Columns


class Unpadded:
    """One sequence of some rows, as the Loader has it. `name` is the field of its ids.

    Unlike the Loader it never pads, which for a whole chunk of `ragged` rows could take any amount of memory.
    """

    def __init__(self, columns: Columns, name: str, sequence: Sequence) -> None:
        self._columns, self._name, self._sequence = columns, name, sequence
        mask = columns.get(stored_name(name, "attention_mask"))
        self._real = None if mask is None else mask != 0
        ids = columns[name]
        if isinstance(ids, Ragged):
            self.offsets = ids.offsets
        else:
            self.offsets = offsets_of([sequence.length] * len(ids) if mask is None else mask.sum(1, dtype=np.int64))

    def stored(self, main_name: str) -> np.ndarray:
        """A value for each token, as for all that follow."""
        return self._real_values(self._columns[stored_name(self._name, main_name)])

    def _real_values(self, column: np.ndarray | Ragged) -> np.ndarray:
        if isinstance(column, Ragged):
            return column.values
        inputs = column[:, : self._sequence.length]
        return inputs.reshape(-1) if self._real is None else inputs[self._real]

    @cached_property
    def ids(self) -> np.ndarray:
        return self.stored("input_ids")

    def labels(self, dtype: np.dtype, restart: bool) -> np.ndarray:
        """With `restart`, no label joins two documents."""
        labels = self.ids.astype(dtype)
        if stored_name(self._name, "loss_mask") in self._columns:
            labels[self.stored("loss_mask") == 0] = IGNORED
        if prompt_slots := self._sequence.prompt_length:
            is_prompt = np.broadcast_to(
                np.arange(self._sequence.length) < prompt_slots, self._columns[self._name].shape
            )
            labels[self._real_values(is_prompt)] = IGNORED
        if restart:
            labels[self.starts] = IGNORED
        return labels

    def targets(self, dtype: np.dtype, restart: bool) -> np.ndarray:
        """For the rows of a `pack` that hold one more token."""
        ignored = self._columns.get("loss_mask", np.ones(1)) == 0
        ignored = ignored | (_start_marks(self._columns) & restart)
        return np.where(ignored, IGNORED, self._columns[self._name].astype(dtype))[:, 1:].reshape(-1)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where the documents of packed rows start. One that runs on from the previous row has lost its context."""
        marks = _start_marks(self._columns)
        marks[:, 0] = True
        return np.flatnonzero(self._real_values(marks))

    def document_lengths(self) -> Ragged:
        lengths = np.diff(self.starts, append=self.offsets[-1]).astype(np.int32)
        return Ragged(lengths, np.searchsorted(self.starts, self.offsets))

    def positions(self) -> np.ndarray:
        own_starts = self.starts.astype(np.int32).repeat(self.document_lengths().values)
        return np.arange(self.offsets[-1], dtype=np.int32) - own_starts


class DocumentStream:
    """The main sequence's tokens end to end, with the documents that `pack` has cut joined again."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._last_row = -2  # In the lowest layer.

    def take(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """For the next rows: their ids, and where among those documents start."""
        if self._sequence.mode != "pack":
            rows = Unpadded(columns, "input_ids", self._sequence)
            return rows.ids, rows.starts if is_packed(self._sequence) else rows.offsets[:-1]
        ids, marks = columns["input_ids"], _start_marks(columns)
        follows = np.diff(columns[KEY_ROW], prepend=self._last_row) == 1  # A subset has gaps.
        self._last_row = int(columns[KEY_ROW][-1])
        marks[~follows, 0] = True
        if not self._sequence.targets:
            return ids.reshape(-1), np.flatnonzero(marks)
        is_new = np.ones(ids.shape, bool)
        is_new[follows, 0] = False  # It was the previous row's last.
        return ids[is_new], np.flatnonzero(marks[is_new])


def _start_marks(columns: Columns) -> np.ndarray:
    return np.unpackbits(columns["document_starts"], axis=1, count=columns["input_ids"].shape[1]).view(bool)
