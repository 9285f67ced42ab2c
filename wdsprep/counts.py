"""Counting what became of a source's rows."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.manifest import SourceCounts
from wdsprep import console

MAX_LISTED_BAD_ROWS = 1000
MAX_REASONS = 100  # A map function can give each row a reason of its own. Further ones are counted as "map".
OWN_REASONS = {
    *("blank", "bad_row", "min_chars", "embed_overflow", "overflow"),
    *("vocab_size", "nothing_to_learn", "duplicate", "limit"),
}
_AMOUNT = re.compile(r"\bN (\w+)s\b")


def add_to(totals: dict[Any, int], amounts: Mapping[Any, Any]) -> None:
    for key, amount in amounts.items():
        if amount:
            totals[key] = totals.get(key, 0) + int(amount)


class Tally(SourceCounts):
    """A source's counts for the manifest, and those that end up elsewhere."""

    truncated_texts: dict[str, int] = {}  # By the name of their embedding.
    warnings: dict[str, int] = {}  # How often each applies. See `warn`.
    blanks: dict[str, int] = {}  # By column path: the rows that its blanks dropped.
    filled: dict[str, int] = {}  # By a path that may be blank: the rows that have a value.

    def add(self, more: "Tally") -> None:
        for name in ("read", "documents", "tokens", "truncated_documents", "truncated_tokens"):
            setattr(self, name, getattr(self, name) + getattr(more, name))
        for name in ("lengths", "truncated_texts", "warnings", "blanks"):
            add_to(getattr(self, name), getattr(more, name))
        for path, amount in more.filled.items():  # Zeros are kept, as they are what matters.
            self.filled[path] = self.filled.get(path, 0) + amount
        for reason, amount in more.dropped.items():
            self.count_drops(reason, amount)
        self.list_bad_rows(more.bad_rows)

    def count_drops(self, reason: str, amount: Any = 1) -> None:
        has_room = len(self.dropped) < MAX_REASONS or reason in self.dropped or reason in OWN_REASONS
        add_to(self.dropped, {reason if has_room else "map": amount})

    def warn(self, message: str, amount: Any = 1) -> None:
        """Count a warning, which `write` and `preview` print once. Its "N rows", or "N chats", becomes the total.

        Totals are kept by message, so a message must not hold a row's own values.
        """
        add_to(self.warnings, {message: amount})

    def print_warnings(self, source_name: str) -> None:
        for message, amount in sorted(self.warnings.items()):
            total = console.counted(amount, r"\1")  # The pattern's group is the noun.
            console.warn(f"sources.{source_name}: {_AMOUNT.sub(total, message, count=1)}")

    def list_bad_rows(self, problems: list[str]) -> None:
        self.bad_rows += problems[: MAX_LISTED_BAD_ROWS - len(self.bad_rows)]

    def count_lengths(self, lengths: np.ndarray, limit: int) -> None:
        """Eight bins to each doubling. No bin spans `limit`, so the histogram shows exactly what is over it."""
        values, amounts = np.unique(lengths, return_counts=True)
        for length, amount in zip(values.tolist(), amounts.tolist(), strict=True):
            bin_width = 1 << max(0, (length - 1).bit_length() - 4)
            top = ceil_div(length, bin_width) * bin_width
            add_to(self.lengths, {min(top, limit) if length <= limit else top: amount})

    def for_manifest(self) -> SourceCounts:
        counts = SourceCounts(*(getattr(self, name) for name in SourceCounts.__struct_fields__))
        dropped, lengths = dict(sorted(self.dropped.items())), dict(sorted(self.lengths.items()))
        return msgspec.structs.replace(counts, dropped=dropped, lengths=lengths)
