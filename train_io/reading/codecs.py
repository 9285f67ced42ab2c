"""What the samples of a dataset mean. wdsprep's own shards have one codec, and those of other tools another."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from train_io.errors import DatasetError
from train_io.format.foreign import decode_member, field_names, parse_samples
from train_io.format.layout import member_suffix, row_key, with_stock_name
from train_io.format.manifest import Field, Manifest, Tensor, per_token_names
from train_io.format.manifest import Sequence as TokenSequence
from train_io.format.members import member_content
from train_io.format.tars import TarReader
from train_io.reading.columns import Columns, objects, value_at
from train_io.reading.decode import decode_fields, layout_error
from train_io.reading.values import common_tensor, is_numeric, listed, stacked, widened

MASKS = ("attention_mask", "loss_mask")  # In a Mix, a dataset that stores none has all ones.
KEY = "__key__"  # As a column, it is read from the tars. Only another tool's keys need that.
KEY_ROW = "__key_row__"  # The column from which our own keys follow: each row's number in the lowest layer.
SAMPLES = "__samples__"  # The column of another tool's samples: for each, the bytes of its members by suffix.
_BOOKKEEPING = ("document_starts", "source")


class Codec(ABC):
    """Turns the blocks of one split into columns, and columns into the values that a user sees."""

    writer: str
    stored: dict[str, str]  # Each stored field's name, and how it is stored.
    sequence: TokenSequence | None = None  # How documents became rows of tokens, if that is known.
    kept_sequences: Mapping[str, TokenSequence] = {}  # The same for the rows' other sequences, by name.
    per_token_fields: Collection[str] = ()  # The stored fields that may belong to the main sequence.
    shapes_vary = True  # Whether a field can have another shape in another row.

    def __init__(self, manifest: Manifest, split: str) -> None:
        self.manifest, self.split = manifest, split

    @abstractmethod
    def mixed_with(self, others: Sequence[Self]) -> Self:
        """The codec for rows that come from this dataset or from `others`."""

    @abstractmethod
    def field_names(self) -> list[str]:
        """The fields that `values` gives."""

    @abstractmethod
    def default_fields(self) -> list[str]:
        """Those that a batch has if the user names none."""

    @abstractmethod
    def columns_for(self, fields: Collection[str]) -> dict[str, str]:
        """What to ask `decode` for, to get `fields`: stored fields, each with the type to hold it in."""

    @abstractmethod
    def stored_columns(self) -> dict[str, str]:
        """The same for `stored_row` and `sample`."""

    @abstractmethod
    def decode(self, data: memoryview, rows: int, wanted: Mapping[str, str], place: str) -> Columns:
        """The columns of the `rows` rows in `data`. Arrays may be views of `data`. `place` is for messages."""

    @abstractmethod
    def values(self, field: str, columns: Columns) -> np.ndarray | list[Any]:
        """A field of all the rows: one array where they are numbers of one shape, and otherwise a list."""

    @abstractmethod
    def stored_row(self, columns: Columns, row: int) -> dict[str, Any]:
        """One row's fields, in their stored types."""

    @abstractmethod
    def sample(self, columns: Columns, row: int) -> dict[str, Any]:
        """One row as stock webdataset gives it: `__key__`, and the bytes of each member under its suffix."""


class OwnCodec(Codec):
    """Every sample has the fields that the manifest lists, and each is a column."""

    writer = "wdsprep"

    def __init__(self, manifest: Manifest, split: str) -> None:
        super().__init__(manifest, split)
        self.stored = {field.name: field.dtype for field in manifest.fields}
        self.sequence, self.kept_sequences = manifest.sequence, manifest.kept_sequences
        self.per_token_fields = per_token_names(manifest)
        self.shapes_vary = any(None in field.shape for field in manifest.fields)
        self._names_sources = bool(manifest.source_names)
        self._has_stock_names = manifest.format_version >= 3

    def mixed_with(self, others: Sequence[Self]) -> Self:
        codecs, mixed = [self, *others], copy.copy(self)
        dtypes: dict[str, list[str]] = {}
        for codec in codecs:
            for name, dtype in codec.stored.items():
                dtypes.setdefault(name, []).append(dtype)
        mixed.stored = {
            name: _widest(found) for name, found in dtypes.items() if name in MASKS or len(found) == len(codecs)
        }
        mixed.kept_sequences = {name: each for name, each in self.kept_sequences.items() if name in mixed.stored}
        mixed._names_sources = all(codec._names_sources for codec in codecs)
        mixed._has_stock_names = all(codec._has_stock_names for codec in codecs)
        return mixed

    def field_names(self) -> list[str]:
        return [*self.stored, "__key__", "source"] if self._names_sources else [*self.stored, "__key__"]

    def default_fields(self) -> list[str]:
        """A model that takes tokens would refuse the texts beside them."""
        names = [name for name in self.stored if name not in _BOOKKEEPING]
        has_tokens = self.sequence or self.kept_sequences
        return [name for name in names if self.stored[name] != "text"] if has_tokens else names

    def columns_for(self, fields: Collection[str]) -> dict[str, str]:
        return {name: dtype for name, dtype in (self.stored | {"source": "text"}).items() if name in fields}

    def stored_columns(self) -> dict[str, str]:
        return self.stored

    def decode(self, data: memoryview, rows: int, wanted: Mapping[str, str], place: str) -> Columns:
        columns = decode_fields(data, rows, self.manifest, wanted, place)
        if KEY in wanted:
            keys = [member.key for member in TarReader(io.BytesIO(data), place).members()]
            columns[KEY] = objects(keys[:: len(self.stored)])
        if wanted.get("source") == "text":
            numbers = columns.get("source", np.zeros(rows, int))  # A single source is not stored.
            if numbers.max() >= len(self.manifest.source_names):
                raise DatasetError(f"{place} names a source that the manifest does not. Write the dataset again.")
            columns["source"] = objects(self.manifest.source_names)[numbers]
        return columns

    def values(self, field: str, columns: Columns) -> np.ndarray | list[Any]:
        if field == "__key__":
            return [row_key(self.split, number) for number in columns[KEY_ROW].tolist()]
        column = columns[field]
        if column.dtype != object:
            return widened(column)
        if self.stored.get(field, "text") == "text":
            return column.tolist()
        # Copies, since a row can come twice, and a transform may change it in place.
        return [widened(value.copy()) if is_numeric(value) else copy.copy(value) for value in column]

    def stored_row(self, columns: Columns, row: int) -> dict[str, Any]:
        return {name: value_at(columns[name], row) for name in self.stored}

    def sample(self, columns: Columns, row: int) -> dict[str, Any]:
        sample: dict[str, Any] = {"__key__": row_key(self.split, int(columns[KEY_ROW][row]))}
        for suffix, field in self._members.items():
            sample[suffix] = member_content(field, value_at(columns[field.name], row))
        return sample

    @cached_property
    def _members(self) -> dict[str, Field]:
        """By their suffixes, as they would be without groups."""
        fields = {field.name: field for field in self.manifest.fields}
        stored = [fields.get(name, Field(name, "uint8")) for name in self.stored]  # In a Mix, it may lack a mask.
        named = [with_stock_name(field) if self._has_stock_names else _without_stock_name(field) for field in stored]
        return {member_suffix(field, 1): field for field in named}


class ForeignCodec(Codec):
    """A sample has whatever members the other tool gave it, so one column holds each row's dict of them.

    The manifest has fields only where a dataset that is built on those tars adds them.
    """

    writer = "another tool"

    def __init__(self, manifest: Manifest, split: str) -> None:
        super().__init__(manifest, split)
        tars = manifest.tars(split)
        self.members, self._tensors = field_names(tars.members), tars.tensors
        self._added = OwnCodec(manifest, split)
        self.stored = self.members | self._added.stored

    def mixed_with(self, others: Sequence[Self]) -> Self:
        mixed = copy.copy(self)
        mixed.members = field_names([suffix for codec in (self, *others) for suffix in codec.members.values()])
        mixed._tensors = _common_tensors([codec._tensors for codec in (self, *others)])
        mixed._added = self._added.mixed_with([codec._added for codec in others])
        mixed.stored = mixed.members | mixed._added.stored
        return mixed

    def field_names(self) -> list[str]:
        return [*self.stored, "__key__"]

    def default_fields(self) -> list[str]:
        return list(self.stored)

    def columns_for(self, fields: Collection[str]) -> dict[str, str]:
        columns = {name: dtype for name, dtype in (self._added.stored | {KEY: "text"}).items() if name in fields}
        return columns if self.members.keys().isdisjoint(fields) else columns | {SAMPLES: "members"}

    def stored_columns(self) -> dict[str, str]:
        return self._added.stored | {SAMPLES: "members"}

    def decode(self, data: memoryview, rows: int, wanted: Mapping[str, str], place: str) -> Columns:
        samples = parse_samples(bytes(data), place)
        if len(samples) < rows:  # An index from release 0.1 counts a folder's hidden files as a sample.
            samples = parse_samples(bytes(data), place, hidden=True)
        if len(samples) != rows:
            raise layout_error(place)
        columns = {KEY: objects([sample["__key__"] for sample in samples])} if KEY in wanted else {}
        if SAMPLES in wanted:
            columns[SAMPLES] = objects([{**sample, "__url__": place} for sample in samples])
        return columns

    def values(self, field: str, columns: Columns) -> np.ndarray | list[Any]:
        if field == KEY:
            return columns[KEY].tolist()
        if field in self._added.stored:
            return self._added.values(field, columns)
        samples = columns[SAMPLES]
        suffix = self.stored[field]
        members: list[Any] = [decode_member(sample, suffix) if suffix in sample else None for sample in samples]
        if self._tensors is None:  # Only these rows can tell.
            return stacked(members)
        if (tensor := self._tensors.get(suffix)) is None:
            return listed(members)
        for sample, member in zip(samples, members, strict=True):
            if not is_numeric(member) or member.shape != tensor.shape:
                raise layout_error(sample["__url__"])
        return np.array(members, tensor.dtype)

    def stored_row(self, columns: Columns, row: int) -> dict[str, Any]:
        sample = columns[SAMPLES][row]
        suffixes = field_names([suffix for suffix in sample if suffix not in ("__key__", "__url__")])
        members = {name: decode_member(sample, suffix) for name, suffix in suffixes.items()}
        return {"__key__": sample["__key__"]} | members | self._added.stored_row(columns, row)

    def sample(self, columns: Columns, row: int) -> dict[str, Any]:
        return self._added.sample(columns, row) | columns[SAMPLES][row]


def codec_for(manifest: Manifest, split: str) -> Codec:
    return ForeignCodec(manifest, split) if manifest.foreign else OwnCodec(manifest, split)


def _common_tensors(of_datasets: list[dict[str, Tensor] | None]) -> dict[str, Tensor] | None:
    """The members that are one tensor over all the datasets; or None, if one's manifest does not say."""
    known = [tensors for tensors in of_datasets if tensors is not None]
    if len(known) < len(of_datasets):
        return None
    shared = set(known[0]).intersection(*known)
    kinds = {suffix: [(each[suffix].dtype, each[suffix].shape) for each in known] for suffix in shared}
    return {suffix: tensor for suffix in shared if (tensor := common_tensor(kinds[suffix]))}


def _without_stock_name(field: Field) -> Field:
    return replace(field, has_stock_name=False)


def _widest(dtypes: list[str]) -> str:
    return dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*dtypes).name
