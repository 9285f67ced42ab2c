"""What every format is given, and how it goes through the dataset's rows."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.format.manifest import COMPANIONS_OF_TOKENS, kept_member
from train_io.reading.columns import Columns
from train_io.store.client import concurrently
from wdsprep.console import progress
from wdsprep.errors import RecipeError, closest
from wdsprep.execution.resources import default_workers
from wdsprep.layers.base import Base
from wdsprep.storage.folder import Folder

CHUNK_BYTES = 4 << 20  # Of stored rows that are converted at once.
FILE_BYTES = 256 * 10**6  # The most stored bytes that go into one file of several, if its rows are average.
_MOST_THREADS = 8
_SECONDS_TO_CLEAN_UP = 10

R = TypeVar("R")


class Stretch(NamedTuple):
    """Consecutive rows of a split, which become one file."""

    dataset: Dataset
    number: int  # Among the split's files.
    rows: range


class PlannedFiles(NamedTuple):
    names: list[str]  # The first appears before the others, and goes after them.
    write: Callable[[Folder], object]


@dataclass(frozen=True)
class Export:
    base: Base  # The dataset that is exported.
    dropped: Collection[str]  # The fields that the user leaves out.

    def without_dropped(self, names: Collection[str]) -> list[str]:
        for name in self.dropped:
            if name not in names:
                guess = f" Did you mean {guess}?" if (guess := closest(name, names)) else ""
                raise RecipeError(f"cannot drop {name}. What can be dropped: {', '.join(names) or 'nothing'}.{guess}")
        return [name for name in names if name not in self.dropped and self.owner_of(name) not in self.dropped]

    def owner_of(self, name: str) -> str:
        """The kept sequence whose mask or labels it is, or else the name itself."""
        sequences = self.base.manifest.kept_sequences
        owners = {kept_member(sequence, part): sequence for sequence in sequences for part in COMPANIONS_OF_TOKENS}
        return owners.get(name, name)

    def for_each(
        self,
        stretches: Sequence[Stretch],
        fields: Collection[str] | None,
        write_file: Callable[[Stretch, Iterator[Columns]], R],
    ) -> list[R]:
        """`write_file` gets the columns of those fields, or of all as they are stored, in chunks of whole groups.

        It runs in threads, as NumPy, Arrow and the stores work without the GIL.
        """

        def chunks(stretch: Stretch, cancelled: threading.Event) -> Iterator[Columns]:
            dataset = stretch.dataset
            wanted = dataset.codec.stored_columns() if fields is None else dataset.codec.columns_for(fields)
            for numbers in self.base.chunks(dataset.split, stretch.rows, wanted, CHUNK_BYTES):
                if cancelled.is_set():
                    raise CancelledError
                yield self.base.read(dataset.split, numbers, wanted).columns
                bar.update(len(numbers))

        def write(stretch: Stretch, cancelled: threading.Event) -> R:
            return write_file(stretch, chunks(stretch, cancelled))

        with progress("export", sum(len(stretch.rows) for stretch in stretches), "row") as bar:
            return concurrently(write, stretches, min(default_workers(), _MOST_THREADS), _SECONDS_TO_CLEAN_UP)


def stretches_of(dataset: Dataset, edges: Sequence[int] | None = None) -> list[Stretch]:
    """Even ones of at most FILE_BYTES, in whole groups. None of them spans one of the rows `edges`."""
    group, cuts = dataset.manifest.group, [0]
    for start, stop in pairwise([0, len(dataset)] if edges is None else edges):
        groups = ceil_div(stop - start, group)
        files = min(groups, ceil_div(dataset.size * (stop - start), len(dataset) * FILE_BYTES))
        cuts += [min(stop, start + groups * number // files * group) for number in range(1, files + 1)]
    return [Stretch(dataset, number, range(*ends)) for number, ends in enumerate(pairwise(cuts))]
