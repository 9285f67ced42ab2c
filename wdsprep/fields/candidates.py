"""A batch of one source's documents, while their fields are made."""

from collections.abc import Callable

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import emptied
from wdsprep.counts import Tally
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.tokenizing.backend import Backend


class Candidates:
    """A dropped document keeps its place until every field has had its turn, so all columns line up."""

    def __init__(
        self, count: int, source: Source, backend: Backend | None, tally: Tally, locate: Callable[[int], str] = str
    ) -> None:
        self.count, self.tally = count, tally
        self.kept = np.ones(count, bool)
        self.truncated_tokens = np.zeros(count, np.int64)
        self.rendered: dict[str, Ragged] = {}  # By the key of their template. "text" is the document itself.
        self._source, self._backend, self._locate = source, backend, locate

    def texts(self, key: str) -> Ragged:
        """Each document's text for a template. That of a dropped one is empty, so it costs no more work."""
        return emptied(self.rendered[key], ~self.kept)

    def tokenize(self, key: str) -> Ragged:
        """The ids of those texts, without special tokens."""
        assert self._backend is not None
        return self._backend.encode(self.texts(key))

    def drop(self, unwanted: np.ndarray, reason: str) -> None:
        """A document is counted under the first reason that drops it."""
        self.tally.count_drops(reason, (unwanted & self.kept).sum())
        self.kept &= ~unwanted

    def reject(self, row: int, problem: str) -> None:
        """Treat a document as a bad row: an error, or under `on_error: skip` a drop whose place is recorded."""
        if not self.kept[row]:
            return
        located = f"{self._locate(row)}: {problem}"
        if self._source.on_error == "fail":
            raise WdsprepError(f"{located}. Mend the row, or set on_error: skip on its source.")
        self.tally.list_bad_rows([located])
        self.tally.count_drops("bad_row")
        self.kept[row] = False
