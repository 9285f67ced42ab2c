"""What a loader draws from: one dataset, or a weighted mix of several."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from train_io.arithmetic import ceil_div
from train_io.dataset import Dataset
from train_io.errors import DatasetError, redact, whole_number
from train_io.format.checksums import json_checksum
from train_io.mix_order import MIX_LANES, MixOrder, apportion
from train_io.order import MAX_LANES, Order, ShuffledOrder, StoredOrder, lane_rows
from train_io.tokens import sequence_traits


class Mix:
    """Datasets and their weights, to stand for a URL. An epoch is `epoch_size` rows, in those proportions throughout.

    >>> Loader(Mix({"s3://corpora/web": 0.9, "s3://corpora/code": 0.1}, epoch_size=1_000_000), batch_size=32)
    """

    def __init__(self, weights: Mapping[Any, float], epoch_size: int) -> None:
        self.epoch_size = whole_number("epoch_size", epoch_size, 1)
        if not isinstance(weights, Mapping) or not weights:
            raise ValueError("Mix needs a dict of at least one URL and its weight, such as {url: 1.0}.")
        for url, weight in weights.items():
            if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
                raise ValueError(f"the weight of {redact(str(url))} is {weight!r}. Give a number above 0.")
        self.weights = {url: float(weight) for url, weight in weights.items()}


class Corpus:
    """The opened datasets. Rows are numbered through them, one after another."""

    def __init__(self, url: str | os.PathLike[str] | Mix, split: str, options: Mapping[str, Any] | None) -> None:
        weights = url.weights if isinstance(url, Mix) else {url: 1.0}
        opened = [(Dataset(each, split, options), weight) for each, weight in weights.items()]
        opened.sort(key=lambda pair: (pair[0].fingerprint, pair[1]))  # Neither URLs nor their order may matter.
        self.datasets = [dataset for dataset, _ in opened]
        self.manifest = self.datasets[0].manifest
        for dataset in self.datasets:
            if not len(dataset):
                raise DatasetError(f"the split {split!r} of {dataset.store} has no rows, so an epoch has no steps.")
        self.is_mix = isinstance(url, Mix)
        self.size = url.epoch_size if isinstance(url, Mix) else len(self.datasets[0])
        self.quotas = apportion([weight for _, weight in opened], self.size)
        if 0 in self.quotas:
            raise ValueError(
                f"{self.datasets[self.quotas.index(0)].store} gets no row of an epoch of {self.size:,}. "
                "Raise its weight, or epoch_size."
            )
        _require_alike(self.datasets)
        self.codec = self.datasets[0].codec.mixed_with([dataset.codec for dataset in self.datasets[1:]])
        pairs = list(zip(self.datasets, self.quotas, strict=True))
        self.row_bytes = sum(dataset.size * quota // len(dataset) for dataset, quota in pairs) // self.size
        contents = [(dataset.fingerprint, quota) for dataset, quota in pairs]
        self.fingerprint = json_checksum(contents) if self.is_mix else self.datasets[0].fingerprint

    def __str__(self) -> str:
        return " + ".join(str(dataset.store) for dataset in self.datasets)

    def lanes(self, global_batch: int) -> int:
        """About how many places an epoch reads from at once."""
        return max(min(global_batch, MAX_LANES), MIX_LANES if self.is_mix else 1)

    def buffer_steps(self, global_batch: int, shuffle_buffer: int | None) -> int:
        rows = shuffle_buffer or self.lanes(global_batch) * lane_rows(self.row_bytes)
        return max(1, min(rows // global_batch, ceil_div(self.size, global_batch)))

    def order(self, shuffle: bool, seed: int, epoch: int, global_batch: int, buffer_steps: int) -> Order:
        shard_rows = [dataset.shard_rows for dataset in self.datasets]
        if self.is_mix:
            return MixOrder(shard_rows, self.quotas, shuffle, seed, epoch, global_batch, buffer_steps)
        return ShuffledOrder(shard_rows[0], seed, epoch, global_batch, buffer_steps) if shuffle else StoredOrder()


def _traits(dataset: Dataset) -> dict[str, Any]:
    """What must agree between datasets that have it. Token files, for one, may name no tokenizer."""
    manifest = dataset.manifest
    traits: dict[str, Any] = {"the writer": dataset.codec.writer}
    if manifest.tokenizer and "vocabulary" in manifest.tokenizer:
        traits["the tokenizer"] = manifest.tokenizer["vocabulary"]
    if manifest.sequence:
        traits |= {f"sequence.{name}": value for name, value in sequence_traits(manifest.sequence).items()}
    for field in manifest.fields:
        traits[f"the shape of {field.name}"] = field.shape if field.is_array else "text"
    return traits | {f"the model of {name}": model.get("model") for name, model in manifest.models.items()}


def _require_alike(datasets: list[Dataset]) -> None:
    seen: dict[str, tuple[Dataset, Any]] = {}
    for dataset in datasets:
        for trait, value in _traits(dataset).items():
            first, expected = seen.setdefault(trait, (dataset, value))
            if value != expected:
                if trait == "the tokenizer":
                    names = [(each.manifest.tokenizer or {}).get("name") for each in (first, dataset)]
                    expected, value = f"{names[0]} ({expected})", f"{names[1]} ({value})"
                raise DatasetError(
                    f"cannot mix {first.store} and {dataset.store}: {trait} is {expected} in one and {value} in the "
                    "other. Write both with the same tokenizer and sequence."
                )
