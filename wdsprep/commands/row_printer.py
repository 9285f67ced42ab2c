"""A stored row as `show`, `preview` and `report` print it: its tokens decoded, and its other fields described."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from train_io.fields.sequences import MAIN, stored_name
from train_io.format.manifest import Sequence
from wdsprep.arrays import group_starts
from wdsprep.fields import kept_kind
from wdsprep.fields.image import ImageField
from wdsprep.images.opening import has_image_extension

SpanKind = Literal["loss", "context", "padding"]
_KINDS: tuple[SpanKind, ...] = ("padding", "context", "loss")
_SHOWN_AS_SPANS = ("input_ids", "attention_mask", "loss_mask")
_BOOKKEEPING = ("document_starts", "source")  # In our own shards.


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


class RowPrinter:
    """`sequences` has the main one under "input_ids", and the kept ones. `classes` are by their fields' names."""

    def __init__(
        self,
        sequences: Mapping[str, Sequence],
        source_names: list[str],
        recipe: Mapping[str, Any],
        classes: Mapping[str, list[str]],
        tokenizer_json: str | None,
    ) -> None:
        from tokenizers import Tokenizer

        self._sequences, self._source_names, self._kept = sequences, source_names, dict(recipe.get("keep", {}))
        for name in classes.keys() & self._kept.keys():  # The recipe may have left it to the data to name them.
            self._kept[name] = {**self._kept[name], "classes": classes[name]}
        self._has_pairs = any("pair" in source for source in recipe.get("sources", {}).values())
        self._tokenizer = Tokenizer.from_str(tokenizer_json) if tokenizer_json else None

    def describe(self, row: Mapping[str, Any], key: str) -> Sample:
        spans = {name: self._spans(row, name) for name in self._sequences}
        in_spans = [stored_name(name, each) for name in self._sequences for each in _SHOWN_AS_SPANS]
        extras = self._extras(row, hidden=[*in_spans, "__key__", *(_BOOKKEEPING if self._source_names else ())])
        if self._has_pairs and "token_type_ids" in row:
            extras["token_type_ids"] = _runs_text(row["token_type_ids"][_attended(row, MAIN) > 0])
        source = self._source_names[int(row.get("source", 0))] if self._source_names else None
        edges = _document_edges(row) if MAIN in spans else []
        documents = [self._spans(row, MAIN, slice(start, end)) for start, end in pairwise(edges)]
        images = dict(self._images(row))
        return Sample(row.get("__key__", key), source, spans.pop(MAIN, []), extras, spans, images, documents)

    def _spans(self, row: Mapping[str, Any], name: str, part: slice = slice(None)) -> list[Span]:
        ids = row[name]
        learnt = row.get(
            stored_name(name, "loss_mask"), np.arange(len(ids)) >= (self._sequences[name].prompt_length or 0)
        )
        if name == MAIN and "labels" in self._kept:  # They are learnt in its place.
            learnt = np.zeros_like(learnt)
        ids, kinds = ids[part], (_attended(row, name) * (1 + learnt))[part]  # Places in _KINDS.
        return [
            Span(self._decode(ids[start:end].tolist()), end - start, _KINDS[kinds[start]])
            for start, end in pairwise(group_starts(kinds))
        ]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False) if self._tokenizer else " ".join(map(str, ids))

    def _extras(self, row: Mapping[str, Any], hidden: Collection[str]) -> dict[str, str]:
        return {name: self._described(name, value) for name, value in row.items() if name not in hidden}

    def _described(self, name: str, value: Any) -> str:
        entry = self._kept.get(name)
        return (
            ImageField.describe(value) if self._is_image(name, value) else kept_kind(entry).describe_under(entry, value)
        )

    def _is_image(self, name: str, value: Any) -> bool:
        """Bytes that were copied unread, by us or by another tool, are known only by their name."""
        is_meant = kept_kind(self._kept.get(name)).Settings.holds_images or has_image_extension(name)
        return isinstance(value, bytes) and is_meant

    def _images(self, row: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
        for name, value in row.items():
            if self._is_image(name, value):
                yield name, value
            elif isinstance(value, list):
                yield from ((f"{name}.{number}", image) for number, image in enumerate(value))


def _document_edges(row: Mapping[str, Any]) -> list[int]:
    """A packed row may begin within a document. Its padding goes with the last one."""
    length = len(row[MAIN])
    if "document_starts" not in row:
        return [0, length]
    is_start = np.unpackbits(row["document_starts"], count=length).view(bool)
    is_start &= _attended(row, MAIN) > 0
    return sorted({0, *np.flatnonzero(is_start).tolist(), length})


def _attended(row: Mapping[str, Any], sequence_name: str) -> np.ndarray:
    return row.get(stored_name(sequence_name, "attention_mask"), np.ones(len(row[sequence_name]), np.uint8))


def _runs_text(types: np.ndarray) -> str:
    return ", then ".join(f"{end - start} of type {types[start]}" for start, end in pairwise(group_starts(types)))
