"""Records: tokenized documents on their way to rows, held a column at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import take

Columns = dict[str, Any]  # Each is a NumPy array or a Ragged, and all have the same number of rows.


def concat_columns(parts: Sequence[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name, first in parts[0].items():
        concat: Any = Ragged.concat if isinstance(first, Ragged) else np.concatenate
        joined[name] = concat([part[name] for part in parts])
    return joined


def take_rows(columns: Columns, rows: slice | np.ndarray) -> Columns:
    if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
        return columns
    return {name: take(column, rows) for name, column in columns.items()}


def _those_present(columns: Columns) -> Columns:
    return {name: column for name, column in columns.items() if column is not None}


@dataclass(frozen=True)
class TokenColumns:
    """One sequence of tokens for each record."""

    ids: Ragged  # With special tokens.
    loss: Ragged | None = None  # For each id, 1 if it is learnt.
    prompt_lengths: np.ndarray | None = None  # How many of the ids go in the prompt's own slots.
    document_starts: Ragged | None = None  # Where a record is several documents: for each id, 1 if one starts there.
    types: Ragged | None = None  # For pairs of texts: each id's token type.

    def to_columns(self) -> Columns:
        return _those_present(vars(self))

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        return cls(**{name: columns[name] for name in cls.__dataclass_fields__ if name in columns})

    def split_at(self, offsets: np.ndarray) -> "TokenColumns":
        """The same tokens, divided into other records."""
        loss = None if self.loss is None else Ragged(self.loss.values, offsets)
        return TokenColumns(Ragged(self.ids.values, offsets), loss)


@dataclass(frozen=True)
class Records:
    """What rows are made of. A record is a document, or a piece of a long one."""

    tokens: TokenColumns
    fields: Columns  # Those of the other fields, under names that start with their keys, as "keep.title" does.
    source: np.ndarray  # The source's index in the recipe.
    starts_document: np.ndarray  # False for the later pieces of a long document.

    def __len__(self) -> int:
        return len(self.source)

    def to_columns(self) -> Columns:
        """Each attribute under its own name, with `tokens` and `fields` spread out."""
        own = _those_present(vars(self))
        return own.pop("tokens").to_columns() | own.pop("fields") | own

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        fields = {name: column for name, column in columns.items() if "." in name}
        own = {name: columns[name] for name in cls.__dataclass_fields__ if name in columns}
        return cls(TokenColumns.from_columns(columns), fields, **own)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls.from_columns(concat_columns([part.to_columns() for part in parts]))

    def select(self, rows: slice | np.ndarray) -> Self:
        return self.from_columns(take_rows(self.to_columns(), rows))


@dataclass(frozen=True)
class KeyedRecords(Records):
    """Records until they are in their final order and counted."""

    truncated_tokens: np.ndarray
    ordinal: np.ndarray  # Rises through the input.
    sort_key: np.ndarray  # Sorting by it gives the final order.
    digest: np.ndarray | None = None  # Where dedup or holdout needs it: 128 bits of the text, as two integers.
    holdout_hash: np.ndarray | None = None  # Where holdout goes by less than the digest does.
    signature: np.ndarray | None = None  # For `dedup.near`.

    def without_keys(self) -> Records:
        return Records(self.tokens, self.fields, self.source, self.starts_document)
