"""Which fields a batch has, and how rows become batches."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch

from train_io.format.foreign import decode_member
from train_io.format.layout import row_key
from train_io.mix import Corpus
from train_io.reading.columns import SAMPLE, Columns, Rows
from train_io.tokens import TOKEN_FIELDS, Tokens

_BOOKKEEPING = ("document_starts", "source")


class Collator:
    def __init__(self, corpus: Corpus, fields: Iterable[str] | None, flatten: bool = False) -> None:
        self._stored, self._foreign = corpus.stored, corpus.manifest.foreign
        self._split, self._flatten = corpus.datasets[0].split, flatten
        self._sequence = None if self._foreign else corpus.manifest.sequence
        self._ragged = self._sequence is not None and self._sequence.mode == "ragged"
        if isinstance(fields, str):
            raise ValueError(f"fields is the string {fields!r}. Give a list, such as [{fields!r}].")
        self.fields = self._default_fields() if fields is None else list(dict.fromkeys(fields))
        self._check(corpus)
        self._token_fields = [name for name in self.fields if name in TOKEN_FIELDS] if self._sequence else []

    def _default_fields(self) -> list[str]:
        if self._flatten:
            return ["input_ids", "labels", "position_ids"]
        if self._foreign:
            return [*self._stored, "valid"]
        tensors = [name for name, dtype in self._stored.items() if dtype != "text" and name not in _BOOKKEEPING]
        targets = ["targets"] if self._sequence and self._sequence.targets else []
        return tensors + ["attention_mask"] * self._ragged + targets + ["valid"]

    def _check(self, corpus: Corpus) -> None:
        if self._flatten and not self._sequence:
            raise ValueError(f"flatten=True needs tokens that wdsprep wrote, and {corpus} has none.")
        if self._flatten and "attention_mask" in self.fields:
            raise ValueError(
                "flatten=True leaves no padding, and with an attention_mask a model lets documents attend to each "
                "other. Remove it from fields."
            )
        known = [*self._stored, "valid", "__key__", "__index__"]
        if self._sequence:
            known += ["attention_mask", "labels", "targets", "position_ids"]
        if not self._foreign and all(dataset.manifest.source_names for dataset in corpus.datasets):
            known.append("source")
        known = list(dict.fromkeys(known))
        for name in self.fields:
            if name not in known:
                guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(str(name), known, 1))
                raise ValueError(f"{corpus} has no field {name!r}. Its fields: {', '.join(known)}.{guess}")
        if not self.fields:
            raise ValueError(f"fields is empty. Name some of: {', '.join(known)}.")

    @property
    def needs(self) -> dict[str, str]:
        """The stored fields to read, with their types."""
        names = set(self.fields)
        if self._token_fields or self._flatten:
            names.add("input_ids")
        if self._flatten or names & {"labels", "targets", "position_ids", "loss_mask"}:
            names |= {"attention_mask", "loss_mask", "document_starts"}
        if self._foreign:
            return {}
        return {name: dtype for name, dtype in (self._stored | {"source": "text"}).items() if name in names}

    def batches(self, rows: Rows) -> Iterator[dict[str, Any]]:
        counts = np.maximum(rows.sizes, 1)
        valid = np.repeat(rows.sizes > 0, counts)
        cuts = [slice(*pair) for pair in pairwise([0, *np.cumsum(counts).tolist()])]
        if self._ragged or self._flatten or self._foreign:  # Their shapes depend on the batch.
            for cut in cuts:
                values = self._values({name: column[cut] for name, column in rows.columns.items()}, valid[cut])
                yield {name: _tensor(value) for name, value in values.items()}
            return
        # Working on many batches at once matters where they are small.
        values = self._values(rows.columns, valid)
        pieces = [
            map(torch.from_numpy, map(value.__getitem__, cuts))
            if isinstance(value, np.ndarray)
            else map(value.__getitem__, cuts)
            for value in values.values()
        ]
        yield from map(dict, map(zip, repeat(self.fields), zip(*pieces, strict=True)))

    def _values(self, columns: Columns, valid: np.ndarray) -> dict[str, Any]:
        derived: dict[str, Any] = {"valid": valid}
        if self._sequence and (self._token_fields or self._flatten):
            tokens = Tokens(columns, valid, self._sequence, restart=self._flatten or "position_ids" in self.fields)
            if self._flatten:
                derived |= tokens.flattened(self._token_fields)
            else:
                derived |= {name: tokens.field(name) for name in self._token_fields}
        values = {name: derived[name] if name in derived else self._column(name, columns) for name in self.fields}
        return values | {name: value for name, value in derived.items() if name != "valid"}

    def _column(self, name: str, columns: Columns) -> Any:
        if name in columns:
            return columns[name].tolist() if columns[name].dtype == object else _widened(columns[name])
        if not self._foreign:
            return [row_key(self._split, row) for row in columns["__index__"].tolist()]
        if name == "__key__":
            return [sample["__key__"] for sample in columns[SAMPLE]]
        suffix = self._stored[name]
        return _stacked([decode_member(sample, suffix) if suffix in sample else None for sample in columns[SAMPLE]])


def _widened(array: np.ndarray) -> np.ndarray:
    """Embeddings and losses take no narrower integers, and torch no other byte order."""
    return array.astype(np.int64 if array.dtype.kind in "iu" else array.dtype.newbyteorder("="), copy=False)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _tensor(value: Any) -> Any:
    return torch.from_numpy(value) if _is_numeric(value) else value


def _stacked(members: list[Any]) -> Any:
    """One array, where the members are arrays of one shape; otherwise a list."""
    members = [_widened(member) if _is_numeric(member) else member for member in members]
    if all(map(_is_numeric, members)) and len({member.shape for member in members}) == 1:
        return np.stack(members)
    return [_tensor(member) for member in members]


def to_device(value: Any, device: torch.device) -> Any:
    """Copy the tensors in a batch, without waiting for an accelerator."""
    if isinstance(value, torch.Tensor):
        # Only a copy from pinned memory overlaps with the work on the device.
        if value.is_cpu and device.type in ("cuda", "xpu"):
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, Mapping):
        return {name: to_device(each, device) for name, each in value.items()}
    if isinstance(value, list | tuple):
        moved = [to_device(each, device) for each in value]
        return getattr(value, "_make", type(value))(moved)  # A named tuple has _make.
    return value
