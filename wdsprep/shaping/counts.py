"""Counting what became of a source's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from train_io.format.manifest import SourceCounts

MAX_LISTED_BAD_ROWS = 1000


def add_to(totals: dict[Any, int], amounts: Mapping[Any, Any]) -> None:
    for key, amount in amounts.items():
        if amount:
            totals[key] = totals.get(key, 0) + int(amount)


def add_counts(totals: SourceCounts, more: SourceCounts) -> None:
    for name in ("read", "documents", "tokens", "truncated_documents", "truncated_tokens"):
        setattr(totals, name, getattr(totals, name) + getattr(more, name))
    add_to(totals.dropped, more.dropped)
    add_to(totals.lengths, more.lengths)
    totals.bad_rows += more.bad_rows[: MAX_LISTED_BAD_ROWS - len(totals.bad_rows)]


def count_lengths(counts: SourceCounts, lengths: np.ndarray, limit: int) -> None:
    """Eight bins to each doubling. No bin spans `limit`, so the histogram shows exactly what is over it."""
    values, amounts = np.unique(lengths, return_counts=True)
    for length, amount in zip(values.tolist(), amounts.tolist(), strict=True):
        step = 1 << max(0, (length - 1).bit_length() - 4)
        top = -(-length // step) * step
        add_to(counts.lengths, {min(top, limit) if length <= limit else top: amount})
