"""`wdsprep show`: stored rows, decoded."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np

from train_io.dataset import Dataset
from train_io.errors import NotFoundError
from train_io.format.layout import row_key
from train_io.format.manifest import TOKENIZER_NAME, Manifest, Sequence, read_manifest
from train_io.storage import Store
from wdsprep.errors import RecipeError, WdsprepError

Kind = Literal["loss", "context", "padding"]
Decode = Callable[[list[int]], str]
_KINDS: tuple[Kind, ...] = ("padding", "context", "loss")
_PER_TOKEN = ("input_ids", "attention_mask", "loss_mask", "document_starts", "source", "__key__")


@dataclass(frozen=True)
class Span:
    """Neighbouring tokens that are learnt ("loss"), only attended to ("context"), or neither ("padding")."""

    text: str
    tokens: int
    kind: Kind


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
    named = re.fullmatch(r"(?:(\w+)_)?(\d{1,18})", str(key))
    split = (named and named[1]) or split or manifest.shardlist[0].split
    if key is not None and (
        not named or split not in manifest.splits or int(named[2]) >= manifest.splits[split].samples
    ):
        sizes = ", ".join(f"{name} has {split.samples:,} rows" for name, split in manifest.splits.items())
        hint = "a row's number" if manifest.foreign else f"a row's number, or a key such as {row_key('train', 0)}"
        raise (WdsprepError if named else RecipeError)(f"{store} has no row {key}: {sizes}. Give {hint}.")
    dataset, decode = Dataset(url, split, storage_options), _stored_decoder(store, manifest)
    numbers = [int(named[2])] if named else range(min(count, len(dataset)))
    return [
        describe_row(dataset.row(number), row_key(split, number), manifest.source_names, manifest.sequence, decode)
        for number in numbers
    ]


def decoder(tokenizer_json: str | None) -> Decode:
    if tokenizer_json is None:
        return lambda ids: " ".join(map(str, ids))
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)


def _stored_decoder(store: Store, manifest: Manifest) -> Decode:
    try:
        return decoder(store.read(TOKENIZER_NAME).decode() if manifest.tokenizer else None)
    except NotFoundError:
        return decoder(None)


def describe_row(
    row: Mapping[str, Any], key: str, source_names: list[str], sequence: Sequence | None, decode: Decode
) -> Sample:
    if sequence is None:  # Another tool's shards.
        return Sample(row["__key__"], None, [], {name: _text(row[name]) for name in row if name != "__key__"})
    ids = row["input_ids"]
    attended = row.get("attention_mask", np.ones(len(ids), np.uint8))
    learnt = row.get("loss_mask", np.arange(len(ids)) >= (sequence.prompt_length or 0))
    spans = []
    for kind, tokens in groupby(zip(attended * (1 + learnt), ids.tolist(), strict=True), key=lambda pair: pair[0]):
        run = [id_ for _, id_ in tokens]
        spans.append(Span(decode(run), len(run), _KINDS[kind]))
    extras = {name: _text(value) for name, value in row.items() if name not in _PER_TOKEN}
    return Sample(key, source_names[int(row.get("source", 0))], spans, extras)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()[:2000]
        except UnicodeDecodeError:
            return f"{len(value):,} bytes"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"{value.dtype}{list(value.shape)} {np.array2string(value, threshold=6, precision=3)}"
    return str(value)
