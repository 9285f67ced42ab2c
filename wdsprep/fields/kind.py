"""What every kind of field answers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from train_io.format.manifest import Field, Sequence, Summary
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.tokens import TokenField
from wdsprep.recipe.schema import KeptSection
from wdsprep.records import Columns
from wdsprep.sources import Documents

LABEL_NAMES = ("label", "labels", "class", "cls", "target")
_SHOWN_CHARS = 2000
Shape = tuple[int | None, ...]  # With None for an axis along which rows differ.


def common_shape(shapes: Collection[Shape]) -> Shape:
    """That of all their rows together.

    >>> common_shape([(80, 7), (80, 9)]), common_shape([(80,), (80, 2)])
    ((80, None), (None, None))
    """
    if len(set(map(len, shapes))) > 1:
        return (None,) * max(map(len, shapes))
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


class FieldKind(ABC):
    """A field beside the tokens. Its `key`, such as "keep.title", names its template and starts its columns' names."""

    name: str
    key: str
    label_form: Any = None  # For a label: what two datasets must share for its hashes to be comparable.

    @abstractmethod
    def stored_fields(self) -> list[Field]:
        """What the manifest lists for it."""

    @abstractmethod
    def to_columns(self, candidates: Candidates) -> Columns:
        """What passes through the shuffle, with a row for each candidate. It may drop candidates."""

    def to_members(self, columns: Columns) -> Columns:
        """From its columns to the values of its stored fields, by their names."""
        return {self.name: columns[self.key]}

    def member_outlines(self, columns: Columns) -> Columns:
        """The same for members that vary in size, of which only the lengths are used. Raggeds may lack values."""
        return self.to_members(columns)

    def label_hashes(self, columns: Columns) -> np.ndarray | None:
        """For a label: a uint64 for each row's value. Rows with different labels are not copies of each other."""
        return None

    def shapes(self, columns: Columns) -> dict[str, Shape]:
        """For stored fields whose shape only all rows together show: that of these, by name. They may be outlines."""
        return {}

    def count(self, columns: Columns) -> Mapping[float, int]:
        """For `summary`: how often some values occur in rows that are kept. Raggeds may lack values."""
        return {}

    def summary(self, counts: Mapping[float, int]) -> Summary | None:
        """What the manifest says of all rows, from the sum of their counts."""
        return None

    @staticmethod
    def describe(value: Any) -> str:
        """One row's stored value, as `show` prints it."""
        if isinstance(value, bytes):
            with contextlib.suppress(UnicodeDecodeError):
                if b"\0" not in value:  # Sound and other binary data can be valid UTF-8 too.
                    return value.decode()[:_SHOWN_CHARS]
            return f"{len(value):,} bytes"
        if isinstance(value, np.ndarray) and value.ndim:
            values = np.array2string(value.reshape(-1), threshold=6, precision=3)  # On one line, whatever its axes.
            return f"{value.dtype}{list(value.shape)} {values}"
        return str(value)


class KeptField(FieldKind):
    """An entry of `keep`. `tokens` makes the row's main sequence, for a kind that tokenizes too."""

    Settings: ClassVar[type[KeptSection]]
    sequence: Sequence | None = None  # For a kind that is a sequence of tokens, so that the loader derives its fields.
    learns_from_rows = False

    def __init__(self, name: str, settings: Any, tokens: TokenField) -> None:
        self.name, self.key, self.settings, self.tokens = name, f"keep.{name}", settings, tokens

    @classmethod
    def describe_under(cls, entry: Any, value: Any) -> str:
        """`describe`, for a kind that needs its `entry` of keep, as the manifest records it."""
        return cls.describe(value)

    def first_values(self, documents: Documents) -> list[Any]:
        """What `learn_from` needs of a batch."""
        return documents.texts[self.key].to_pylist()

    def learn_from(self, first_values: list[Any]) -> None:
        """Under `learns_from_rows`, the plan calls it with its template's first values, before any other method."""
