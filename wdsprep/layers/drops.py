"""What becomes of the base's rows: which are kept, and why the others are not."""

import msgspec
import numpy as np

from wdsprep.counts import Tally, add_to
from wdsprep.errors import WdsprepError
from wdsprep.layers.base import RowNames
from wdsprep.recipe.values import OnError


class Counts(msgspec.Struct):
    tally: Tally = msgspec.field(default_factory=Tally)  # Only its drops and bad rows.
    scores: dict[float, int] = {}  # Of filter.similarity, as `coarse_counts` gives them.
    truncated_texts: dict[str, int] = {}  # By the name of their embedding.

    def add(self, more: "Counts") -> None:
        self.tally.add(more.tally)
        add_to(self.scores, more.scores)
        add_to(self.truncated_texts, more.truncated_texts)


class Drops:
    """For some rows. Each is counted under the first reason that drops it."""

    def __init__(self, names: RowNames, on_error: OnError) -> None:
        self.names, self._on_error = names, on_error
        self.kept, self.counts = np.ones(len(names.numbers), bool), Counts()

    @property
    def kept_rows(self) -> list[int]:
        return np.flatnonzero(self.kept).tolist()

    def drop(self, rows: np.ndarray | int, reason: str) -> None:
        """`rows` is a mask, or one row."""
        self.counts.tally.count_drops(reason, np.count_nonzero(self.kept[rows]))
        self.kept[rows] = False

    def reject(self, row: int, problem: str) -> None:
        """Treat it as a bad row: an error, or under `on_error: skip` a drop whose place is recorded."""
        if not self.kept[row]:
            return
        if self._on_error == "fail":
            raise WdsprepError(f"{self.names[row]}: {problem}. To drop such rows, set base.on_error: skip.")
        self.counts.tally.list_bad_rows([f"{self.names[row]}: {problem}"])
        self.drop(row, "bad_row")
