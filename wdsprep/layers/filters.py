"""`filter.where` and `filter.similarity`. Each measures every row, and keeps it by that measure."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from train_io.format.bfloat16 import BFLOAT16, rounded_to_bfloat16, without_bfloat16
from train_io.reading.columns import objects
from wdsprep.counts import add_to, coarse_counts, own_reason
from wdsprep.errors import RecipeError, closest
from wdsprep.fields.embedded_filter import SCORES, SIMILARITY, cosines, two_models
from wdsprep.layers.base import Base
from wdsprep.layers.drops import Drops
from wdsprep.layers.paths import FieldPath, Value, class_names, find_path, kind_of, require_one_value
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.layer import Bounds

WHERE = own_reason("where", None)
Number = int | float


class FieldValues(Protocol):
    def __getitem__(self, field: str, /) -> Any:
        """For all the rows: an array, or a list."""


@dataclass(frozen=True, kw_only=True)
class Condition(ABC):
    setting: str
    reason: str = WHERE
    # Of a range, with its ends included. Otherwise a row's measure must be one of `listed`.
    bounds: Mapping[str, Any]
    listed: frozenset[Value] = frozenset()

    @property
    @abstractmethod
    def fields(self) -> list[str]: ...

    @abstractmethod
    def measure(self, values: FieldValues, drops: Drops) -> np.ndarray:
        """Numbers, or objects. It drops the rows that have no value."""

    def keeps(self, measures: np.ndarray) -> np.ndarray:
        if measures.dtype == object:
            return np.fromiter(map(self._keeps_one, measures), bool, len(measures))
        numbers = without_bfloat16(measures)
        if not self.bounds:
            listed = [_as_stored(each, measures.dtype) for each in self.listed if not isinstance(each, str)]
            return np.isin(numbers, listed)
        least, most = (_as_stored(self.bounds.get(end, default), measures.dtype) for end, default in _OPEN.items())
        return (least <= numbers) & (numbers <= most)

    def _keeps_one(self, value: Any) -> bool:
        if isinstance(value, np.generic):
            return bool(self.keeps(np.array([value]))[0])
        if value is None or not self.bounds:
            return value in self.listed
        return self.bounds.get("min", value) <= value <= self.bounds.get("max", value)


_OPEN = {"min": -math.inf, "max": math.inf}


@dataclass(frozen=True, kw_only=True)
class Where(Condition):
    path: FieldPath

    @property
    def fields(self) -> list[str]:
        return [self.path.field]

    def measure(self, values: FieldValues, drops: Drops) -> np.ndarray:
        stored = values[self.path.field]
        if isinstance(stored, np.ndarray):
            if stored.size != len(stored):
                raise RecipeError(f"{self.setting}: a row has the shape {stored.shape[1:]}, and not one number.")
            self.require_numbers()
            return stored.reshape(-1)
        measures = self.path.values(stored, drops)
        if self.bounds:
            measures = [self._comparable(value, row, drops) for row, value in enumerate(measures)]
        drops.drop(np.array([value is None for value in measures]), "blank")
        return objects(measures)

    @property
    def compares_texts(self) -> bool:
        return any(isinstance(bound, str) for bound in self.bounds.values())

    def require_numbers(self) -> None:
        given = self.bounds.values() if self.bounds else self.listed
        if words := [each for each in given if isinstance(each, str) and number_of(each) is None]:
            raise RecipeError(f"{self.setting} has {words[0]!r}, but {self.path} holds numbers. Give a number.")

    def _comparable(self, value: Any, row: int, drops: Drops) -> Value:
        """The text "10" is more than 9, unless the range is of texts too, as of dates."""
        if value is None or value == "":
            return None
        if (number := number_of(value)) is not None:
            self.require_numbers()
        elif self.compares_texts:
            return value
        else:
            drops.reject(row, f"{self.setting} is a range of numbers, and {self.path} is {str(value)[:60]!r}")
        return number


@dataclass(frozen=True, kw_only=True)
class Similar(Condition):
    names: tuple[str, ...]

    @property
    def fields(self) -> list[str]:
        return list(self.names)

    def measure(self, values: FieldValues, drops: Drops) -> np.ndarray:
        first, second = (self._vectors(name, values[name]) for name in self.names)
        if first.shape != second.shape:
            raise RecipeError(
                f"{self.setting} compares {' with '.join(self.names)}, but their vectors have {first.shape[1]} and "
                f"{second.shape[1]} values. Make both with one model."
            )
        with np.errstate(invalid="ignore"):
            scores = cosines(first, second)
        for row in np.flatnonzero(np.isnan(scores)).tolist():
            drops.reject(row, f"{' or '.join(self.names)} has a value that is not finite")
        add_to(drops.counts.scores, coarse_counts(scores[drops.kept]))
        return scores

    def _vectors(self, name: str, stored: Any) -> np.ndarray:
        if not isinstance(stored, np.ndarray) or stored.ndim < 2 or stored[0].size != stored.shape[-1]:
            raise RecipeError(f"{self.setting} names {name}, which is not a vector of one width in every row.")
        return without_bfloat16(stored).reshape(len(stored), -1)


def apply(conditions: Sequence[Condition], values: FieldValues, drops: Drops) -> None:
    for condition in conditions:
        drops.drop(~condition.keeps(condition.measure(values, drops)), condition.reason)


def number_of(value: str | Number) -> Number | None:
    if not isinstance(value, str):
        return value
    for parse in (int, float, lambda text: ["false", "true"].index(text.lower())):
        with contextlib.suppress(ValueError):
            return parse(value)
    return None


def _as_stored(number: Any, dtype: np.dtype) -> Any:
    """A stored 0.3 is not the 0.3 that a recipe writes, and should count as that."""
    with np.errstate(over="ignore"):
        if dtype == BFLOAT16:
            return rounded_to_bfloat16(number)
        return dtype.type(number) if dtype.kind == "f" else number


def where_on_new_field(name: str, given: Bounds | list[str]) -> Where:
    where = _where(FieldPath(name), given)
    where.require_numbers()
    return where


def where_on_base(base: Base, name: str, given: Bounds | list[str]) -> Where:
    path = find_path(base, name, "filter.where")
    require_one_value(base, path, "filter.where")
    where = _where(path, given)
    if classes := class_names(base, path):
        return replace(where, bounds={}, listed=frozenset(_class_numbers(where, given, classes)))
    if kind_of(base, path.field) == "array":
        where.require_numbers()
    if path.field == "source" and base.manifest.source_names and isinstance(given, list):
        for source in given:
            _number_among(source, base.manifest.source_names, where.setting, "sources")
    return where


def _where(path: FieldPath, given: Bounds | list[str]) -> Where:
    setting = f"filter.where.{path}"
    if isinstance(given, list):  # As texts and as numbers, since JSON can hold either.
        numbers = {number for number in map(number_of, given) if number is not None}
        return Where(setting=setting, path=path, bounds={}, listed=frozenset({*given, *numbers}))
    written = given.model_dump(exclude_none=True)
    bounds: dict[str, Any] = {end: number_of(bound) for end, bound in written.items()}
    if None in bounds.values():
        bounds = written
    if len(bounds) == 2 and not bounds["min"] <= bounds["max"]:
        raise RecipeError(f"{setting} has the min {bounds['min']} and the max {bounds['max']}. Swap them.")
    return Where(setting=setting, path=path, bounds=bounds)


def _class_numbers(where: Where, given: Bounds | list[str], classes: list[str]) -> list[int]:
    """A number means the class of that name where the names are numerals, and otherwise the class at that place."""
    numerals = [number_of(name) for name in classes if name.lower() not in ("true", "false")]
    has_numerals = any(numeral is not None for numeral in numerals)
    if isinstance(given, list):
        places = {} if has_numerals else {str(place): place for place in range(len(classes))}
        return [
            places[name] if name in places else _number_among(name, classes, where.setting, "classes") for name in given
        ]
    if where.compares_texts:
        raise RecipeError(f"{where.setting} is a range of names. List the classes, as in [{classes[0]}].")
    measures = objects(list(map(number_of, classes)) if has_numerals else range(len(classes)))
    return np.flatnonzero(where.keeps(measures)).tolist()


def _number_among(name: str, names: list[str], setting: str, noun: str) -> int:
    if name in names:
        return names.index(name)
    guess = f" Did you mean {guess}?" if (guess := closest(name, names)) else ""
    shown = ", ".join(names[:20]) + (" ..." if len(names) > 20 else "")
    raise RecipeError(f"{setting} has {name!r}, but the {noun} are {shown}.{guess}")


def similarity_of(names: Sequence[str], least: float) -> Similar:
    return Similar(setting=SCORES, reason=SIMILARITY, names=tuple(names), bounds={"min": least})


def model_identity(record: Mapping[str, Any]) -> str | None:
    """The same for a model's text and image towers. None for a function, of which we cannot tell."""
    return record["fingerprint"].partition("-")[0] if "pooling" in record else None


def require_one_model(names: Sequence[str], models: Mapping[str, Mapping[str, Any]], allow: Sequence[str]) -> None:
    records = [models.get(name, {}) for name in names]
    if None not in (identities := set(map(model_identity, records))) and len(identities) > 1:
        stop_unless_allowed(allow, two_models(records[0]["model"], records[1]["model"]))
