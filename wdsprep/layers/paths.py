"""What a template or a filter names in the base: a field, or a value within one that holds JSON, as json.width."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_io.dataset import Dataset
from train_io.format.bfloat16 import without_bfloat16
from train_io.format.foreign import is_array_member
from train_io.format.manifest import Field, Summary
from wdsprep.errors import RecipeError, closest
from wdsprep.layers.base import INDEX, TOKENS, Base
from wdsprep.layers.drops import Drops

Value = str | int | float | bool | None


@dataclass(frozen=True)
class FieldPath:
    field: str
    keys: tuple[str, ...] = ()  # Into its JSON.

    def __str__(self) -> str:
        return ".".join([self.field, *self.keys])

    def values(self, stored: Iterable[Any], drops: Drops) -> list[Value]:
        """One for each row, or None where it has none. A row that holds anything else is a bad row."""
        values: list[Value] = []
        for row, value in enumerate(stored):
            try:
                values.append(self._value(value))
            except (ValueError, RecursionError) as error:
                drops.reject(row, f"{self} cannot be read: {error}")
                values.append(None)
        return values

    def _value(self, value: Any) -> Value:
        if isinstance(value, np.ndarray | np.generic):
            return without_bfloat16(np.asarray(value)).reshape(())[()]  # In its stored type.
        if isinstance(value, bytes):
            value = value.decode("utf-8-sig").strip()
        if self.keys and value is not None:
            value = json.loads(value or "null")
        for key in self.keys:
            is_index = isinstance(value, list) and key.isdecimal() and int(key) < len(value)
            value = value[int(key)] if is_index else value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, Value):
            raise ValueError(f"it holds a {type(value).__name__}, and not one number or text")
        return value


def field_names(dataset: Dataset) -> list[str]:
    return [*dataset.codec.field_names(), INDEX, *([TOKENS] if dataset.manifest.sequence else [])]


def path_in(dataset: Dataset, text: str) -> FieldPath | None:
    """A member's name may have dots too, so the longest name that the split has counts."""
    parts, names = text.strip().split("."), field_names(dataset)
    lengths = [count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in names]
    return FieldPath(".".join(parts[: lengths[0]]), tuple(parts[lengths[0] :])) if lengths else None


def find_path(base: Base, text: str, setting: str) -> FieldPath:
    """One that all splits have."""
    for dataset in base.filled:
        if path_in(dataset, text) is None:
            names = list(dict.fromkeys(field_names(dataset)))
            guess = f" Did you mean {guess}?" if (guess := closest(text, names)) else ""
            raise RecipeError(
                f"{setting} names {text}, which the split {dataset.split} of {base.store} does not have. "
                f"Its fields: {', '.join(names)}.{guess}"
            )
    path = path_in(base.filled[0], text)
    assert path is not None
    if path.keys and kind_of(base, path.field) not in ("text", "bytes"):
        raise RecipeError(f"{setting} names {text}, but {path.field} holds no JSON. Name the field alone.")
    return path


def stored_field(base: Base, name: str) -> Field | None:
    return next((field for field in base.manifest.fields if field.name == name), None)


def kind_of(base: Base, name: str) -> str:
    """One of "array", "text", "image", "images" and "bytes"."""
    codec = base.filled[0].codec
    if name in (INDEX, TOKENS):
        return "array"
    if name not in codec.stored or (name == "source" and base.manifest.source_names):
        return "text"
    if field := stored_field(base, name):
        return "array" if field.is_array else field.dtype
    return "array" if is_array_member(codec.stored[name]) else "bytes"


def require_one_value(base: Base, path: FieldPath, setting: str) -> None:
    field, kind = stored_field(base, path.field), kind_of(base, path.field)
    if kind in ("image", "images") or (kind == "array" and field and field.shape not in ((), (1,))):
        advice = f" For a row's length, name {TOKENS}." if path.field == "input_ids" else ""
        raise RecipeError(f"{setting} names {path}, which is not one number, class or text in each row.{advice}")


def class_names(base: Base, path: FieldPath) -> list[str]:
    return list(base.manifest.summaries.get(path.field, Summary()).classes)
