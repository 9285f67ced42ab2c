"""`wdsprep show`: stored rows, decoded."""

import bisect
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from train_io.dataset import Dataset
from train_io.errors import DamagedError
from train_io.format.layout import row_key
from train_io.format.manifest import Manifest
from train_io.reading.bases import open_with_bases, whole_manifest
from train_io.store.files import Store
from wdsprep.commands.checkpoints import find_states, next_step
from wdsprep.commands.row_printer import RowPrinter, Sample
from wdsprep.console import warn
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.values import TRAIN
from wdsprep.storage.tokenizer_files import read_tokenizer

Url = str | os.PathLike[str]


def show(
    url: Url | Iterable[Url],
    key: str | int | None = None,
    *,
    split: str | None = None,
    count: int | None = None,
    state: Url | Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Sample]:
    """The row with that key or number; without one, the first `count` rows (3) of a split (train).

    With `state`, a loader's state or a checkpoint that holds one: the rows of all ranks in the step that follows it, or
    the next `count` rows. `url` then names all of the state's datasets.
    """
    urls = [url] if isinstance(url, str | os.PathLike) else list(url)
    if state is None and len(urls) == 1:
        return _stored_rows(urls[0], key, split, 3 if count is None else count, storage_options)
    if state is None or key is not None or not urls:
        raise RecipeError("give one URL and at most one key; or a state, the URLs of its datasets, and no key.")
    found = find_states(state)
    names = [os.fspath(each) for each in urls]
    datasets = [Dataset(each, split or "train", storage_options, patience=None, listed_with=names) for each in names]
    printers = {dataset: printer_of(dataset) for dataset in datasets}
    step, samples = next_step(datasets, found, count), []
    if step.assumed_batch:
        warn(
            f"the state ends an epoch with a global batch of {step.assumed_batch:,}. If the run has changed that or "
            "shuffle_buffer since, the next epoch has other rows than these: load the state into the run's Loader, "
            "call set_epoch(loader.epoch), and show its state_dict()."
        )
    for dataset, number, epoch, position in step.rows:
        sample = described_row(dataset, printers[dataset], number)
        place = f"epoch {epoch}, position {position}:" + (f"  {dataset.store}" if len(datasets) > 1 else "")
        samples.append(replace(sample, step_place=place))
    return samples


def _stored_rows(
    url: Url, key: str | int | None, split: str | None, count: int, storage_options: Mapping[str, Any] | None
) -> list[Sample]:
    store = Store(url, storage_options)
    manifest = whole_manifest(open_with_bases(store))
    named_split, number = (None, None) if key is None else _parse_key(str(key))
    filled = [name for name, each in manifest.splits.items() if each.samples]
    split = named_split or split or max(filled, key=lambda name: name == TRAIN, default=TRAIN)
    if key is not None and (number is None or split not in manifest.splits):
        raise _no_such_row(store, manifest, key, number)
    dataset = Dataset(url, split, storage_options, patience=store.client.patience)
    numbers = range(min(count, len(dataset))) if number is None else [number]
    if named_split and number is not None:  # A subset's rows keep their keys, and have numbers of their own.
        numbers = [bisect.bisect_left(range(len(dataset)), number, key=dataset.key_row)]
    if key is not None and (numbers[0] >= len(dataset) or (named_split and dataset.key_row(numbers[0]) != number)):
        raise _no_such_row(store, manifest, key, number)
    printer = printer_of(dataset)
    return [described_row(dataset, printer, number) for number in numbers]


def _no_such_row(store: Store, manifest: Manifest, key: str | int, number: int | None) -> WdsprepError:
    sizes = ", ".join(f"{name} has {split.samples:,} rows" for name, split in manifest.splits.items())
    has_own_keys = not (manifest.foreign or manifest.base)
    hint = f"a row's number, or a key such as {row_key('train', 0)}" if has_own_keys else "a row's number"
    return (RecipeError if number is None else WdsprepError)(f"{store} has no row {key}: {sizes}. Give {hint}.")


def described_row(dataset: Dataset, printer: RowPrinter, number: int, more: Mapping[str, Any] | None = None) -> Sample:
    """`more` are fields that the row does not have yet."""
    return printer.describe({**dataset.row(number), **(more or {})}, row_key(dataset.split, dataset.key_row(number)))


def _parse_key(key: str) -> tuple[str | None, int | None]:
    found = re.fullmatch(r"(?:(?P<split>\w+)_)?(?P<number>\d{1,18})", key)
    return (found["split"], int(found["number"])) if found else (None, None)


def printer_of(dataset: Dataset) -> RowPrinter:
    manifest = dataset.manifest
    sequences = ({"input_ids": manifest.sequence} if manifest.sequence else {}) | manifest.kept_sequences
    classes = {name: list(summary.classes) for name, summary in manifest.summaries.items() if summary.classes}
    lowest = dataset.layers[-1]
    tokenizer_json = _stored_tokenizer(lowest.store, manifest)
    return RowPrinter(sequences, manifest.source_names, lowest.manifest.recipe, classes, tokenizer_json)


def _stored_tokenizer(store: Store, manifest: Manifest) -> str | None:
    try:
        return read_tokenizer(store, manifest).pipeline_json
    except DamagedError:  # The ids are then shown as numbers.
        return None
