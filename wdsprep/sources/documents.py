"""From a file's rows to documents."""

import functools
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from wdsprep.errors import WdsprepError
from wdsprep.images.found import FoundImage
from wdsprep.recipe.schema import Recipe
from wdsprep.sources.formats.tars import refuse_passed_on, unread_members
from wdsprep.sources.render.columns import absent_paths, require_columns
from wdsprep.sources.render.images import images_of
from wdsprep.sources.render.mapping import apply_map, load_map
from wdsprep.sources.render.rendering import render
from wdsprep.sources.render.templates import chat_columns, optional_paths, own_templates, parse_templates, used_paths
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import Documents, InputFile


class Converter:
    """Takes rows through the map function and the templates, for any file with these `true_names`.

    With images it is for one `file` alone, beside which their paths lie. With `any_text`, no row is dropped for a blank
    value or for its image.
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
        self._images = {key: self._templates.pop(key) for key in recipe.image_templates}
        if recipe.holdout or recipe.near or recipe.decontaminate:
            self._templates |= own_templates(self._templates)
        if any_text:
            self._templates = {key: replace(each, role="kept text") for key, each in self._templates.items()}
            self._images = {}
        self._file, self._chat_columns = file, chat_columns(recipe, name)
        self._function = load_map(self._source.map, name) if self._source.map else None
        self.needed_paths = None if self._function else list(self._paths)  # A map function gets every column.

    def mapped(self, rows: RowBatch) -> RowBatch:
        if self._function:
            unread = unread_members(rows, self._paths) if self._source.shards else {}
            rows = apply_map(self._function, rows)
            refuse_passed_on(rows, unread)
        return rows

    def check_columns(self, mapped: RowBatch, file: InputFile) -> bool:
        """Raise RecipeError if the file lacks a column. False if no row here is good, so later ones must tell."""
        if mapped.count <= len(mapped.faults) + len(mapped.drop_reasons):
            return False
        if absent_paths(mapped, self._paths if isinstance(mapped.data, dict) else self._required_paths):
            require_columns(self._recipe, self._name, file, self._true_names)
        return True

    def rendered(self, mapped: RowBatch) -> Documents | None:
        """None if a bad row must end the run."""
        rows = replace(mapped, faults=dict(mapped.faults))
        documents = self._render(rows)
        return None if rows.faults and self._source.on_error == "fail" else documents

    def up_to_bad_row(self, mapped: RowBatch) -> Iterator[Documents]:
        """The documents, or under `on_error: fail` those before the first bad row, and then its error."""
        documents = self._render(mapped)
        if mapped.faults and self._source.on_error == "fail":
            if first_bad := min(mapped.faults):
                yield self._render(mapped.slice(0, first_bad))
            raise WdsprepError(
                f"{mapped.locate(first_bad)}: {mapped.faults[first_bad]}.\n"
                f"To drop and count such rows, add on_error: skip to sources.{self._name}."
            )
        yield documents

    def _render(self, rows: RowBatch) -> Documents:
        find_images = functools.partial(self._find_images, rows)
        return render(self._source, self._templates, self._chat_columns, rows, find_images)

    def _find_images(self, rows: RowBatch, blank: np.ndarray) -> dict[str, list[FoundImage]]:
        found: dict[str, list[FoundImage]] = {}  # By template, since one image is often both kept and embedded.
        for template in self._images.values():
            assert self._file is not None
            if template.text not in found:
                found[template.text] = images_of(self._source, template, rows, self._file, blank)
        return {key: found[template.text] for key, template in self._images.items()}


def joined(pieces: list[Documents]) -> Documents:
    if len(pieces) == 1:
        return pieces[0]
    starts = list(accumulate((piece.count for piece in pieces), initial=0))
    return Documents(
        starts[-1],
        {key: pa.concat_arrays([piece.texts[key] for piece in pieces]) for key in pieces[0].texts},
        joined_locator([piece.locate for piece in pieces], starts),
        {key: [chat for piece in pieces for chat in piece.chats[key]] for key in pieces[0].chats},
        sum((piece.dropped for piece in pieces), Counter()),
        [line for piece in pieces for line in piece.bad_rows],
        sum((piece.blanks for piece in pieces), Counter()),
        Counter({path: sum(piece.filled[path] for piece in pieces) for path in pieces[0].filled}),
        sum((piece.findings for piece in pieces), Counter()),
        batch_ends=[start + end for start, piece in zip(starts, pieces, strict=False) for end in piece.batch_ends],
        images={key: [image for piece in pieces for image in piece.images[key]] for key in pieces[0].images},
        empty_rows=sum(piece.empty_rows for piece in pieces),
        names_files=any(piece.names_files for piece in pieces),
    )


def joined_locator(locators: Sequence[Callable[[int], str]], starts: Sequence[int]) -> Callable[[int], str]:
    """For the rows of several pieces, which start at `starts`."""

    def locate(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return locators[index](row - starts[index])

    return locate
