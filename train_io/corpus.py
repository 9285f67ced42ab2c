"""What a loader draws from: the opened datasets, and the order of their rows."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.errors import DatasetError
from train_io.filesystems import CONNECTIONS
from train_io.format.checksums import json_checksum
from train_io.mix import Mix, require_alike
from train_io.mix_order import MIX_LANES, MixOrder, apportion
from train_io.order import MAX_LANES, Order, ShuffledOrder, StoredOrder, lane_rows, wide_buffer_steps, wide_lane_width
from train_io.state import State
from train_io.threads import map_in_threads
from train_io.wide_mix_order import WideMixOrder


class Corpus:
    """One dataset, or those of a Mix. Rows are numbered through them, one after another."""

    def __init__(
        self, url: str | os.PathLike[str] | Mix, split: str, options: Mapping[str, Any] | None, patience: float
    ) -> None:
        weights = url.weights if isinstance(url, Mix) else {url: 1.0}
        datasets = _open_all(list(weights), lambda each: Dataset(each, split, options, patience=patience))
        # Neither URLs nor their order may matter.
        opened = sorted(zip(datasets, weights.values(), strict=True), key=lambda pair: (pair[0].fingerprint, pair[1]))
        self.datasets = [dataset for dataset, _ in opened]
        self.manifest = self.datasets[0].manifest
        for dataset in self.datasets:
            if not len(dataset):
                raise DatasetError(f"the split {split!r} of {dataset.store} has no rows, so an epoch has no steps.")
        self.is_mix = isinstance(url, Mix)
        self.is_local = all(dataset.store.local for dataset in self.datasets)
        self.group = max(dataset.manifest.group for dataset in self.datasets)
        self.size = url.epoch_size if isinstance(url, Mix) else len(self.datasets[0])
        self.quotas = apportion([weight for _, weight in opened], self.size)
        if 0 in self.quotas:
            raise ValueError(
                f"{self.datasets[self.quotas.index(0)].store} gets no row of an epoch of {self.size:,}. "
                "Raise its weight, or epoch_size."
            )
        require_alike(self.datasets)
        self.codec = self.datasets[0].codec.mixed_with([dataset.codec for dataset in self.datasets[1:]])
        pairs = list(zip(self.datasets, self.quotas, strict=True))
        # The order depends on it, so it can never change.
        self.row_bytes = sum(dataset.size * quota // len(dataset) for dataset, quota in pairs) // self.size
        contents = [(dataset.fingerprint, quota) for dataset, quota in pairs]
        self.fingerprint = json_checksum(contents) if self.is_mix else self.datasets[0].fingerprint

    def __str__(self) -> str:
        return " + ".join(str(dataset.store) for dataset in self.datasets)

    def lanes(self, global_batch: int, wide: bool) -> int:
        """About how many places an epoch reads from at once."""
        if wide:
            return ceil_div(global_batch, self._lane_width(global_batch))
        return max(min(global_batch, MAX_LANES), MIX_LANES if self.is_mix else 1)

    def buffer_steps(self, global_batch: int, shuffle_buffer: int | None, wide: bool) -> int:
        rows = shuffle_buffer or self.lanes(global_batch, wide=False) * lane_rows(self.row_bytes)
        least = wide_buffer_steps(self.row_bytes) if wide and shuffle_buffer is None else 1
        return min(max(least, rows // global_batch), ceil_div(self.size, global_batch))

    def order(self, state: State) -> Order:
        """The order of the state's epoch."""
        shard_rows = [dataset.shard_rows for dataset in self.datasets]
        settings = state.seed, state.epoch, state.global_batch_size, state.buffer_steps
        if not state.is_wide:
            if self.is_mix:
                return MixOrder(shard_rows, self.quotas, state.shuffle, *settings)
            return ShuffledOrder(shard_rows[0], *settings) if state.shuffle else StoredOrder()
        width = self._lane_width(state.global_batch_size)
        if self.is_mix:
            return WideMixOrder(shard_rows, self.quotas, True, *settings, width)
        return ShuffledOrder(shard_rows[0], *settings, width)

    def _lane_width(self, global_batch: int) -> int:
        return wide_lane_width(global_batch, self.size // global_batch, self.row_bytes)


def _open_all(urls: Sequence[Any], open_one: Callable[[Any], Dataset]) -> list[Dataset]:
    """The first opens alone, so that the threads share its client, and a wrong key costs one request."""
    return [open_one(urls[0]), *map_in_threads(open_one, urls[1:], CONNECTIONS, threading.Event())]
