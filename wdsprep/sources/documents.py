"""Reading a part as batches of documents."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa

from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import limits
from wdsprep.sources.formats.parts import read_rows
from wdsprep.sources.formats.tars import refuse_passed_on, unread_members
from wdsprep.sources.render.columns import absent_paths, require_columns, true_names
from wdsprep.sources.render.mapping import apply_map, load_map
from wdsprep.sources.render.rendering import render
from wdsprep.sources.render.templates import optional_paths, parse_templates, used_paths
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import Documents, Part


def read_documents(recipe: Recipe, name: str, part: Part, *, trial: bool = False) -> Iterator[Documents]:
    """The documents of one part of the source `name`, in batches. A `trial`'s batches start small.

    Under `on_error: fail`, the rows before a bad one still arrive, so a reader that stops there never meets the error.
    """
    batch_rows = limits.FIRST_TRIAL_ROWS if trial else limits.BATCH_ROWS
    convert = _Converter(recipe, name, part)
    held: list[Documents] = []
    rows_held = bytes_held = 0
    try:
        for rows in read_rows(recipe.sources[name], part, convert.needed_paths):
            start = 0
            while start < rows.count:
                piece = rows.slice(start, start + batch_rows - rows_held)
                for documents in convert(piece):
                    held.append(documents)
                    bytes_held += max(piece.nbytes, sum(texts.nbytes for texts in documents.texts.values()))
                start, rows_held = start + piece.count, rows_held + piece.count
                if rows_held == batch_rows or bytes_held >= limits.BATCH_BYTES:
                    yield _joined(held)
                    held, rows_held, bytes_held = [], 0, 0
                    batch_rows = min(2 * batch_rows, limits.BATCH_ROWS)
    except WdsprepError:
        if held:
            yield _joined(held)
        raise
    if held:
        yield _joined(held)


def _joined(pieces: list[Documents]) -> Documents:
    starts = list(accumulate((piece.count for piece in pieces), initial=0))
    locators = [piece.locate for piece in pieces]

    def locate(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return locators[index](row - starts[index])

    return Documents(
        starts[-1],
        {key: pa.concat_arrays([piece.texts[key] for piece in pieces]) for key in pieces[0].texts},
        locate,
        None if pieces[0].chats is None else [chat for piece in pieces for chat in piece.chats or []],
        sum((piece.dropped for piece in pieces), Counter()),
        [line for piece in pieces for line in piece.bad_rows],
        sum((piece.blanks for piece in pieces), Counter()),
        Counter({path: sum(piece.filled[path] for piece in pieces) for path in pieces[0].filled}),
        sum((piece.warnings for piece in pieces), Counter()),
    )


class _Converter:
    """Takes a part's rows through the map function and the templates."""

    def __init__(self, recipe: Recipe, name: str, part: Part) -> None:
        self._recipe, self._name, self._source = recipe, name, recipe.sources[name]
        named = true_names(recipe, name, part.file)
        self._templates, self._paths = parse_templates(recipe, name, named), used_paths(recipe, name, named)
        self._required_paths = self._paths.keys() - optional_paths(self._templates.values())
        self._function = load_map(self._source.map, name) if self._source.map else None
        self.needed_paths = None if self._function else list(self._paths)  # A map function gets every column.
        # The first part vouches for its file's columns, so that the verdict does not depend on the cuts.
        self._unchecked = part.file if part.start == 0 else None

    def __call__(self, rows: RowBatch) -> Iterator[Documents]:
        if self._function:
            unread = unread_members(rows, self._paths) if self._source.shards else {}
            rows = apply_map(self._function, rows)
            refuse_passed_on(rows, unread)
        if self._unchecked and rows.count > len(rows.faults) + len(rows.drop_reasons):
            if absent_paths(rows, self._paths if isinstance(rows.data, dict) else self._required_paths):
                require_columns(self._recipe, self._name, self._unchecked)
            self._unchecked = None
        documents = render(self._source, self._templates, rows)
        if rows.faults and self._source.on_error == "fail":
            if first_bad := min(rows.faults):
                yield render(self._source, self._templates, rows.slice(0, first_bad))
            raise WdsprepError(
                f"{rows.locate(first_bad)}: {rows.faults[first_bad]}.\n"
                f"To drop and count such rows, add on_error: skip to sources.{self._name}."
            )
        yield documents
