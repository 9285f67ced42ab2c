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
from train_io.format.manifest import Field, Summary
from train_io.ragged import Ragged
from wdsprep.arrays import to_strings, to_texts
from wdsprep.counts import Finding, coarse_counts, histogram_of, own_reason
from wdsprep.errors import RecipeError
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.classes import Classes, SourceNames, meaning_of
from wdsprep.fields.kind import LABEL_NAMES, KeptField
from wdsprep.fields.tokens import TokenField
from wdsprep.recipe.schema import KeptSection
from wdsprep.records import Columns
from wdsprep.sources.rows import excerpt

NumberType = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "float32", "float64"]
_TRUTH_VALUES = {"false": 0, "true": 1}
_WHOLE = re.compile(r"[+-]?\d+(\.0*)?")  # pandas writes 7.0 for 7 in a column with a missing value.
_EXACT_IN_FLOAT32 = 1 << 24  # Every whole number up to this is.
_MOST_VALUES_LISTED = 100  # Whole numbers with no more values than this are counted as classes are.


_NO_CLASS = -1  # As `datasets` marks a row without a label.
UNLABELLED = own_reason(
    "unlabelled", "Their class is -1, which stands for none. Leave out the split that has no labels."
)


class _BadNumberError(Exception):
    """The message completes a sentence about the value."""


def _class_name(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool) else value  # As a template renders it.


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
        classes: list[Annotated[str, pydantic.BeforeValidator(_class_name)]] | None = None

        @pydantic.model_validator(mode="after")
        def _check(self) -> Self:
            if self.classes is None:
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
        self._classes = Classes(self.key, self.settings.classes, by_source)
        self._class_numbers = self._classes.numbers
        self._dtype = np.dtype(
            self.settings.dtype or ("int64" if self._class_numbers or self.name == "labels" else "float32")
        )
        if not _can_number(self._dtype.name, len(self._class_numbers)):
            raise RecipeError(
                f"{self.key}: {self._dtype} cannot number {len(self._class_numbers):,} classes. Remove dtype."
            )
        # Other numbers, such as ids and times, would make every row unique.
        self.label_form = sorted(self._class_numbers) if self._class_numbers or self.name in LABEL_NAMES else None
        self._class_hashes = np.array(
            [xxhash.xxh3_64_intdigest(name.encode()) for name in self._class_numbers], np.uint64
        )

    def learn_from(self, first_texts: Iterable[str]) -> None:
        """Whether rows hold lists, and of which length. The commonest wins, since the first row may be a bad one."""
        shapes: Counter[tuple[int, ...]] = Counter()
        for text in first_texts:
            with contextlib.suppress(_BadNumberError):
                items = self._items(text)
                shapes[() if items is None else (len(items),)] += 1
        self._shape = max(shapes, key=shapes.__getitem__, default=())

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, self._dtype.name, self._shape)]  # type: ignore[arg-type]

    def to_columns(self, candidates: Candidates) -> Columns:
        numbers = self._all_at_once(candidates.rendered[self.key])
        numbers = self._one_by_one(candidates) if numbers is None else numbers
        if self.name in ("label", "labels") and not self._shape and self._dtype.kind == "i":
            problem = (
                f"have -1 in {self.key}, which usually stands for no class. List the classes: "
                "such rows are then dropped, unless -1 is among them."
            )
            candidates.tally.count_finding(Finding("minus_one", problem), np.sum(numbers[candidates.kept] == _NO_CLASS))
        return {self.key: numbers}

    def _one_by_one(self, candidates: Candidates) -> np.ndarray:
        texts = candidates.rendered[self.key]
        numbers = np.zeros((candidates.count, *self._shape), self._dtype)
        value_of = functools.cache(functools.partial(self._value, candidates=candidates))  # Classes come again.
        is_unlabelled = np.zeros(candidates.count, bool)
        for row, text in enumerate(to_texts(texts)):
            try:
                numbers[row] = value_of(text)
            except _BadNumberError as fault:
                is_unlabelled[row] = bool(self._class_numbers) and meaning_of(text.strip()) == str(_NO_CLASS)
                if not is_unlabelled[row]:
                    candidates.reject(row, f"{self.key} is {excerpt(text)}, which {fault}")
        candidates.drop(is_unlabelled, UNLABELLED)
        return numbers

    def label_hashes(self, columns: Columns) -> np.ndarray | None:
        """Of a class's name, so that another dataset may number it otherwise."""
        if self.label_form is None:
            return None
        values = columns[self.key].reshape(len(columns[self.key]), math.prod(self._shape))
        items = (
            self._class_hashes[values.astype(np.int64)]
            if self._class_numbers
            else values.astype(np.float64).view(np.uint64)
        )
        hashes = np.full(len(items), xxhash.xxh3_64_intdigest(self.name.encode()), np.uint64)
        for column in items.T:
            hashes = mix_bits(hashes + column)
        return hashes

    def _all_at_once(self, texts: Ragged) -> np.ndarray | None:
        """None unless every row is plainly one number that fits."""
        if self._shape or self._class_numbers or not len(texts):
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
        convert = functools.partial(self._class_number, candidates=candidates) if self._class_numbers else self._number
        return convert(text.strip()) if items is None else [convert(item.strip()) for item in items]

    def _items(self, text: str) -> list[str] | None:
        """None for a single value."""
        if not text.lstrip().startswith("[") or text.strip() in self._class_numbers:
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

    def _class_number(self, value: str, candidates: Candidates) -> int:
        number = self._classes.number_of(value, candidates.source_number)
        if number is None:
            fix = self._classes.fix_for(
                value, candidates.source_number, with_guess=candidates.source.on_error == "fail"
            )
            raise _BadNumberError(f"is not among its classes. {fix}")
        return number

    @classmethod
    def describe_under(cls, entry: Any, value: Any) -> str:
        if "classes" not in entry:
            return cls.describe(value)
        return ", ".join(f"{entry['classes'][number]} ({number})" for number in np.ravel(value).tolist())

    def count(self, columns: Columns) -> Mapping[float, int]:
        values = columns[self.key].reshape(-1)
        return Counter(values.tolist()) if self._class_numbers else coarse_counts(values)

    def summary(self, counts: Mapping[float, int]) -> Summary:
        if self._class_numbers:
            return Summary(classes={name: counts.get(number, 0) for name, number in self._class_numbers.items()})
        is_exact = self._dtype.kind != "f" and all(abs(value) <= 1000 for value in counts)
        if is_exact and len(counts) <= _MOST_VALUES_LISTED:
            return Summary(values={int(value): counts[value] for value in sorted(counts)})
        return Summary(histogram=histogram_of(counts))
