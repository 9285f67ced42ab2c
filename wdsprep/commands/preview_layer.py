"""`wdsprep preview` of a recipe with a base: some rows that it keeps, and what other thresholds would keep."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from train_io.format.layout import NPY_HEADER, member_size
from wdsprep.commands.preview_scores import PERCENTILES
from wdsprep.commands.row_printer import Sample
from wdsprep.commands.show import described_row, printer_of
from wdsprep.console import drops_text, size_text
from wdsprep.errors import WdsprepError
from wdsprep.layers.drops import Counts
from wdsprep.layers.filters import Where
from wdsprep.layers.job import LayerSpec
from wdsprep.layers.sampling import Measured, sample_base
from wdsprep.processes import ProcessEndedError, run_apart
from wdsprep.recipe.layer import LayerRecipe
from wdsprep.recipe.values import TRAIN
from wdsprep.storage.folder import Folder

ROWS_A_SIDE = 2


@dataclass(frozen=True)
class Threshold:
    """One end of a range."""

    setting: str  # As in "filter.similarity.min".
    value: float | None  # None where the recipe has no such filter yet.
    sampled: int
    kept_rows: dict[float, int]  # Estimates for the whole split, by the threshold.
    below: list[tuple[float, Sample]]  # The nearest rows with their measures. Without a value, those at the median.
    above: list[tuple[float, Sample]]

    def __str__(self) -> str:
        lines = [
            f"{self.setting}, from {self.sampled:,} rows:",
            "  threshold " + "".join(f"{f'{each:.4g}' + '*' * (each == self.value):>12}" for each in self.kept_rows),
            "  keeps rows" + "".join(f"{rows:12,}" for rows in self.kept_rows.values()),
        ]
        edge = "the median" if self.value is None else f"the recipe's {self.value:g} (*)"
        for side, rows in (("below", self.below), ("above", self.above)):
            lines += [f"\nJust {side} {edge}, at {measure:.4g}: {sample}" for measure, sample in rows]
        return "\n".join(lines)


@dataclass(frozen=True)
class LayerPreview:
    samples: list[Sample]
    thresholds: list[Threshold]
    split: str  # The one that the estimates are for.
    base_rows: int
    sampled: int
    dropped: dict[str, int]  # Of those.
    rows: int  # Estimates, before a limit.
    bytes: int

    def __str__(self) -> str:
        estimate = (
            f"Estimate for {self.split}, before limit: {self.rows:,} of {self.base_rows:,} rows, and "
            f"{size_text(self.bytes)} of new columns.\n"
            f"It rests on {self.sampled:,} rows of the base. Dropped of those: {drops_text(self.dropped) or 'none'}."
        )
        return "\n\n".join([*map(str, self.samples), *map(str, self.thresholds), estimate])


def preview_layer(recipe: LayerRecipe, output: Folder | None, count: int) -> LayerPreview:
    spec = LayerSpec(recipe, output, patience=None, limit=None)
    if not recipe.functions:
        return _preview(spec, count)
    try:
        return run_apart(functools.partial(_preview, spec, count))
    except ProcessEndedError as error:
        raise WdsprepError(f"the process that ran {' and '.join(recipe.functions)} {error}. Look there.") from None


def _preview(spec: LayerSpec, count: int) -> LayerPreview:
    dataset = max(spec.base.filled, key=lambda each: each.split == TRAIN)
    sample, printer = sample_base(spec, dataset.split, count), printer_of(dataset)
    early, late = sample.early, sample.late

    def describe(number: int) -> Sample:
        return described_row(dataset, printer, number, sample.new_values.get(number, {}))

    last = late if spec.computations else early
    rows = round(len(dataset) * early.kept_share * late.kept_share)
    sizes = [sum(member_size(NPY_HEADER + each.nbytes) for each in row.values()) for row in sample.new_values.values()]
    counts = Counts()
    for measured in (early, late):
        counts.add(measured.counts)
    return LayerPreview(
        samples=list(map(describe, last.numbers[last.keeps()][:count].tolist())),
        thresholds=[
            *_thresholds(spec, early, len(dataset) * late.kept_share, describe),
            *_thresholds(spec, late, len(dataset) * early.kept_share, describe),
        ],
        split=dataset.split,
        base_rows=len(dataset),
        sampled=len(early.numbers),
        dropped=counts.tally.dropped,
        rows=rows,
        bytes=rows * sum(sizes) // max(1, len(sizes)),
    )


def _thresholds(
    spec: LayerSpec, measured: Measured, all_rows: float, describe: Callable[[int], Sample]
) -> Iterator[Threshold]:
    """`all_rows` is how many rows of the split those that were measured stand for."""
    for number, condition in enumerate(measured.conditions if measured.is_usable.any() else ()):
        is_where = isinstance(condition, Where)
        if not condition.bounds or (isinstance(condition, Where) and condition.compares_texts):
            continue
        measures = measured.numbers_of(number)
        rising = np.argsort(measures)[: np.count_nonzero(measured.is_usable)]
        percentiles = [float(f"{each:.4g}") for each in np.percentile(measures[rising], PERCENTILES, method="nearest")]
        for end, bound in condition.bounds.items():
            value = bound if is_where or spec.recipe.filter.similarity else None
            candidates = sorted({*percentiles, *([] if value is None else [value])})
            kept_rows = {each: round(all_rows * measured.keeps(number, **{end: each}).mean()) for each in candidates}
            edge = np.median(measures[rising]) if value is None else value
            is_kept = replace(condition, bounds={end: edge}).keeps(measured.measures[number])[rising]
            is_below = ~is_kept if end == "min" else is_kept
            below, above = (
                [(float(measures[row]), describe(int(measured.numbers[row]))) for row in rows]
                for rows in (rising[is_below][-ROWS_A_SIDE:], rising[~is_below][:ROWS_A_SIDE])
            )
            yield Threshold(f"{condition.setting}.{end}", value, len(rising), kept_rows, below, above)
