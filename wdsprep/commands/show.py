"""`wdsprep show`: stored rows, decoded."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from train_io.dataset import Dataset
from train_io.errors import NotFoundError
from train_io.format.layout import row_key
from train_io.format.manifest import TOKENIZER_NAME, Manifest, Sequence, read_manifest
from train_io.storage import Store
from wdsprep.arrays import group_starts
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.fields import kept_kind

SpanKind = Literal["loss", "context", "padding"]
_KINDS: tuple[SpanKind, ...] = ("padding", "context", "loss")
_PER_TOKEN = ("input_ids", "attention_mask", "loss_mask", "document_starts", "source", "__key__")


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

    def __str__(self) -> str:
        lines = [f"{self.key}  from {self.source}" if self.source else self.key]
        for span in self.spans:
            text = "" if span.kind == "padding" else span.text.replace("\n", "\n" + " " * 18)
            lines.append(f"  {span.kind:7} {span.tokens:6}  {text}".rstrip())
        return "\n".join(lines + [f"  {name}: {text}" for name, text in self.extras.items()])


def show(
    url: str | os.PathLike[str],
    key: str | int | None = None,
    *,
    split: str | None = None,
    count: int = 3,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Sample]:
    """The row with that key or number; without one, the first `count` rows of a split, by default train."""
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
    printer = RowPrinter(manifest.sequence, manifest.source_names, manifest.recipe, _stored_tokenizer(store, manifest))
    numbers = range(min(count, rows)) if number is None else [number]
    return [printer.describe(dataset.row(number), row_key(split, number)) for number in numbers]


def _parse_key(key: str) -> tuple[str | None, int | None]:
    found = re.fullmatch(r"(?:(?P<split>\w+)_)?(?P<number>\d{1,18})", key)
    return (found["split"], int(found["number"])) if found else (None, None)


def _stored_tokenizer(store: Store, manifest: Manifest) -> str | None:
    try:
        return store.read(TOKENIZER_NAME).decode() if manifest.tokenizer else None
    except NotFoundError:
        return None


class RowPrinter:
    def __init__(
        self, sequence: Sequence | None, source_names: list[str], recipe: Mapping[str, Any], tokenizer_json: str | None
    ) -> None:
        from tokenizers import Tokenizer

        self._sequence, self._source_names, self._kept = sequence, source_names, recipe.get("keep", {})
        self._tokenizer = Tokenizer.from_str(tokenizer_json) if tokenizer_json else None

    def describe(self, row: Mapping[str, Any], key: str) -> Sample:
        if self._sequence is None:  # Another tool's shards.
            return Sample(row["__key__"], None, [], self._extras(row, hidden=["__key__"]))
        ids = row["input_ids"]
        attended = row.get("attention_mask", np.ones(len(ids), np.uint8))
        learnt = row.get("loss_mask", np.arange(len(ids)) >= (self._sequence.prompt_length or 0))
        kinds = attended * (1 + learnt)  # Places in _KINDS.
        spans = [
            Span(self._decode(ids[start:end].tolist()), end - start, _KINDS[kinds[start]])
            for start, end in pairwise(group_starts(kinds))
        ]
        return Sample(key, self._source_names[int(row.get("source", 0))], spans, self._extras(row, _PER_TOKEN))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False) if self._tokenizer else " ".join(map(str, ids))

    def _extras(self, row: Mapping[str, Any], hidden: Collection[str]) -> dict[str, str]:
        return {name: kept_kind(self._kept.get(name)).describe(row[name]) for name in row if name not in hidden}
