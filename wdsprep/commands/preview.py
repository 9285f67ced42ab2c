"""`wdsprep preview`: each source's first rows, decoded, and an estimate of the whole. It writes nothing."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
import numpy as np

from train_io.format.manifest import Field
from train_io.format.members import images_in
from train_io.ragged import Ragged
from wdsprep.arrays import to_binary, to_texts
from wdsprep.commands.preview_layer import LayerPreview, preview_layer
from wdsprep.commands.preview_scores import sample_scores, spread_text
from wdsprep.commands.recipe_loading import RecipeLike, load_recipe
from wdsprep.commands.row_printer import RowPrinter, Sample
from wdsprep.console import drops_text, size_text
from wdsprep.counts import Tally
from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.allow import Problem, stop_unless_allowed
from wdsprep.recipe.layer import LayerRecipe
from wdsprep.recipe.public import public_recipe
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import TRAIN
from wdsprep.records import KeyedRecords
from wdsprep.sources import InputFile, Inputs, Part
from wdsprep.sources.formats.parts import read_rows
from wdsprep.sources.objects.copies import RowCopies, copying_rows
from wdsprep.sources.render.mapping import apart_if_mapped
from wdsprep.sources.render.templates import reader_paths
from wdsprep.stages.limit import require_no_weights
from wdsprep.stages.long_documents import Measures, long_document_tasks
from wdsprep.stages.plan import load_env_file, plan
from wdsprep.stages.read_task import ReadResult, ReadTask, records_by_split
from wdsprep.stages.stops import (
    doubtful_classes,
    empty_columns,
    empty_source,
    empty_split,
    problems_of,
    warn_of_the_rest,
)
from wdsprep.stages.trial import sampled_problems, trial_tally
from wdsprep.stages.units import parts_by_file
from wdsprep.storage.folder import Folder
from wdsprep.storage.tar import sample_sizes
from wdsprep.tokenizing.backend import Backend, Reference

_SAMPLE_BYTES = 256 << 10
_MAX_ROWS, _MAX_TOKENS = 20_000, 1_000_000  # Where a file cannot be cut, the sample ends after so many.
_MAX_ROWS_WITH_BLOBS, _MEASURED_BYTES = 512, 32 << 20
_MAX_FILES = 128  # Where each is one row.
_TAR_BYTES_A_SAMPLE = 4096  # The headers and the filling of about three members.
_COMPRESSED_BYTES_A_TOKEN = 1.3


@dataclass(frozen=True)
class Preview:
    samples: list[Sample]
    sampled: int  # Rows of input that the estimates rest on.
    dropped: dict[str, int]  # Of those.
    rows: int  # Estimates, before dedup and limit.
    tokens: int
    bytes: int
    # Where two embeddings compare: those of the first rows, rising.
    scores: list[float] = dataclasses.field(default_factory=list)
    least_score: float | None = None  # The recipe's filter.similarity.min.
    source_tokens: dict[str, int] = dataclasses.field(default_factory=dict)  # Each source's part of `tokens`.
    decontaminates: bool = False
    # Iterables without a length. The estimates have only their first rows.
    uncounted_sources: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        drops = drops_text(self.dropped) or "none"
        later_drops = "dedup" + (", decontaminate" if self.decontaminates else "")
        later_drops += " and limit" if self.least_score is None else ", similarity and limit"
        spread = [spread_text(self.scores, self.least_score)] if self.scores else []
        tokens = f"{self.tokens:,} tokens, " if self.tokens else ""
        estimate = (
            f"Estimate, before {later_drops}: {self.rows:,} rows, {tokens}{size_text(self.bytes)}.\n"
            f"It rests on {self.sampled:,} rows of input. Dropped of those: {drops}."
        )
        for name in self.uncounted_sources:
            estimate += f"\nOf sources.{name}.rows it counts only the first, as their number is not known."
        shares = [self._shares_text()] if len(self.source_tokens) > 1 and self.tokens else []
        return "\n\n".join([*map(str, self.samples), *spread, *shares, estimate])

    def _shares_text(self) -> str:
        return "\n".join(
            f"{name}: about {tokens / max(1, self.tokens):.1%} of the tokens, {tokens:,}"
            for name, tokens in self.source_tokens.items()
        )


def preview(
    recipe: RecipeLike, *, overrides: Mapping[str, Any] | None = None, count: int = 3
) -> Preview | LayerPreview:
    """`count` rows of each source, unshuffled and without their embeddings; or of those that are kept of a base."""
    loaded = load_recipe(recipe, overrides)
    output = Folder(loaded.output.url, loaded.output.storage_options) if loaded.output.url else None
    load_env_file()
    if isinstance(loaded, LayerRecipe):
        return preview_layer(loaded, output, count)
    with contextlib.ExitStack() as stack:
        copies: RowCopies = {}
        if any(source.rows for source in loaded.sources.values()):
            copies = stack.enter_context(copying_rows(loaded, Folder(stack.enter_context(TemporaryDirectory()))))
        return _preview_sources(*plan(loaded, output, True, copies), count)


def _preview_sources(spec: RowSpec, inputs: Mapping[str, Inputs], count: int) -> Preview:
    loaded = spec.recipe
    sampled: list[KeyedRecords] = []
    samples: list[Sample] = []
    tally, estimates = Tally(), {name: np.zeros(3) for name in inputs}
    by_source = {name: apart_if_mapped(loaded.sources[name], _sample, spec, name, inputs[name]) for name in inputs}
    for each in by_source.values():
        spec.add_classes(each.tally.classes)
    stop_unless_allowed(loaded.allow, *_problems(spec, by_source))
    printer = _printer_of(spec)
    for name, (records, own_tally, scale, *_) in by_source.items():
        warn_of_the_rest(loaded, name, own_tally)
        tally.add(own_tally)
        if records is not None:
            rows, sizes = _first_rows(spec, records, count)
            samples += [printer.describe(row, f"row {number}") for number, row in enumerate(rows, 1)]
            times = loaded.holdout + (1 - loaded.holdout) * loaded.sources[name].repeat
            estimates[name] = times * scale * np.array(sizes)
            sampled.append(records)
    training_rows = sum(estimates[name][0] for name, source in loaded.sources.items() if source.into == TRAIN)
    if training_rows > loaded.limit.get(TRAIN, np.inf):
        require_no_weights(loaded)
    all_rows, tokens, size = map(int, np.sum(list(estimates.values()), axis=0).round())
    return Preview(
        samples=samples,
        sampled=tally.read,
        dropped=tally.dropped,
        rows=all_rows,
        tokens=tokens,
        bytes=size,
        scores=sample_scores(spec, sampled),
        least_score=loaded.filter.similarity.min if loaded.filter.similarity else None,
        source_tokens={name: round(own_tokens) for name, (_, own_tokens, _) in estimates.items()},
        decontaminates=bool(loaded.decontaminate),
        uncounted_sources=[name for name, found in inputs.items() if found.share is None],
    )


def _printer_of(spec: RowSpec) -> RowPrinter:
    sequences = ({"input_ids": spec.sequence} if spec.sequence else {}) | spec.kept_sequences
    classes = {field.name: field.class_names for field in spec.numbers if field.class_names}
    tokenizer_json = spec.stored_tokenizer().pipeline_json
    return RowPrinter(sequences, list(spec.recipe.sources), public_recipe(spec.recipe), classes, tokenizer_json)


class _SourceSample(NamedTuple):
    records: KeyedRecords | None  # The first.
    tally: Tally
    scale: float  # How many times as large the whole source is.
    is_whole: bool
    problems: list[Problem]  # For which a write would stop.
    splits: set[str]  # Those that its records go to.


def _problems(spec: RowSpec, by_source: Mapping[str, _SourceSample]) -> Iterator[Problem]:
    recipe, whole = spec.recipe, {name: each for name, each in by_source.items() if each.is_whole}
    for each in by_source.values():
        yield from each.problems
    yield from empty_columns(recipe, {name: each.tally for name, each in whole.items()})
    yield from (empty_source(recipe, name, each.tally) for name, each in whole.items() if not each.splits)
    yield from doubtful_classes(spec, {name: each.tally for name, each in by_source.items()})
    filled: set[str] = set()
    for name, source in recipe.sources.items():
        filled.update(whole[name].splits if name in whole else recipe.splits_of(source))
    yield from (empty_split(recipe, split, 0) for split in recipe.splits if split not in filled)


def _sample(spec: RowSpec, name: str, found: Inputs) -> _SourceSample:
    recipe, tally = spec.recipe, Tally()
    backend = Reference.load(spec.tokenizer, recipe.parses_specials) if spec.tokenizer else None
    read_start = _read_first_files if recipe.sources[name].format == "file" else _read_first_parts
    batches, scale, is_whole = read_start(spec, backend, name, found.files, tally)
    scale, is_whole = scale / (found.share or 1), is_whole and found.is_whole
    if is_whole:
        problems = problems_of(recipe, name, tally)
    else:
        problems = sampled_problems(recipe, name, found.files, functools.partial(trial_tally, spec, backend))
    if not batches:
        return _SourceSample(None, tally, 0, is_whole, problems, set())
    records, splits = KeyedRecords.concat([records for _, records in batches]), {split for split, _ in batches}
    return _SourceSample(records.select(np.argsort(records.ordinal)), tally, scale, is_whole, problems, splits)


class _Start(NamedTuple):
    """Of a source."""

    batches: list[tuple[str, KeyedRecords]]  # Each with its split.
    scale: float
    is_whole: bool


def _read_first_files(
    spec: RowSpec, backend: Backend | None, name: str, files: list[InputFile], tally: Tally
) -> _Start:
    """Where each is one row, so that the rows are known exactly."""
    task = ReadTask(source=name, number=0, file_number=0, parts=list(map(Part.whole, files[:_MAX_FILES])))
    batches, _ = _read(spec, backend, task, tally)
    return _Start(batches, len(files) / tally.read, tally.read == len(files))


def _read_first_parts(
    spec: RowSpec, backend: Backend | None, name: str, files: list[InputFile], tally: Tally
) -> _Start:
    recipe, batches, covered_bytes, is_whole = spec.recipe, [], 0.0, True
    most_rows = _MAX_ROWS_WITH_BLOBS if recipe.blob_templates else _MAX_ROWS
    quota = {recipe.sources[name].into: min(spec.mode.weight_of_rows(most_rows), _MAX_TOKENS)}
    for number, parts in enumerate(parts_by_file(recipe, name, files, _SAMPLE_BYTES)):
        task = ReadTask(source=name, number=number, file_number=number, parts=parts[:1], quota=quota)
        if parts[0].long:  # The second part only tells the first unit that the document goes on.
            task = long_document_tasks(spec, msgspec.structs.replace(task, parts=parts[:2]), Measures())[0]
        new, result = _read(spec, backend, task, tally)
        batches += new
        if result.stopped_early and (recipe.blob_templates or not spec.sequence):
            covered_bytes += parts[0].size * _share_of_rows(recipe, name, parts[0], result.tally.read)
        elif result.stopped_early:  # How far into its file the reader got is not known.
            tokens = sum(len(records.tokens.ids.values) + records.truncated_tokens.sum() for _, records in new)
            covered_bytes += min(parts[0].size, tokens * _COMPRESSED_BYTES_A_TOKEN)
        else:
            covered_bytes += parts[0].file.size if parts[0].long and task.ends_document else parts[0].size
        if covered_bytes >= _SAMPLE_BYTES or len(parts) > 1 or result.stopped_early:
            is_whole = number == len(files) - 1 and len(parts) == 1 and not result.stopped_early
            break
    return _Start(batches, sum(file.size for file in files) / covered_bytes if batches else 0, is_whole)


def _read(
    spec: RowSpec, backend: Backend | None, task: ReadTask, tally: Tally
) -> tuple[list[tuple[str, KeyedRecords]], ReadResult]:
    """It also stops early where the records hold their blobs' bytes, and those are many."""
    result, batches, held_bytes = ReadResult(), [], 0
    for split, records in records_by_split(spec, backend, task, result):
        batches.append((split, records))
        held_bytes += sum(column.nbytes for column in records.fields.values())
        if held_bytes >= _MEASURED_BYTES:
            result.stopped_early = True
            break
    tally.add(result.tally)
    return batches, result


def _share_of_rows(recipe: Recipe, name: str, part: Part, rows: int) -> float:
    """Of the part's bytes, about how much its first `rows` take, where their tokens do not tell."""
    source, seen_rows, seen_bytes = recipe.sources[name], 0, 0
    for batch in read_rows(source, part, reader_paths(recipe, name)):
        seen_rows, seen_bytes = seen_rows + batch.count, seen_bytes + batch.nbytes
        if seen_bytes >= _MEASURED_BYTES:
            headers = _TAR_BYTES_A_SAMPLE if source.shards else 0
            return min(1, rows * (seen_bytes / seen_rows + headers) / part.size)
    return min(1, rows / seen_rows)


def _first_rows(spec: RowSpec, records: KeyedRecords, count: int) -> tuple[list[dict[str, Any]], list[float]]:
    """The sample's first rows as a reader would get them; and its rows, tokens and bytes."""
    ids = records.tokens.ids.values
    fields = spec.stored_fields(int(ids.max(initial=0)))
    arranged = spec.mode.arrange(records.without_keys(), shuffled=False)
    positions = int(spec.mode.positions(arranged)[-1])
    mode = spec.mode.for_sample(positions)
    columns = mode.to_rows(arranged, 0, mode.row_count(positions))
    first = arranged.select(slice(count)).fields
    members = columns | {name: values for kept in spec.kept for name, values in kept.to_members(first).items()}
    shown = {field.name: _as_read(field, members[field.name][:count]) for field in fields if field.name in members}
    shown["source"] = columns["source"][:count]
    rows = [{name: column[number] for name, column in shown.items()} for number in range(len(shown["source"]))]
    estimated_rows = spec.mode.weights(records).sum() / (spec.mode.weight_of_rows(1) - spec.mode.overlap)
    columns |= spec.varied_members(arranged)
    row_bytes = sample_sizes(columns, len(columns["source"]), fields, spec.recipe.output.group).mean()
    return rows, [estimated_rows, len(ids), estimated_rows * row_bytes]


def _as_read(field: Field, column: np.ndarray | Ragged) -> Any:
    """Each row's value."""
    if not isinstance(column, Ragged):
        return column
    if field.dtype == "images":
        return [images_in(tar, field.name) for tar in to_binary(column).to_pylist()]
    if field.is_array:
        return [column.row(number) for number in range(len(column))]
    return to_texts(column) if field.dtype == "text" else to_binary(column).to_pylist()
