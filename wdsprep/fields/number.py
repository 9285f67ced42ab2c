"""A kept number, class, or list of one length of either."""

import contextlib
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pydantic
import xxhash

from train_io.arithmetic import mix_bits
from train_io.format.manifest import Field, NumberType, Summary
from train_io.ragged import Ragged
from wdsprep.arrays import to_strings, to_texts
from wdsprep.counts import Finding, coarse_counts, number_summary, own_reason
from wdsprep.errors import RecipeError
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.classes import NO_CLASS, Classes, FoundClasses, SourceNames, hash_of, meaning_of
from wdsprep.fields.kind import LABEL_NAMES, KeptField
from wdsprep.fields.tokens import TokenField
from wdsprep.recipe.schema import KeptSection
from wdsprep.records import Columns
from wdsprep.sources.rows import excerpt

_TRUTH_VALUES = {"false": 0, "true": 1}
_WHOLE = re.compile(r"[+-]?\d+(\.0*)?")  # pandas writes 7.0 for 7 in a column with a missing value.
_EXACT_IN_FLOAT32 = 1 << 24  # Every whole number up to this is.
_WHOLE_BY_DEFAULT = ("labels", "cls")
UNLABELLED = own_reason(
    "unlabelled",
    "Their class is -1, which stands for none. Leave out the split that has no labels; or if -1 is a class, "
    "list it in classes.",
)


class _BadNumberError(Exception):
    """The message completes a sentence about the value."""


def _class_name(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool) else value  # As a template renders it.


_ClassName = Annotated[str, pydantic.BeforeValidator(_class_name)]


def _auto_or_list(value: Any) -> Any:
    if isinstance(value, str) and value != "auto":
        raise ValueError("it must be auto, or a list of names")
    return value


def _float32_would_round(text: str, exact: Decimal) -> bool:
    """For a whole number. A float32 of a table is written with its fewest digits, and so only seems to be rounded."""
    if not _WHOLE.fullmatch(text) or int(np.float32(text)) == exact:
        return False
    return "." not in text or Decimal(str(np.float32(text))) != exact


def _can_number(dtype: str, classes: int) -> bool:
    return not classes or bool(np.array(classes - 1).astype(dtype) == classes - 1)


class NumberField(KeptField):
    class Settings(KeptSection):
        may_be_blank, may_be_labels, is_cleaned = False, True, False

        number: str
        dtype: NumberType | None = None
        classes: Annotated[list[_ClassName] | Literal["auto"], pydantic.BeforeValidator(_auto_or_list)] | None = None

        @pydantic.model_validator(mode="after")
        def _check(self) -> Self:
            if not isinstance(self.classes, list):
                return self
            if not self.classes or len({name.strip() for name in self.classes}) < len(self.classes):
                raise ValueError("classes is empty, or has one name twice; list each class once")
            if self.dtype and not _can_number(self.dtype, len(self.classes)):
                raise ValueError(f"{self.dtype} cannot number {len(self.classes):,} classes; remove dtype")
            return self

    learns_from_rows = True

    def __init__(self, name: str, settings: Settings, tokens: TokenField) -> None:
        super().__init__(name, settings, tokens)
        self._shape: tuple[int, ...] = ()
        self.learn_classes([])

    def learn_classes(self, by_source: Sequence[SourceNames]) -> None:
        self.finds_classes = self.settings.classes == "auto"
        self._classes = (
            FoundClasses(by_source) if self.finds_classes else Classes(self.key, self.settings.classes, by_source)
        )
        is_whole = self._classes or self.name in _WHOLE_BY_DEFAULT
        self._dtype = np.dtype(self.settings.dtype or ("int64" if is_whole else "float32"))
        self._require_room_for_classes()
        # Other numbers, such as ids and times, would make every row unique.
        if self._classes or self.name in LABEL_NAMES:
            self.label_form = "auto" if self.finds_classes else sorted(self.class_names)

    @property
    def class_names(self) -> list[str]:
        return self._classes.numbering.names

    def add_classes(self, names: Iterable[str]) -> None:
        """Under `classes: auto`. All must have been added before any row gets its number."""
        if isinstance(self._classes, FoundClasses):
            self._classes.add(names)
            self._require_room_for_classes()

    def add_listed_values(self, values: Iterable[str]) -> None:
        """The same for its template's values, in a source whose files name no classes."""
        self.add_classes({meaning_of(value.strip()) for value in values} - {"", NO_CLASS})

    def _require_room_for_classes(self) -> None:
        if not _can_number(self._dtype.name, len(self.class_names)):
            raise RecipeError(
                f"{self.key}: {self._dtype} cannot number {len(self.class_names):,} classes. Remove dtype."
            )

    def learn_from(self, first_values: list[str]) -> None:
        """Whether rows hold lists, and of which length. The commonest wins, since the first row may be a bad one."""
        shapes: Counter[tuple[int, ...]] = Counter()
        for text in first_values:
            with contextlib.suppress(_BadNumberError):
                items = self._items(text)
                shapes[() if items is None else (len(items),)] += 1
        self._shape = max(shapes, key=shapes.__getitem__, default=())

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, self._dtype.name, self._shape)]  # type: ignore[arg-type]

    def to_columns(self, candidates: Candidates) -> Columns:
        numbers = self._all_at_once(candidates.rendered[self.key])
        numbers = self._one_by_one(candidates) if numbers is None else numbers
        if self.name in ("label", *_WHOLE_BY_DEFAULT) and not self._shape and numbers.dtype.kind == "i":
            problem = (
                f"have -1 in {self.key}, which usually stands for no class. List the classes: "
                "such rows are then dropped, unless -1 is among them."
            )
            candidates.tally.count_finding(
                Finding("minus_one", problem), np.sum(numbers[candidates.kept] == int(NO_CLASS))
            )
        return {self.key: numbers}

    def to_members(self, columns: Columns) -> Columns:
        column = columns[self.key]
        return {self.name: self._classes.numbering.numbers_of(column).astype(self._dtype) if self._classes else column}

    def _one_by_one(self, candidates: Candidates) -> np.ndarray:
        texts = candidates.rendered[self.key]
        numbers = np.zeros((candidates.count, *self._shape), np.uint64 if self._classes else self._dtype)
        value_of = functools.cache(functools.partial(self._value, candidates=candidates))  # Classes come again.
        is_unlabelled = np.zeros(candidates.count, bool)
        for row, text in enumerate(to_texts(texts)):
            try:
                numbers[row] = value_of(text)
            except _BadNumberError as fault:
                is_unlabelled[row] = bool(self._classes) and meaning_of(text.strip()) == NO_CLASS
                if not is_unlabelled[row]:
                    candidates.reject(row, f"{self.key} is {excerpt(text)}, which {fault}")
        candidates.drop(is_unlabelled, UNLABELLED)
        return numbers

    def label_hashes(self, columns: Columns) -> np.ndarray | None:
        """Of a class's name, so that another dataset may number it otherwise."""
        if self.label_form is None:
            return None
        values = columns[self.key].reshape(len(columns[self.key]), math.prod(self._shape))
        items = values if self._classes else values.astype(np.float64).view(np.uint64)
        hashes = np.full(len(items), xxhash.xxh3_64_intdigest(self.name.encode()), np.uint64)
        for column in items.T:
            hashes = mix_bits(hashes + column)
        return hashes

    def _all_at_once(self, texts: Ragged) -> np.ndarray | None:
        """None unless every row is plainly one number that fits."""
        if self._shape or self._classes or not len(texts):
            return None
        try:
            parsed = np.from_dlpack(to_strings(texts).cast(pa.float64()))
        except pa.ArrowInvalid:
            return None
        with np.errstate(all="ignore"):
            numbers = parsed.astype(self._dtype)
        if self._dtype.kind == "f":
            may_be_an_id = self.settings.dtype is None and np.abs(parsed).max() > _EXACT_IN_FLOAT32
            return numbers if np.isfinite(numbers).all() and not may_be_an_id else None
        has_few_digits = texts.lengths.max() < 16  # So a float64 holds it exactly.
        return numbers if has_few_digits and (numbers == parsed).all() else None

    def _value(self, text: str, candidates: Candidates) -> Any:
        items = self._items(text)
        if (() if items is None else (len(items),)) != self._shape:
            expected = f"lists of {self._shape[0]:,}" if self._shape else "single values"
            raise _BadNumberError(f"is unlike the first rows, since they hold {expected}")
        convert = functools.partial(self._class_hash, candidates=candidates) if self._classes else self._number
        return convert(text.strip()) if items is None else [convert(item.strip()) for item in items]

    def _items(self, text: str) -> list[str] | None:
        """None for a single value."""
        if not text.lstrip().startswith("[") or text.strip() in self._classes:
            return None
        try:
            items = json.loads(text, parse_float=str, parse_int=str, parse_constant=str)
        except (ValueError, RecursionError):
            raise _BadNumberError("is no list as JSON writes one, such as [1, 2]") from None
        if not items:
            raise _BadNumberError("is an empty list")
        return [item if isinstance(item, str) else json.dumps(item) for item in items]

    def _number(self, text: str) -> float:
        try:
            exact = Decimal(_TRUTH_VALUES.get(text.lower(), text))
        except InvalidOperation:
            fix = "For names, list them in classes" if text[:1].isalpha() else "Write numbers as in 1234.5"
            raise _BadNumberError(f"holds no number in {excerpt(text)}. {fix}") from None
        if not exact.is_finite():
            raise _BadNumberError("is not finite")
        limits: Any = np.finfo(self._dtype) if self._dtype.kind == "f" else np.iinfo(self._dtype)
        if not Decimal(np.array(limits.min).item()) <= exact <= Decimal(np.array(limits.max).item()):
            raise _BadNumberError(f"does not fit {self._dtype}. Give the field a wider dtype")
        if self._dtype.kind == "f":
            if self.settings.dtype is None and _float32_would_round(text, exact):
                raise _BadNumberError("float32 would round. Add dtype: int64 to the field, or float32 if that is meant")
            return float(exact)
        if exact != math.floor(exact):
            raise _BadNumberError(f"has a fraction that {self._dtype} cannot hold. Add dtype: float32 to the field")
        return int(exact)

    def _class_hash(self, value: str, candidates: Candidates) -> int:
        name = self._classes.class_of(value, candidates.source_number)
        if name is None:
            fix = self._classes.fix_for(
                value, candidates.source_number, with_guess=candidates.source.on_error == "fail"
            )
            raise _BadNumberError(f"is not among its classes. {fix}")
        if self.finds_classes:
            candidates.tally.classes.setdefault(self.name, set()).add(name)
        return hash_of(name)

    @classmethod
    def describe_under(cls, entry: Any, value: Any) -> str:
        if not isinstance(entry.get("classes"), list):
            return cls.describe(value)
        return ", ".join(f"{entry['classes'][number]} ({number})" for number in map(int, np.ravel(value)))

    def count(self, columns: Columns) -> Mapping[float, int]:
        values = columns[self.key].reshape(-1)
        return Counter(values.tolist()) if self._classes else coarse_counts(values)

    def summary(self, counts: Mapping[float, int]) -> Summary:
        if self._classes:
            return Summary(classes={name: counts.get(hash_of(name), 0) for name in self.class_names})
        return number_summary(counts, is_whole=self._dtype.kind != "f")
