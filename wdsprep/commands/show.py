"""`wdsprep show`: stored rows, decoded."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from train_io.dataset import Dataset
from train_io.errors import NotFoundError
from train_io.fields.sequences import stored_name
from train_io.format.layout import row_key
from train_io.format.manifest import TOKENIZER_NAME, Manifest, Sequence, read_manifest
from train_io.store.files import Store
from wdsprep.arrays import group_starts
from wdsprep.commands.checkpoints import find_states, next_step
from wdsprep.console import warn
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.fields import kept_kind

Url = str | os.PathLike[str]
SpanKind = Literal["loss", "context", "padding"]
_KINDS: tuple[SpanKind, ...] = ("padding", "context", "loss")
_SHOWN_AS_SPANS = ("input_ids", "attention_mask", "loss_mask")
_BOOKKEEPING = ("document_starts", "source", "__key__")


@dataclass(frozen=True)
class Span:
    """Neighbouring tokens that are learnt ("loss"), only attended to ("context"), or neither ("padding")."""

    text: str
    tokens: int
    kind: SpanKind


@dataclass(frozen=True)
class Sample:
    key: str
    source: str | None
    spans: list[Span]
    extras: dict[str, str]  # The other fields, described.
    kept_spans: dict[str, list[Span]] = field(default_factory=dict)  # For each kept sequence.
    images: dict[str, bytes] = field(default_factory=dict)  # As they are stored. `extras` describes them too.
    documents: list[list[Span]] = field(default_factory=list)  # `spans`, cut where documents start.
    step_place: str | None = None  # For a row that follows a state: where it comes, and from which dataset.

    def __str__(self) -> str:
        lines = [f"{self.key}  from {self.source}" if self.source else self.key]
        if self.step_place:
            lines = [f"{self.step_place}  {lines[0]}"]
        if self.step_place and len(self.documents) > 1:
            for number, spans in enumerate(self.documents, 1):
                lines += [f"  document {number} of {len(self.documents)}:", *map(_span_line, spans)]
        else:
            lines += map(_span_line, self.spans)
        for name, spans in self.kept_spans.items():
            lines += [f"  {name}:", *map(_span_line, spans)]
        return "\n".join(lines + [f"  {name}: {text}" for name, text in self.extras.items()])


def _span_line(span: Span) -> str:
    text = "" if span.kind == "padding" else span.text.replace("\n", "\n" + " " * 18)
    return f"  {span.kind:7} {span.tokens:6}  {text}".rstrip()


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
    datasets = [Dataset(each, split or "train", storage_options, patience=None) for each in urls]
    printers = {dataset: _printer_of(dataset) for dataset in datasets}
    step, samples = next_step(datasets, found, count), []
    if step.assumed_batch:
        warn(
            f"the state ends an epoch with a global batch of {step.assumed_batch:,}. If the run has changed that or "
            "shuffle_buffer since, the next epoch has other rows than these: load the state into the run's Loader, "
            "call set_epoch(loader.epoch), and show its state_dict()."
        )
    for dataset, number, epoch, position in step.rows:
        sample = printers[dataset].describe(dataset.row(number), row_key(dataset.split, number))
        place = f"epoch {epoch}, position {position}:" + (f"  {dataset.store}" if len(datasets) > 1 else "")
        samples.append(replace(sample, step_place=place))
    return samples


def _stored_rows(
    url: Url, key: str | int | None, split: str | None, count: int, storage_options: Mapping[str, Any] | None
) -> list[Sample]:
    store = Store(url, storage_options)
    manifest = read_manifest(store)
    named_split, number = (None, None) if key is None else _parse_key(str(key))
    split = named_split or split or manifest.shardlist[0].split
    rows = manifest.splits[split].samples if split in manifest.splits else 0
    if key is not None and (number is None or number >= rows):
        sizes = ", ".join(f"{name} has {split.samples:,} rows" for name, split in manifest.splits.items())
        hint = "a row's number" if manifest.foreign else f"a row's number, or a key such as {row_key('train', 0)}"
        raise (RecipeError if number is None else WdsprepError)(f"{store} has no row {key}: {sizes}. Give {hint}.")
    dataset = Dataset(url, split, storage_options, patience=store.client.patience)
    printer = _printer_of(dataset)
    numbers = range(min(count, rows)) if number is None else [number]
    return [printer.describe(dataset.row(number), row_key(split, number)) for number in numbers]


def _parse_key(key: str) -> tuple[str | None, int | None]:
    found = re.fullmatch(r"(?:(?P<split>\w+)_)?(?P<number>\d{1,18})", key)
    return (found["split"], int(found["number"])) if found else (None, None)


def _printer_of(dataset: Dataset) -> "RowPrinter":
    manifest = dataset.manifest
    sequences = ({"input_ids": manifest.sequence} if manifest.sequence else {}) | manifest.kept_sequences
    return RowPrinter(sequences, manifest.source_names, manifest.recipe, _stored_tokenizer(dataset.store, manifest))


def _stored_tokenizer(store: Store, manifest: Manifest) -> str | None:
    try:
        return store.read(TOKENIZER_NAME).decode() if manifest.tokenizer else None
    except NotFoundError:
        return None


class RowPrinter:
    """`sequences` has the main one under "input_ids", and the kept ones. Another tool's shards have none."""

    def __init__(
        self,
        sequences: Mapping[str, Sequence],
        source_names: list[str],
        recipe: Mapping[str, Any],
        tokenizer_json: str | None,
    ) -> None:
        from tokenizers import Tokenizer

        self._sequences, self._source_names, self._kept = sequences, source_names, recipe.get("keep", {})
        self._has_pairs = any("pair" in source for source in recipe.get("sources", {}).values())
        self._tokenizer = Tokenizer.from_str(tokenizer_json) if tokenizer_json else None

    def describe(self, row: Mapping[str, Any], key: str) -> Sample:
        if not self._sequences:
            return Sample(row["__key__"], None, [], self._extras(row, hidden=["__key__"]))
        spans = {name: self._spans(row, name) for name in self._sequences}
        in_spans = [stored_name(name, each) for name in self._sequences for each in _SHOWN_AS_SPANS]
        extras = self._extras(row, hidden=[*in_spans, *_BOOKKEEPING])
        if self._has_pairs and "token_type_ids" in row:
            extras["token_type_ids"] = _runs_text(row["token_type_ids"][_attended(row, "input_ids") > 0])
        images = {name: value for name, value in row.items() if isinstance(value, bytes)}
        source = self._source_names[int(row.get("source", 0))] if self._source_names else None
        documents = [self._spans(row, "input_ids", slice(*edges)) for edges in pairwise(_document_edges(row))]
        return Sample(key, source, spans.pop("input_ids"), extras, spans, images, documents)

    def _spans(self, row: Mapping[str, Any], name: str, part: slice = slice(None)) -> list[Span]:
        ids = row[name]
        learnt = row.get(
            stored_name(name, "loss_mask"), np.arange(len(ids)) >= (self._sequences[name].prompt_length or 0)
        )
        if name == "input_ids" and "labels" in self._kept:  # They are learnt in its place.
            learnt = np.zeros_like(learnt)
        ids, kinds = ids[part], (_attended(row, name) * (1 + learnt))[part]  # Places in _KINDS.
        return [
            Span(self._decode(ids[start:end].tolist()), end - start, _KINDS[kinds[start]])
            for start, end in pairwise(group_starts(kinds))
        ]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False) if self._tokenizer else " ".join(map(str, ids))

    def _extras(self, row: Mapping[str, Any], hidden: Collection[str]) -> dict[str, str]:
        entries = {name: self._kept.get(name) for name in row if name not in hidden}
        return {name: kept_kind(entry).describe_under(entry, row[name]) for name, entry in entries.items()}


def _document_edges(row: Mapping[str, Any]) -> list[int]:
    """A packed row may begin within a document. Its padding goes with the last one."""
    length = len(row["input_ids"])
    if "document_starts" not in row:
        return [0, length]
    is_start = np.unpackbits(row["document_starts"], count=length).view(bool)
    is_start &= _attended(row, "input_ids") > 0
    return sorted({0, *np.flatnonzero(is_start).tolist(), length})


def _attended(row: Mapping[str, Any], sequence_name: str) -> np.ndarray:
    return row.get(stored_name(sequence_name, "attention_mask"), np.ones(len(row[sequence_name]), np.uint8))


def _runs_text(types: np.ndarray) -> str:
    return ", then ".join(f"{end - start} of type {types[start]}" for start, end in pairwise(group_starts(types)))
