"""`sample_transform`: run it on each row with that row's own random numbers, and stack what it returns."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from train_io.batching.batches import with_tensors
from train_io.fields.selection import Fields
from train_io.fields.sequences import PerTokenField
from train_io.fields.tokens import padded_rows
from train_io.order.shuffle import make_key, scramble
from train_io.reading.columns import Rows, objects
from train_io.reading.values import is_numeric

_SAMPLES = 8  # Keeps these keys apart from those of the orders.


@dataclass(frozen=True)
class _PassedOn:
    """An array that `function` returned as it got it, of a field whose rows differ in shape."""

    tensor: torch.Tensor


@dataclass
class TransformSamples:
    """A stage after Shuffle. Its rows have the one column `samples`, which holds what `function` returned."""

    function: Callable[[dict[str, Any]], Mapping[str, Any]]
    fields: Fields
    seed: int
    repeats_rows: bool  # Within an epoch, as a Mix may. A row's position then tells its copies apart.

    def __call__(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for chunk in chunks:
            yield replace(chunk, columns={"samples": objects(self._transform(chunk))}) if chunk.columns else chunk

    def _transform(self, chunk: Rows) -> list[dict[str, Any]]:
        keys = scramble(make_key(self.seed, chunk.epoch, _SAMPLES), chunk.columns["__row__"])
        if self.repeats_rows:
            keys = scramble(keys, chunk.columns["__position__"])
        seeds = scramble(keys[:, None], np.arange(3)).tolist()
        rows, row_numbers = self.fields.rows(chunk.columns, chunk.valid), chunk.columns["__index__"].tolist()
        samples, listed = [], self.fields.listed_names(chunk.columns)
        with _random_state_kept():
            for row, number, row_seeds in zip(rows, row_numbers, seeds, strict=True):
                _seed(*row_seeds)
                given = with_tensors(row)
                arrays = {name: given[name] for name in listed if isinstance(given[name], torch.Tensor)}
                sample = self._apply(given, number)
                unchanged = [name for name in arrays if sample.get(name) is arrays[name]]
                samples.append(sample | {name: _PassedOn(arrays[name]) for name in unchanged})
        return samples

    def _apply(self, row: dict[str, Any], number: int) -> dict[str, Any]:
        try:
            sample = self.function(row)
        except Exception as error:
            error.add_note(f"sample_transform raised this on the row whose __index__ is {number}.")
            raise
        if not isinstance(sample, Mapping):
            raise TypeError(f"sample_transform returned {type(sample).__name__} for row {number}. Return a dict.")
        return dict(sample)


def _seed(for_python: int, for_numpy: int, for_torch: int) -> None:
    """All three are Mersenne Twisters, so one seed could give them the same numbers."""
    random.seed(for_python)
    np.random.seed(for_numpy >> 32)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would also reseed the GPUs.


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def stack_samples(fields: Fields, rows: Rows) -> list[dict[str, Any]]:
    """The batches of rows that `TransformSamples` gave."""
    batches = []
    for start, stop in pairwise(rows.edges.tolist()):
        samples = rows.columns["samples"][start:stop]
        names = samples[0].keys()
        for sample in samples:
            if sample.keys() != names:
                raise ValueError(
                    f"sample_transform returned the keys {list(names)} for one row and {list(sample)} for another. "
                    "Return the same keys for every row."
                )
        batch = {name: _stack([sample[name] for sample in samples], fields.token_fields.get(name)) for name in names}
        batches.append(batch | fields.options if "position_ids" in batch else batch)
    return batches


def _stack(values: list[Any], token_field: PerTokenField | None) -> torch.Tensor | list[Any]:
    """One tensor for numbers, for arrays of one shape and type, and for token fields; otherwise a list."""
    is_passed_on = all(isinstance(value, _PassedOn) for value in values)
    values = [value.tensor if isinstance(value, _PassedOn) else value for value in values]
    if all(type(value) in (bool, int, float) for value in values):
        return torch.tensor(values)
    values = [np.asarray(value) if isinstance(value, np.number | np.bool_) else value for value in values]
    if all(map(is_numeric, values)):
        if len({(value.shape, value.dtype) for value in values}) == 1:
            return torch.from_numpy(np.stack(values))
        values = [torch.from_numpy(value.copy()) for value in values]  # torch takes no read-only or reversed array.
    if not all(isinstance(value, torch.Tensor) for value in values):
        return values
    if len({(value.shape, value.dtype) for value in values}) == 1 and not is_passed_on:
        return torch.stack(values)
    if token_field is not None and all(value.ndim == 1 for value in values):
        return torch.from_numpy(
            padded_rows(token_field.main_name, [value.numpy() for value in values], token_field.sequence)
        )
    return [value.clone() for value in values]  # A kept view would hold all of a worker's message, and a descriptor.
