"""Layers: what one folder stores of a split. A dataset has one, and one more for each base below it."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.errors import NotFoundError
from train_io.format.checksums import file_checksum
from train_io.format.choices import check_choice, choice_name, decode_choice
from train_io.format.manifest import Choice
from train_io.ragged import offsets_of
from train_io.reading.bases import Opened, split_fingerprint
from train_io.reading.blocks import FETCHES, KeptFiles
from train_io.reading.codecs import KEY, codec_for
from train_io.reading.folders import ShardFolder
from train_io.store.files import Store
from train_io.store.filesystems import CONNECTIONS

Wanted = Mapping[str, str]  # Columns, each with the type to hold it in.


def read_choice(store: Store, choice: Choice, cancelled: threading.Event | None = None) -> bytes:
    """Its verified bits, or none for a choice of all rows."""
    if choice.checksum is None:
        return b""
    name = choice_name(choice.checksum)
    try:
        for _ in range(FETCHES):
            data = store.read(name, None, ceil_div(choice.span, 8) + 1, cancelled)
            if file_checksum(data) == choice.checksum:
                break
    except NotFoundError as error:
        raise NotFoundError(
            f"{store.url_of(name)}, which says which rows are kept, is missing. Copy the whole dataset, with its "
            "hidden folder; or, if the dataset was replaced during this run, start again."
        ) from error
    check_choice(choice, data, store.url_of(name))
    return data


class Layer:
    """On a base, it has a choice for each of its shards; and if it only chooses rows, those shards have no tars."""

    def __init__(self, opened: Opened, split: str, listed_with: Iterable[str]) -> None:
        self.store, self.manifest = opened
        self.split = split
        self.codec = codec_for(self.manifest, split)
        self.shards = self.manifest.shards(split)
        self.folder = ShardFolder(self.store, self.manifest, split, listed_with)
        if self.shards and self.folder.tars is not self.store:
            self.folder.require_reachable(self.shards[0])
        self._choices = self.manifest.base.splits[split].choices if self.manifest.base else []
        self._choice_files = KeptFiles[int, bytes]()
        self.shard_rows = np.array([each.rows for each in self._choices or self.shards], np.int64)
        self._starts = offsets_of(self.shard_rows)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def fingerprint(self) -> str:
        return split_fingerprint(self.manifest, self.split)

    @cached_property
    def size(self) -> int:
        """The bytes of its own tars."""
        return sum(shard.filesize for shard in self.shards)

    def by_shard(self, sorted_rows: np.ndarray) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Each shard that has some of the rows: its number, which of them it has, and their numbers within it."""
        before = np.searchsorted(sorted_rows, self._starts)
        for shard in np.flatnonzero(np.diff(before)).tolist():
            own = slice(before[shard], before[shard + 1])
            yield shard, own, sorted_rows[own] - self._starts[shard]

    def base_rows(self, sorted_rows: np.ndarray, cancelled: threading.Event) -> np.ndarray:
        """The same rows, as the base numbers them."""
        rows = {shard: in_shard for shard, _, in_shard in self.by_shard(sorted_rows)}
        files = self._choice_files.get(
            list(rows),
            lambda shard: read_choice(self.store, self._choices[shard], cancelled),
            1 if self.store.local else CONNECTIONS,
            cancelled,
        )
        return np.concatenate([decode_choice(self._choices[shard], files[shard], rows[shard]) for shard in rows])


def rows_by_layer(layers: Sequence[Layer], sorted_rows: np.ndarray, cancelled: threading.Event) -> list[np.ndarray]:
    """Some rows of the top layer, which is the first, as each layer numbers them."""
    numbered = [sorted_rows]
    for layer in layers[:-1]:
        numbered.append(layer.base_rows(numbered[-1], cancelled))
    return numbered


def wanted_by_layer(layers: Sequence[Layer], wanted: Wanted) -> list[Wanted | None]:
    """What to read from each, or None where there is nothing. A dataset of one layer is always read, and so checked."""
    if len(layers) == 1:
        return [wanted]
    rest = {name: dtype for name, dtype in wanted.items() if name != KEY}
    shares = [{name: rest.pop(name) for name in layer.codec.stored if name in rest} for layer in layers[:-1]]
    shares.append(rest)
    if KEY in wanted:  # Every tar has the keys.
        holders = [share for layer, share in zip(layers, shares, strict=True) if layer.shards]
        next(filter(None, holders), holders[0] if holders else rest)[KEY] = wanted[KEY]
    return [share or None for share in shares]
