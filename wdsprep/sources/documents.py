"""From parts of files to batches of documents, through the map function and the templates.

Each call of Arrow, NumPy or a tokenizer costs as much as a small file's rows do. So neighbouring rows are joined up to
the size of a batch, whichever files they are from. The batches follow from the parts alone.
"""

import functools
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import limits
from wdsprep.sources.formats.parts import read_rows
from wdsprep.sources.render.blobs import BlobFinder
from wdsprep.sources.render.columns import absent_paths, require_columns, true_names
from wdsprep.sources.render.mapping import apply_map, load_map
from wdsprep.sources.render.named_files import folder_of
from wdsprep.sources.render.rendering import Rendering
from wdsprep.sources.render.templates import (
    chat_columns,
    marked_paths,
    optional_paths,
    own_templates,
    parse_templates,
    reader_paths,
    used_paths,
)
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import BlobColumns, Documents, InputFile, Part
from wdsprep.storage.folder import Folder


def read_documents(
    recipe: Recipe,
    name: str,
    *parts: Part,
    scratch: Folder | None = None,
    trial: bool = False,
    any_text: bool = False,
) -> Iterator[Documents]:
    """The documents of some parts of the source `name`, a batch at a time. A `trial`'s batches start small.

    `scratch` holds the parts that were cut from their file. `any_text` is as for `Converter`.
    Under `on_error: fail`, the rows before a bad one still arrive, so a reader that stops there never meets the error.
    """
    batcher = _Batcher(recipe, name, scratch, trial, any_text)
    try:
        for part in parts:
            yield from batcher.add(part)
    except WdsprepError:
        yield from batcher.finish_batch()
        raise
    yield from batcher.finish_batch()


class FatalRowError(WdsprepError):
    """A bad row under `on_error: fail`. Unlike a fault of the store, it comes at the same place in every run."""


class Converter:
    """Takes rows through the map function and the templates, for any file with these `true_names`.

    With blobs it is for `file` alone, beside which their paths lie. With `any_text`, no row is dropped for a blank
    value or for a blob.
    """

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        true_names: Collection[str],
        file: InputFile | None = None,
        *,
        any_text: bool = False,
    ) -> None:
        self._recipe, self._name, self._source, self._true_names = recipe, name, recipe.sources[name], true_names
        self._templates, self._paths = parse_templates(recipe, name, true_names), used_paths(recipe, name, true_names)
        self._required_paths = self._paths.keys() - optional_paths(self._templates.values())
        blob_templates = {key: self._templates[key] for key in recipe.blob_templates}
        self._finder = BlobFinder(recipe, self._source, blob_templates, file) if file and not any_text else None
        if recipe.holdout or recipe.near or recipe.decontaminate:
            self._templates |= own_templates(self._templates)
        if any_text:
            texts = {key: each for key, each in self._templates.items() if key not in blob_templates}
            self._templates = {key: replace(each, role="kept text") for key, each in texts.items()}
        self._chat_columns = chat_columns(recipe, name)
        self._function = load_map(self._source.map, name) if self._source.map else None
        self.needed_paths = reader_paths(recipe, name, true_names)

    def mapped(self, rows: RowBatch) -> RowBatch:
        """The first of them, or all."""
        return apply_map(self._function, rows) if self._function else rows

    def check_columns(self, mapped: RowBatch, file: InputFile) -> bool:
        """Raise RecipeError if the file lacks a column. False if no row here is good, so later ones must tell."""
        if mapped.count <= len(mapped.faults) + len(mapped.drop_reasons):
            return False
        if absent_paths(mapped, self._paths if isinstance(mapped.data, dict) else self._required_paths):
            require_columns(self._recipe, self._name, file, self._true_names)
        return True

    def up_to_bad_row(self, mapped: RowBatch) -> Iterator[Documents]:
        """The documents, or under `on_error: fail` those before the first bad row, and then its error."""
        for rows, blobs in self._with_blobs(mapped):
            documents = self._rendering(rows).documents(blobs)
            if rows.faults and self._source.on_error == "fail":
                if first_bad := min(rows.faults):
                    earlier_blobs = {key: column[:first_bad] for key, column in blobs.items()}
                    yield self._rendering(rows.slice(0, first_bad)).documents(earlier_blobs)
                raise FatalRowError(
                    f"{rows.locate(first_bad)}: {rows.faults[first_bad]}.\n"
                    f"To drop and count such rows, add on_error: skip to sources.{self._name}."
                )
            yield documents

    def _with_blobs(self, rows: RowBatch) -> Iterable[tuple[RowBatch, BlobColumns]]:
        if self._finder is None:
            return [(rows, {})]
        return self._finder.in_batches(rows, self._rendering(rows).usable_rows())

    def _rendering(self, rows: RowBatch) -> Rendering:
        return Rendering(self._source, self._templates, self._chat_columns, rows)


class _Batcher:
    """Holds mapped rows until they fill a batch, or the next ones have other columns."""

    def __init__(self, recipe: Recipe, name: str, scratch: Folder | None, trial: bool, any_text: bool) -> None:
        self._recipe, self._name, self._source, self._scratch = recipe, name, recipe.sources[name], scratch
        self._new_converter = functools.lru_cache(1)(functools.partial(Converter, recipe, name, any_text=any_text))
        self._has_marks = bool(marked_paths(recipe, name))
        # A trial may run before the workers fork, when Arrow must start no thread. A chat's other columns matter too.
        self._may_use_arrow = not trial and not self._source.messages
        # A map can make rows of any size, and a short line can name a large file.
        self._most_bytes = limits.MAP_BATCH_BYTES if self._source.map else limits.BATCH_BYTES
        self._full_rows = limits.BLOB_BATCH_ROWS if recipe.blob_templates else limits.BATCH_ROWS
        self._most_rows = min(limits.FIRST_TRIAL_ROWS, self._full_rows) if trial else self._full_rows
        self._paths_start_at: InputFile | None = None
        self._held: list[RowBatch] = []
        self._held_rows = self._held_bytes = 0
        self._held_kind: tuple[Converter, object]  # Their converter and their columns.

    def add(self, part: Part) -> Iterator[Documents]:
        """Yields the batches that the part's rows complete."""
        converter = self._converter_for(part)
        # The first part vouches for its file's columns, so that the verdict does not depend on the cuts.
        has_columns = not part.starts_file
        for rows in read_rows(self._source, part, converter.needed_paths, self._scratch, self._may_use_arrow):
            start = 0
            while start < rows.count:
                mapped = converter.mapped(rows.slice(start, start + self._most_rows - self._held_rows))
                start += mapped.count
                has_columns = has_columns or converter.check_columns(mapped, part.file)
                yield from self._hold(converter, mapped)

    def _converter_for(self, part: Part) -> Converter:
        named = part.true_names
        if named is None:
            named = tuple(true_names(self._recipe, self._name, part.file)) if self._has_marks else ()
        if self._source.blob_templates and not self._shares_folder(part.file):
            self._paths_start_at = part.file
        return self._new_converter(named, self._paths_start_at)

    def _shares_folder(self, file: InputFile) -> bool:
        """Where each file is one row, those of a folder must share a converter to make up a batch."""
        previous = self._paths_start_at
        return self._source.format == "file" and previous is not None and folder_of(previous) == folder_of(file)

    def _hold(self, converter: Converter, rows: RowBatch) -> Iterator[Documents]:
        kind = converter, _columns_of(rows)
        if self._held and kind != self._held_kind:
            yield from self.finish_batch()
        self._held_kind = kind
        self._held.append(rows)
        self._held_rows += rows.count
        self._held_bytes += rows.nbytes
        if self._held_rows >= self._most_rows or self._held_bytes >= self._most_bytes:
            yield from self.finish_batch()

    def finish_batch(self) -> Iterator[Documents]:
        if not self._held:
            return
        held, (converter, _) = self._held, self._held_kind
        self._held, self._held_rows, self._held_bytes = [], 0, 0
        self._most_rows = min(2 * self._most_rows, self._full_rows)
        with suppress(pa.ArrowException):  # As when the files' dictionaries are too many for one index type.
            held = [_joined(held)]
        for rows in held:
            yield from converter.up_to_bad_row(rows)


def _columns_of(rows: RowBatch) -> tuple[bool, list[tuple[str, pa.DataType]]] | None:
    if isinstance(rows.data, list):
        return None
    return rows.has_unread_columns, [(name, column.type) for name, column in rows.data.items()]


def _joined(batches: list[RowBatch]) -> RowBatch:
    """They must have the same columns."""
    first = batches[0]
    if len(batches) == 1:
        return first
    starts = list(accumulate((rows.count for rows in batches), initial=0))
    all_data: list[Any] = [rows.data for rows in batches]
    if isinstance(first.data, dict):
        data: Any = {name: pa.concat_arrays([columns[name] for columns in all_data]) for name in first.data}
    else:
        data = list(chain.from_iterable(all_data))
    locate = functools.partial(_locate_among, [rows.locate for rows in batches], starts)
    joined = RowBatch(data, starts[-1], locate, has_unread_columns=first.has_unread_columns)
    joined.empty_before_map = None if first.empty_before_map is None else set()
    for start, rows in zip(starts, batches, strict=False):
        joined.faults.update((start + row, fault) for row, fault in rows.faults.items())
        joined.drop_reasons.update((start + row, reason) for row, reason in rows.drop_reasons.items())
        if joined.empty_before_map is not None:
            joined.empty_before_map.update(start + row for row in rows.empty_before_map or ())
    return joined


def _locate_among(locators: Sequence[Callable[[int], str]], starts: Sequence[int], row: int) -> str:
    index = bisect_right(starts, row) - 1
    return locators[index](row - starts[index])
