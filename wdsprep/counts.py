"""Counting what became of a source's rows, and histograms of its values."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.manifest import DroppedExample, Histogram, SourceCounts, Summary
from wdsprep.errors import WdsprepError
from wdsprep.recipe.allow import AllowWord

MAX_LISTED_BAD_ROWS = 1000
EXAMPLES_A_REASON = 4
MAX_REASONS = 100  # Of a map function, which can give each row one of its own. Further ones are counted as "map".
MAX_CLASSES = 10**6  # Under `classes: auto`.
OWN_REASONS: dict[str, str | None] = {}  # Each with its advice. `own_reason` adds them.
BARS = 24
_MOST_VALUES_LISTED = 100  # Whole numbers with no more values than this are counted as classes are.
_SIGNIFICANT_BITS = 11  # Whole numbers stay exact up to 2,048, and others are within 0.05%.


def own_reason(reason: str, advice: str | None) -> str:
    """Declare a reason for drops, which is then never counted as "map", and return it.

    A source that loses much to it gets a message with the `advice`: the cause and the fix. None is for a loss whose
    size the recipe gives outright.
    """
    OWN_REASONS[reason] = advice
    return reason


# Those of the read stage. A later stage declares its own.
own_reason("blank", "They hold no text, or their pair or a kept number or sequence is empty, which no ? allows.")
own_reason("bad_row", "They cannot be used.")
own_reason("min_chars", "They are shorter than filter.min_chars. To keep them, lower it.")
own_reason(
    "overflow", "They are longer than sequence.length or a kept one. To keep them, raise it, or remove overflow: drop."
)
own_reason("embed_overflow", "They are too long for an embedding's model. To keep them, remove its overflow: drop.")
own_reason("vocab_size", "They have an id of at least filter.vocab_size. Check that the tokenizer is the model's.")
own_reason("nothing_to_learn", "No token of an answer was left. If truncation took them, raise sequence.length.")


def add_to(totals: dict[Any, int], amounts: Mapping[Any, Any]) -> None:
    for key, amount in amounts.items():
        if amount:
            totals[key] = totals.get(key, 0) + int(amount)


class Finding(NamedTuple):
    """Something in a source that is probably not meant. stops.py decides by its share whether the write stops."""

    word: AllowWord | None  # None if it never does.
    problem: str  # It follows "7 of 9 rows (78%)". Counts are kept by it, so it must not hold a row's own values.
    among: str = "rows"  # A key of `Tally.totals`.


class Tally(SourceCounts):
    """A source's counts for the manifest, and those that end up elsewhere."""

    findings: dict[Finding, int] = {}
    totals: dict[str, int] = {}  # Of what findings are counted among, such as "rows" or "tokens".
    empty_rows: int = 0  # Those of the blank rows that have no value in any column, so that nothing is lost with them.
    has_side_files: bool = False  # It has a map function, or its rows name files.
    sum_of_row_hashes: int = 0  # Where it may have. No division into tasks and batches changes a sum.
    blanks: dict[str, int] = {}  # By column path: the rows that its blanks dropped.
    filled: dict[str, int] = {}  # By a path that may be blank: the rows that have a value.
    classes: dict[str, set[str]] = {}  # By the name of a field with `classes: auto`: those that were found.
    examples: list[DroppedExample] = []

    def add(self, more: "Tally") -> None:
        for name in ("read", "documents", "repeats", "tokens", "truncated_documents", "truncated_tokens", "empty_rows"):
            setattr(self, name, getattr(self, name) + getattr(more, name))
        self.has_side_files |= more.has_side_files
        self.sum_of_row_hashes = (self.sum_of_row_hashes + more.sum_of_row_hashes) % 2**64
        for name in ("dropped", "lengths", "findings", "totals", "blanks"):
            add_to(getattr(self, name), getattr(more, name))
        for path, amount in more.filled.items():  # Zeros are kept, as they are what matters.
            self.filled[path] = self.filled.get(path, 0) + amount
        self._add_classes(more.classes)
        self._limit_reasons()
        self.list_bad_rows(more.bad_rows)
        self.add_examples(more.examples)

    def _add_classes(self, found: Mapping[str, set[str]]) -> None:
        for field, names in found.items():
            self.classes.setdefault(field, set()).update(names)
            if len(self.classes[field]) > MAX_CLASSES:
                raise WdsprepError(
                    f"keep.{field} has over {MAX_CLASSES:,} classes, such as {min(names)[:60]!r}. "
                    "Check its template, or keep it as a text."
                )

    def take(self) -> "Tally":
        """Its counts, which it then starts anew."""
        counts, empty = copy.copy(self), Tally()
        for name in self.__struct_fields__:
            setattr(self, name, getattr(empty, name))
        return counts

    @property
    def rows_checksum(self) -> str:
        return f"{self.sum_of_row_hashes:016x}"

    def add_examples(self, examples: list[DroppedExample]) -> None:
        for example in examples:
            if sum(each.reason == example.reason for each in self.examples) < EXAMPLES_A_REASON:
                self.examples.append(example)

    def count_drops(self, reason: str, amount: Any = 1) -> None:
        add_to(self.dropped, {reason: amount})

    def _limit_reasons(self) -> None:
        """The shortest stay. Those of a whole source are the shortest of each part too, so their counts are exact."""
        given = self.dropped.keys() - {"map", *OWN_REASONS}
        surplus = sorted(given, key=lambda reason: (len(reason), reason))[MAX_REASONS:]
        self.count_drops("map", sum(map(self.dropped.pop, surplus)))

    def count_finding(self, finding: Finding, amount: Any = 1) -> None:
        add_to(self.findings, {finding: amount})

    def count_total(self, among: str, amount: Any) -> None:
        add_to(self.totals, {among: amount})

    def list_bad_rows(self, problems: list[str]) -> None:
        self.bad_rows += problems[: MAX_LISTED_BAD_ROWS - len(self.bad_rows)]

    def count_lengths(self, lengths: np.ndarray, limit: int) -> None:
        """Eight bins to each doubling. No bin spans `limit`, so the histogram shows exactly what is over it."""
        bits = np.frexp(lengths - 1)[1].astype(np.int64)  # As int.bit_length gives them.
        bin_widths = 1 << np.maximum(bits - 4, 0)
        tops = ceil_div(lengths, bin_widths) * bin_widths
        bins, amounts = np.unique(np.where(lengths <= limit, np.minimum(tops, limit), tops), return_counts=True)
        add_to(self.lengths, dict(zip(bins.tolist(), amounts.tolist(), strict=True)))

    def for_manifest(self) -> SourceCounts:
        counts = SourceCounts(*(getattr(self, name) for name in SourceCounts.__struct_fields__))
        dropped, lengths = dict(sorted(self.dropped.items())), dict(sorted(self.lengths.items()))
        return msgspec.structs.replace(counts, dropped=dropped, lengths=lengths)


def coarse_counts(values: np.ndarray) -> dict[float, int]:
    """How often each value occurs once it is rounded, so that the counts stay few and those of tasks add up."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    rounded = np.ldexp(np.trunc(np.ldexp(fractions, _SIGNIFICANT_BITS)), exponents - _SIGNIFICANT_BITS)
    distinct, counts = np.unique(rounded, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def number_summary(counts: Mapping[float, int], is_whole: bool) -> Summary:
    """From the sum of `coarse_counts`."""
    if is_whole and len(counts) <= _MOST_VALUES_LISTED and all(abs(value) <= 1000 for value in counts):
        return Summary(values={int(value): counts[value] for value in sorted(counts)})
    return Summary(histogram=histogram_of(counts))


def histogram_of(counts: Mapping[float, int]) -> Histogram | None:
    """Bars of equal width, from the lowest value to the highest."""
    if not counts:
        return None
    low, high = min(counts), max(counts)
    if low == high:
        return Histogram([low, high], [counts[low]])
    shares = np.linspace(0, 1, BARS + 1)
    edges = np.maximum.accumulate(low * (1 - shares) + high * shares)  # Their difference could overflow.
    heights, _ = np.histogram(list(counts), edges, weights=list(counts.values()))
    return Histogram(edges.tolist(), heights.tolist())
