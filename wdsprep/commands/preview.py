"""`wdsprep preview`: each source's first rows, decoded, and an estimate of the whole. It writes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from train_io.format.layout import fixed_layout
from wdsprep.arrays import Ragged, Table
from wdsprep.commands.show import Sample, decoder, describe_row
from wdsprep.console import size_text
from wdsprep.execution.job import prepare
from wdsprep.recipe.load import RecipeLike, load_recipe
from wdsprep.shaping import fit
from wdsprep.shaping.counts import add_to
from wdsprep.shaping.rows import packed_rows, single_rows
from wdsprep.shaping.shape import Shape
from wdsprep.sources.types import Inputs
from wdsprep.stages.read import UnitRead, unit_records
from wdsprep.stages.units import LongDocument, Read, parts_by_file
from wdsprep.storage.tar import sample_sizes

_SAMPLE_BYTES = 256 << 10
_MAX_ROWS, _MAX_TOKENS = 20_000, 1_000_000  # Where a file cannot be cut, the sample ends after so many.
_COMPRESSED_BYTES_A_TOKEN = 1.3


@dataclass(frozen=True)
class Preview:
    samples: list[Sample]
    sampled: int  # Rows of input that the estimates rest on.
    dropped: dict[str, int]  # Of those.
    rows: int  # Estimates, before dedup and limit.
    tokens: int
    bytes: int

    def __str__(self) -> str:
        drops = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items()) or "none"
        estimate = (
            f"Estimate, before dedup and limit: {self.rows:,} rows, {self.tokens:,} tokens, {size_text(self.bytes)}.\n"
            f"It rests on {self.sampled:,} rows of input. Dropped of those: {drops}."
        )
        return "\n\n".join([*map(str, self.samples), estimate])


def preview(recipe: RecipeLike, *, overrides: Mapping[str, Any] | None = None, count: int = 3) -> Preview:
    """`count` rows of each source, unshuffled and without their embeddings."""
    shape, inputs = prepare(load_recipe(recipe, overrides), stream=True)
    sequence, group = shape.sequence, shape.recipe.output.group
    decode = decoder(shape.tokenizer_json)
    samples: list[Sample] = []
    dropped: dict[str, int] = {}
    totals, sampled = np.zeros(3), 0
    for name, found in inputs.items():
        result = UnitRead()
        records, scale = _sample(shape, name, found, result)
        sampled += result.counts.read
        add_to(dropped, result.counts.dropped)
        if records is None:
            continue
        tokens, fields = len(records["ids"].values), shape.fields(int(records["ids"].values.max()))
        rows = _rows(shape, records)
        if shape.recipe.sequence.packs:
            row_count, row_bytes = tokens / sequence.length, fixed_layout(fields, group)[1] / group
        else:
            row_count, row_bytes = rows.count, sample_sizes(rows, fields, group).mean()
        totals += scale * np.array([row_count, tokens, row_count * row_bytes])
        shown = rows.select(slice(0, count))
        columns = {key: shown[key].to_texts() if key in shape.recipe.keep else shown[key] for key in shown}
        for at in range(shown.count):
            row = {key: c.row(at) if isinstance(c, Ragged) else c[at] for key, c in columns.items()}
            row = {key: value for key, value in row.items() if key not in shape.recipe.embed}
            samples.append(describe_row(row, f"row {at + 1}", list(inputs), sequence, decode))
    return Preview(samples, sampled, dropped, *map(int, totals.round()))


def _sample(shape: Shape, name: str, found: Inputs, result: UnitRead) -> tuple[Table | None, float]:
    """A source's first records, and how many times that the whole source is."""
    recipe, tables, covered = shape.recipe, [], 0.0
    enough = _MAX_TOKENS if recipe.sequence.packs else _MAX_ROWS
    quota = {recipe.sources[name].into: enough}
    for number, parts in enumerate(parts_by_file(recipe, name, found.files, _SAMPLE_BYTES)):
        if not parts:
            continue
        long = LongDocument(number, len(parts) == 1, bytes(16), None) if parts[0].long else None
        new = [
            table for _, table in unit_records(shape, False, Read(name, number, number, parts[:1], quota, long), result)
        ]
        tables += new
        if result.stopped_early:  # How far into its file the reader got is not known.
            tokens = sum(len(table["ids"].values) + table["cut"].sum() for table in new)
            covered += min(parts[0].size, tokens * _COMPRESSED_BYTES_A_TOKEN)
        elif long and (recipe.sources[name].max_chars or not recipe.sequence.packs):
            covered += parts[0].file.size
        else:
            covered += parts[0].file.size * parts[0].size / max(1, sum(part.size for part in parts))
        if covered >= _SAMPLE_BYTES or len(parts) > 1 or result.stopped_early:
            break
    if not tables:
        return None, 0
    records = Table.concat(tables)
    return records.select(np.argsort(records["place"])), sum(file.size for file in found.files) / covered


def _rows(shape: Shape, records: Table) -> Table:
    sequence = shape.sequence
    if sequence.mode == "pack":
        tokens = len(records["ids"].values)
        if tokens < sequence.length + sequence.targets:  # Show what there is.
            sequence = msgspec.structs.replace(sequence, length=tokens, targets=False)
        return packed_rows(records, 0, (tokens - sequence.targets) // sequence.length, sequence)
    if sequence.mode == "fit":
        records["key"] = records["place"]
        stretches = fit.split_long(records, sequence.length)
        records = fit.join_rows(stretches, fit.assign_rows(stretches, sequence.length, shuffled=False))
    return single_rows(records, sequence)
