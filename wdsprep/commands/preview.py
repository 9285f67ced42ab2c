"""`wdsprep preview`: each source's first rows, decoded, and an estimate of the whole. It writes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import to_texts
from wdsprep.commands.show import RowPrinter, Sample
from wdsprep.console import drops_text, size_text
from wdsprep.counts import Tally
from wdsprep.fields.row_spec import RowSpec
from wdsprep.losses import warn_of_losses
from wdsprep.recipe.load import RecipeLike, load_recipe, public_recipe
from wdsprep.records import KeyedRecords
from wdsprep.sources import Inputs
from wdsprep.stages.long_documents import Measures, long_document_tasks
from wdsprep.stages.plan import plan
from wdsprep.stages.read_task import ReadResult, ReadTask, records_by_split
from wdsprep.stages.units import parts_by_file
from wdsprep.storage.folder import Folder
from wdsprep.storage.tar import sample_sizes
from wdsprep.tokenizing.backend import Reference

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
        drops = drops_text(self.dropped) or "none"
        estimate = (
            f"Estimate, before dedup and limit: {self.rows:,} rows, {self.tokens:,} tokens, {size_text(self.bytes)}.\n"
            f"It rests on {self.sampled:,} rows of input. Dropped of those: {drops}."
        )
        return "\n\n".join([*map(str, self.samples), estimate])


def preview(recipe: RecipeLike, *, overrides: Mapping[str, Any] | None = None, count: int = 3) -> Preview:
    """`count` rows of each source, unshuffled and without their embeddings."""
    loaded = load_recipe(recipe, overrides)
    output = Folder(loaded.output.url, loaded.output.storage_options) if loaded.output.url else None
    spec, inputs = plan(loaded, output, stream=True)
    printer = RowPrinter(spec.mode.sequence, list(inputs), public_recipe(spec.recipe), spec.tokenizer_json)
    samples: list[Sample] = []
    tally, estimates = Tally(), np.zeros(3)
    for name, found in inputs.items():
        own_tally = Tally()
        records, scale = _sample(spec, name, found, own_tally)
        own_tally.print_warnings(name)
        warn_of_losses(loaded, name, own_tally)
        tally.add(own_tally)
        if records is not None:
            rows, sizes = _first_rows(spec, records, count)
            samples += [printer.describe(row, f"row {number}") for number, row in enumerate(rows, 1)]
            estimates += scale * np.array(sizes)
    return Preview(samples, tally.read, tally.dropped, *map(int, estimates.round()))


def _sample(spec: RowSpec, name: str, found: Inputs, tally: Tally) -> tuple[KeyedRecords | None, float]:
    """A source's first records, and how many times that the whole source is."""
    recipe, batches, covered_bytes = spec.recipe, [], 0.0
    backend = Reference.load(spec.tokenizer, recipe.parses_specials) if spec.tokenizer else None
    quota = {recipe.sources[name].into: min(spec.mode.weight_of_rows(_MAX_ROWS), _MAX_TOKENS)}
    for number, parts in enumerate(parts_by_file(recipe, name, found.files, _SAMPLE_BYTES)):
        task = ReadTask(source=name, number=number, file_number=number, parts=parts[:1], quota=quota)
        if parts[0].long:  # The second part only tells the first unit that the document goes on.
            task = long_document_tasks(spec, msgspec.structs.replace(task, parts=parts[:2]), Measures())[0]
        result = ReadResult()
        new = [records for _, records in records_by_split(spec, backend, task, result)]
        batches += new
        tally.add(result.tally)
        if result.stopped_early:  # How far into its file the reader got is not known.
            tokens = sum(len(records.tokens.ids.values) + records.truncated_tokens.sum() for records in new)
            covered_bytes += min(parts[0].size, tokens * _COMPRESSED_BYTES_A_TOKEN)
        else:
            covered_bytes += parts[0].file.size if parts[0].long and task.ends_document else parts[0].size
        if covered_bytes >= _SAMPLE_BYTES or len(parts) > 1 or result.stopped_early:
            break
    if not batches:
        return None, 0
    records = KeyedRecords.concat(batches)
    return records.select(np.argsort(records.place)), sum(file.size for file in found.files) / covered_bytes


def _first_rows(spec: RowSpec, records: KeyedRecords, count: int) -> tuple[list[dict[str, Any]], list[float]]:
    """The sample's first rows as a reader would get them; and its rows, tokens and bytes."""
    ids = records.tokens.ids.values
    fields = spec.stored_fields(int(ids.max()))
    arranged = spec.mode.arrange(records.without_keys(), shuffled=False)
    positions = int(spec.mode.positions(arranged)[-1])
    mode = spec.mode.for_sample(positions)
    columns = mode.to_rows(arranged, 0, mode.row_count(positions)) | spec.field_members(arranged)
    shown = {field.name: columns[field.name][:count] for field in fields if field.name not in spec.recipe.embed}
    shown |= {field.name: to_texts(shown[field.name]) for field in fields if not field.is_array}
    shown["source"] = columns["source"][:count]
    rows = [
        {name: column.row(number) if isinstance(column, Ragged) else column[number] for name, column in shown.items()}
        for number in range(len(shown["source"]))
    ]
    estimated_rows = spec.mode.weights(records).sum() / (spec.mode.weight_of_rows(1) - spec.mode.overlap)
    row_bytes = sample_sizes(columns, len(columns["source"]), fields, spec.recipe.output.group).mean()
    return rows, [estimated_rows, len(ids), estimated_rows * row_bytes]
