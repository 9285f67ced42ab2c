"""For `preview`: the filters' measures of a random sample of the base, and what each threshold would keep."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from train_io.format.bfloat16 import without_bfloat16
from wdsprep.layers import filters
from wdsprep.layers.compute import NewValues, compute_rows, late_values, prepare_rows, read_piece
from wdsprep.layers.drops import Counts, Drops
from wdsprep.layers.filters import Condition
from wdsprep.layers.job import LayerSpec

READ_ROWS = 2048
COMPUTED_ROWS = 128  # A CPU needs about a quarter of a minute for CLIP's.
_COMPUTED_AT_ONCE = 32


@dataclass
class Measured:
    """Some rows of the base, and what some conditions make of them."""

    conditions: Sequence[Condition]
    numbers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    is_usable: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # Neither blank nor bad.
    measures: list[np.ndarray] = field(default_factory=list)  # For each condition.
    counts: Counts = field(default_factory=Counts)

    def add(self, values: filters.FieldValues, drops: Drops) -> None:
        measures = [condition.measure(values, drops) for condition in self.conditions]
        self.measures = [np.concatenate(pair) for pair in zip(self.measures, measures, strict=False)] or measures
        self.numbers = np.append(self.numbers, drops.names.numbers)
        self.is_usable = np.append(self.is_usable, drops.kept)
        for condition, own in zip(self.conditions, measures, strict=True):
            drops.drop(~condition.keeps(own), condition.reason)
        self.counts.add(drops.counts)

    def keeps(self, changed: int | None = None, **bounds: float) -> np.ndarray:
        """By all the conditions, of which one may have other bounds."""
        kept = self.is_usable.copy()
        for number, (condition, measures) in enumerate(zip(self.conditions, self.measures, strict=False)):
            other_bounds = bounds if number == changed else {}
            kept &= replace(condition, bounds={**condition.bounds, **other_bounds}).keeps(measures)
        return kept

    @property
    def kept_share(self) -> float:
        return float(self.keeps().mean()) if len(self.numbers) else 1.0

    def numbers_of(self, condition: int) -> np.ndarray:
        """Its measures as floats, with NaN for the rows that have none."""
        numbers = without_bfloat16(self.measures[condition]).astype(float)
        return np.where(self.is_usable, numbers, np.nan)


@dataclass
class BaseSample:
    early: Measured  # By the base's fields alone.
    late: Measured  # Some of the rows that those keep, once they are computed.
    new_values: dict[int, dict[str, np.ndarray]]  # By the row's number in the base.


def sample_base(spec: LayerSpec, split: str, shown_rows: int) -> BaseSample:
    """Only `shown_rows` are computed, unless a condition needs more."""
    generator, size = np.random.default_rng(spec.recipe.seed), len(spec.base.datasets[split])
    if suggested := _suggested_similarity(spec):
        spec.add_condition(suggested)
    sample = BaseSample(Measured(spec.early_conditions), Measured(spec.late_conditions), {})
    numbers = np.sort(generator.choice(size, min(size, READ_ROWS), replace=False))
    for rows in spec.base.scan(split, numbers, {name for each in spec.early_conditions for name in each.fields}):
        sample.early.add(rows, Drops(rows.names, spec.recipe.base.on_error))
    if spec.computations:
        count = max(COMPUTED_ROWS if spec.late_conditions else 0, shown_rows)
        _compute(spec, split, np.sort(generator.permutation(numbers[sample.early.keeps()])[:count]), sample)
    return sample


def _compute(spec: LayerSpec, split: str, numbers: np.ndarray, sample: BaseSample) -> None:
    from wdsprep.embedding.devices import devices

    types: dict[str, dict[str, str]] = {}
    for first in range(0, len(numbers), _COMPUTED_AT_ONCE):
        some = numbers[first : first + _COMPUTED_AT_ONCE]
        prepared = prepare_rows(spec, read_piece(spec, split, some))
        values: NewValues = compute_rows(spec, prepared, devices(None)[0], types)
        if not values:
            sample.late.counts.add(prepared.drops.counts)
            continue
        for row in prepared.drops.kept_rows:
            sample.new_values[int(some[row])] = {name: without_bfloat16(values[name][row]) for name in values}
        sample.late.add(late_values(spec, prepared, values), prepared.drops)


def _suggested_similarity(spec: LayerSpec) -> Condition | None:
    """Before a user has that filter, one that keeps all rows, on a model's text and image vectors."""
    if spec.recipe.filter.similarity:
        return None
    models = {name: record for name, record in spec.model_records.items() if filters.model_identity(record)}
    images = [name for name in models if "image_size" in models[name]]
    pairs = [
        [text, image]
        for image in images
        for text in models
        if text not in images and filters.model_identity(models[text]) == filters.model_identity(models[image])
    ]
    return filters.similarity_of(pairs[0], -1) if pairs else None
