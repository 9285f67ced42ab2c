"""What a loader draws from: the opened datasets, and the order of their rows."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.errors import DatasetError, redact
from train_io.format.checksums import json_checksum
from train_io.loading.mix import Mix, require_alike
from train_io.order.mix_order import MIX_LANES, apportion, period_of
from train_io.order.phases import epoch_order, lane_width, unseen_rows
from train_io.order.ranges import Ranges
from train_io.order.shuffle import MAX_LANES, Order, lane_rows, wide_buffer_steps
from train_io.order.state import SHORT_HASH, Member, Phase, PhaseKind, State, Stop
from train_io.store.filesystems import CONNECTIONS
from train_io.threads import map_in_threads

Url = str | os.PathLike[str]
Data = Url | Sequence[Url] | Mix


def member_names(datasets: Sequence[Dataset]) -> list[str]:
    """A Mix may hold copies of one dataset, and each has passes of its own."""
    names, copies = [], Counter[str]()
    for dataset in datasets:
        names.append(json_checksum([dataset.fingerprint, copies[dataset.fingerprint]])[:SHORT_HASH])
        copies[dataset.fingerprint] += 1
    return names


def lone_phase(dataset: Dataset) -> Phase:
    """The first phase of a run on this dataset alone."""
    [name] = member_names([dataset])
    return Phase("dataset", (Member(name, len(dataset)),), dataset.size // len(dataset))


class Corpus:
    """One dataset, or those of a list or a Mix. Rows are numbered through them, one after another."""

    def __init__(self, data: Data, split: str, options: Mapping[str, Any] | None, patience: float) -> None:
        self.kind, urls = _kind_and_urls(data)
        self.is_held_out = split != "train"
        named = [os.fspath(url) for url in urls]
        listed = _open_all(urls, lambda each: Dataset(each, split, options, patience=patience, listed_with=named))
        self.fingerprint_before_v4 = _fingerprint_before_v4(listed, data) if isinstance(data, Mix) else None
        if self.kind == "mix" and self.is_held_out:  # Weights would count some rows many times, and others never.
            self.kind, listed = "list", list({dataset.fingerprint: dataset for dataset in listed}.values())
        if self.kind == "list" and any(map(len, listed)):  # A later dataset may add nothing to a split.
            listed = [dataset for dataset in listed if len(dataset)]
        for dataset in listed:
            if not len(dataset):
                raise DatasetError(f"the split {split!r} of {dataset.store} has no rows, so an epoch has no steps.")
        weights: list[float] = [len(dataset) for dataset in listed]
        self.size = sum(map(len, listed))
        if isinstance(data, Mix) and self.kind == "mix":
            weights, self.size = list(data.weights.values()), data.epoch_size
        self.datasets, weights = _sorted(listed, weights)
        self.manifest = self.datasets[0].manifest
        self.is_local = all(dataset.is_local for dataset in self.datasets)
        # The most tars that a row lies in.
        self.tars_a_row = max(sum(bool(layer.shards) for layer in dataset.layers) for dataset in self.datasets)
        self.group = max(dataset.manifest.group for dataset in self.datasets)
        self._rounded_quotas = apportion(weights, self.size)
        self._period = period_of(weights, self.size)
        self._quotas = apportion(weights, self.size * self._period)
        if 0 in self._quotas:
            raise ValueError(
                f"{self.datasets[self._quotas.index(0)].store} gets no row in {self._period:,} epochs of "
                f"{self.size:,}. Raise its weight, or epoch_size."
            )
        if self.kind == "list":
            _require_distinct(self.datasets)
        require_alike(self.datasets)
        self.codec = self.datasets[0].codec.mixed_with([dataset.codec for dataset in self.datasets[1:]])
        pairs = zip(self.datasets, self._rounded_quotas, strict=True)
        # The order depends on it, so it can never change.
        self.row_bytes = sum(dataset.size * quota // len(dataset) for dataset, quota in pairs) // self.size
        names = member_names(self.datasets)
        self.shards = {name: dataset.shard_rows for name, dataset in zip(names, self.datasets, strict=True)}
        self._as_listed = [self.datasets.index(dataset) for dataset in listed]
        self._unseen: dict[tuple[Phase, tuple[Stop, ...]], dict[str, Ranges]] = {}  # For the latest phase alone.

    def __str__(self) -> str:
        return " + ".join(str(dataset.store) for dataset in self.datasets)

    def first_phase(self, shuffle: bool) -> Phase:
        members = list(map(Member, self.shards, self._quotas))
        in_order = tuple(members[number] for number in self._numbers(shuffle))
        return Phase(self.kind, in_order, self.row_bytes, period=self._period)

    def phase_before_v4(self) -> Phase:
        """The first phase of a state that has the `fingerprint_before_v4`."""
        return Phase("mix", tuple(map(Member, self.shards, self._rounded_quotas)), self.row_bytes)

    def fingerprint(self, shuffle: bool) -> str:
        """Saved states hold it, so it can never change. A list of one dataset is that dataset."""
        fingerprints = [self.datasets[number].fingerprint for number in self._numbers(shuffle)]
        if self.kind == "mix":
            return json_checksum([list(zip(fingerprints, self._quotas, strict=True)), self._period])
        return fingerprints[0] if len(fingerprints) == 1 else json_checksum(fingerprints)

    def _numbers(self, shuffle: bool) -> Sequence[int]:
        """Only a list that is not shuffled keeps the order in which its datasets were given."""
        return self._as_listed if self.kind == "list" and not shuffle else range(len(self.datasets))

    def lanes(self, global_batch: int, wide: bool) -> int:
        """About how many lanes an epoch reads from at once."""
        if wide:
            return ceil_div(global_batch, lane_width(self.first_phase(shuffle=True), global_batch))
        has_mix_order = self.kind == "mix" or len(self.datasets) > 1
        return max(min(global_batch, MAX_LANES), MIX_LANES if has_mix_order else 1)

    def buffer_steps(self, global_batch: int, shuffle_buffer: int | None, wide: bool) -> int:
        rows = shuffle_buffer or self.lanes(global_batch, wide=False) * lane_rows(self.row_bytes)
        least = wide_buffer_steps(self.row_bytes) if wide and shuffle_buffer is None else 1
        return min(max(least, rows // global_batch), ceil_div(self.size, global_batch))

    def order(self, state: State) -> Order:
        """The order of the state's epoch."""
        key = state.phase, state.past
        unseen = self._unseen.get(key) or unseen_rows(state, self.shards)
        self._unseen = {key: unseen}
        return epoch_order(state, self.shards, unseen)


def _kind_and_urls(data: Data) -> tuple[PhaseKind, Sequence[Url]]:
    if isinstance(data, Mix):
        return "mix", list(data.weights)
    if isinstance(data, str | os.PathLike):
        return "dataset", [data]
    if isinstance(data, Sequence) and data and all(isinstance(url, str | os.PathLike) for url in data):
        return "list", data
    raise ValueError(
        f"the data is {redact(repr(data))}. Give a dataset's URL, a list of at least one, or Mix({{url: weight}}, "
        "epoch_size)."
    )


def _sorted(datasets: Sequence[Dataset], weights: Sequence[float]) -> tuple[list[Dataset], list[float]]:
    """Neither URLs nor their order may matter."""
    pairs = sorted(zip(datasets, weights, strict=True), key=lambda pair: (pair[0].fingerprint, pair[1]))
    return [dataset for dataset, _ in pairs], [weight for _, weight in pairs]


def _fingerprint_before_v4(listed: Sequence[Dataset], mix: Mix) -> str:
    """What states up to version 3 hold: of the weights as whole rows of one epoch, and on a held-out split too."""
    datasets, weights = _sorted(listed, list(mix.weights.values()))
    fingerprints = [dataset.fingerprint for dataset in datasets]
    return json_checksum(list(zip(fingerprints, apportion(weights, mix.epoch_size), strict=True)))


def _require_distinct(sorted_datasets: Sequence[Dataset]) -> None:
    for first, second in pairwise(sorted_datasets):
        if first.fingerprint == second.fingerprint:
            raise ValueError(
                f"{first.store} and {second.store} hold the same rows, which would come twice an epoch. List one of "
                "them; or, to give it more weight, use a Mix."
            )


def _open_all(urls: Sequence[Any], open_one: Callable[[Any], Dataset]) -> list[Dataset]:
    """The first opens alone, so that the threads share its client, and a wrong key costs one request."""
    return [open_one(urls[0]), *map_in_threads(open_one, urls[1:], CONNECTIONS, threading.Event())]
