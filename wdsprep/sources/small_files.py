"""Rendering many small files at once, since each call of Arrow and NumPy costs as much as a small file's rows do."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from wdsprep.arrays import from_arrow
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Recipe, Source
from wdsprep.sources import limits
from wdsprep.sources.documents import Converter, joined_locator
from wdsprep.sources.formats.parts import read_rows
from wdsprep.sources.render.columns import true_names
from wdsprep.sources.render.templates import marked_paths
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import Documents, Part

_MOST_BYTES_BESIDE_A_TEXT = 17  # In an Arrow array: two offsets, and a byte that says whether it is null.


def with_small_files_read(recipe: Recipe, name: str, parts: Sequence[Part]) -> Iterator[Documents | Part]:
    """In order: the documents of neighbouring small files, each file a batch; and the parts that must be read alone.

    Those include files with errors, which reading them alone raises in their turn.
    """
    converter_for = functools.cache(functools.partial(Converter, recipe, name))
    has_marks, bundle = bool(marked_paths(recipe, name)), _Bundle()
    may_grow = recipe.sources[name].map or recipe.image_templates  # Then a small file's rows can be of any size.
    may_bundle = len(parts) > 1 and not may_grow
    for part in parts:
        blocks = None
        if may_bundle and part.size == part.file.size <= limits.SMALL_FILE_BYTES:
            with suppress(WdsprepError):
                converter = converter_for(tuple(true_names(recipe, name, part.file)) if has_marks else ())
                blocks = _mapped_rows(recipe.sources[name], part, converter)
        if blocks is None:
            yield from bundle.documents_or_parts()
            bundle = _Bundle()
            yield part
        elif blocks:
            if not bundle.has_room_for(converter, blocks[0]):
                yield from bundle.documents_or_parts()
                bundle = _Bundle()
            bundle.add(part, converter, blocks)
    yield from bundle.documents_or_parts()


def _mapped_rows(source: Source, part: Part, converter: Converter) -> list[RowBatch] | None:
    """None if they may be more than one batch, or are of kinds that cannot be joined."""
    blocks, count, nbytes = [], 0, 0
    for rows in read_rows(source, part, converter.needed_paths):
        count, nbytes = count + rows.count, nbytes + rows.nbytes
        if count > limits.BATCH_ROWS or nbytes > limits.BATCH_BYTES // 2:
            return None
        if rows.count:
            blocks.append(rows)
    blocks = list(map(converter.mapped, blocks))
    for rows in blocks:
        if converter.check_columns(rows, part.file):
            break
    return blocks if all(_layout(rows) == _layout(blocks[0]) for rows in blocks[1:]) else None


def _layout(rows: RowBatch) -> tuple[bool, list[tuple[str, pa.DataType]]] | None:
    if isinstance(rows.data, list):
        return None
    return rows.has_unread_columns, [(name, column.type) for name, column in rows.data.items()]


class _Bundle:
    """The mapped rows of files that have the same columns and the same reading of the templates."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._blocks: list[RowBatch] = []
        self._row_edges, self._byte_edges = [0], [0]  # Where each file starts, and the last one ends.

    def has_room_for(self, converter: Converter, rows: RowBatch) -> bool:
        if not self._parts:
            return True
        is_full = self._row_edges[-1] >= limits.BATCH_ROWS or self._byte_edges[-1] >= limits.BATCH_BYTES
        return not is_full and converter is self._converter and _layout(rows) == self._layout

    def add(self, part: Part, converter: Converter, blocks: list[RowBatch]) -> None:
        if not self._parts:
            self._converter, self._layout = converter, _layout(blocks[0])
        self._parts.append(part)
        self._blocks += blocks
        self._row_edges.append(self._row_edges[-1] + sum(rows.count for rows in blocks))
        self._byte_edges.append(self._byte_edges[-1] + sum(rows.nbytes for rows in blocks))

    def documents_or_parts(self) -> Sequence[Documents | Part]:
        if not self._parts:
            return []
        try:
            documents = self._converter.rendered(_joined_rows(self._blocks))
        except pa.ArrowException:  # As when the files' dictionaries are too many for one index type.
            documents = None
        if documents is None:
            return self._parts
        assert documents.kept_rows is not None
        edges = np.searchsorted(documents.kept_rows, self._row_edges)
        documents.batch_ends = edges[1:].tolist()
        return [documents] if self._are_single_batches(documents, edges) else self._parts

    def _are_single_batches(self, documents: Documents, edges: np.ndarray) -> bool:
        """False if a file's texts may have filled a batch before its end."""
        most_bytes, row_counts = np.diff(self._byte_edges), np.diff(self._row_edges)
        for texts in documents.texts.values():
            most_bytes += np.diff(from_arrow(texts).offsets[edges]) + _MOST_BYTES_BESIDE_A_TEXT * row_counts
        return bool((most_bytes < limits.BATCH_BYTES).all())


def _joined_rows(blocks: list[RowBatch]) -> RowBatch:
    starts, first = list(accumulate((rows.count for rows in blocks), initial=0)), blocks[0].data
    parts: list[Any] = [rows.data for rows in blocks]
    if isinstance(first, dict):
        data: Any = {name: pa.concat_arrays([columns[name] for columns in parts]) for name in first}
    else:
        data = list(chain.from_iterable(parts))
    joined = RowBatch(data, starts[-1], joined_locator([rows.locate for rows in blocks], starts))
    joined.has_unread_columns = blocks[0].has_unread_columns
    for start, rows in zip(starts, blocks, strict=False):
        joined.faults.update((start + row, fault) for row, fault in rows.faults.items())
        joined.drop_reasons.update((start + row, reason) for row, reason in rows.drop_reasons.items())
    return joined
