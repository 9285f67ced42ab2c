"""Finding the rows' blobs: each value is loaded and checked, and only what has no location is held."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from train_io.store.client import concurrently
from train_io.store.filesystems import is_local
from wdsprep.blobs.blob import BadBlobError, Blob, BlobSection, LocatedBytes, OversizedMember
from wdsprep.blobs.column import BYTES_AT_ONCE, REQUESTS_AT_ONCE
from wdsprep.images.checks import ImageSection
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.formats.files import ListedPath
from wdsprep.sources.render.blob_values import blob_values
from wdsprep.sources.render.named_files import Loaded, NamedFiles, OutsideError
from wdsprep.sources.render.templates import Template
from wdsprep.sources.render.values import are_empty, is_no_value
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import BlobColumns, InputFile

_LFS_POINTER = b"version https://git-lfs."
_FEWEST_REQUESTS = 4  # At once: for large files, and until their size is known.


class _Wanted(NamedTuple):
    """One template, and all that turns its values into blobs."""

    template: Template
    section: BlobSection
    named_files: NamedFiles


class _Request(msgspec.Struct, frozen=True):
    """For one blob."""

    row: int
    name: str  # Of what is wanted.
    value: Any


class BlobFinder:
    """For the rows of `file`, or of others in its folder. `templates` are those of blobs, by their keys."""

    def __init__(self, recipe: Recipe, source: Source, templates: Mapping[str, Template], file: InputFile) -> None:
        self._source, self._is_local = source, is_local(file.url)
        self._wanted: dict[str, _Wanted] = {}
        self._names: dict[str, str] = {}  # By key. One image is often both kept and embedded, and is found once.
        for key, template in templates.items():
            section = _section_of(recipe, key)
            self._names[key] = template.text if isinstance(section, ImageSection) else key
            self._wanted.setdefault(self._names[key], _Wanted(template, section, NamedFiles(source, file, template)))

    def in_batches(self, rows: RowBatch, needing: Sequence[int]) -> Iterator[tuple[RowBatch, BlobColumns]]:
        """All the rows with their blobs, cut so that few bytes are held. Only those in `needing` get any.

        A row whose blob cannot be used is added to `rows.faults`.
        """
        requests = self._requests(rows, needing)
        found: dict[tuple[int, str], list[Blob]] = {}  # By row and name.
        sizes: dict[tuple[int, str], int] = {}
        start = held_bytes = previous_row = 0
        for request, loaded in zip(requests, self._each_loaded(requests), strict=True):
            row, place = request.row, (request.row, request.name)
            if held_bytes >= BYTES_AT_ONCE and row > previous_row:
                yield self._batch(rows, found, start, row)
                found, start, held_bytes = {}, row, 0
            previous_row = row
            earlier_bytes = sizes.get(place, 0)
            if row not in rows.faults and (blob := self._blob_for(request, loaded, rows, earlier_bytes)):
                found.setdefault(place, []).append(blob)
                sizes[place] = earlier_bytes + blob.size
                held_bytes += len(blob.data)
        yield self._batch(rows, found, start, rows.count)

    def _batch(
        self, rows: RowBatch, found: Mapping[tuple[int, str], list[Blob]], start: int, stop: int
    ) -> tuple[RowBatch, BlobColumns]:
        blobs = {key: [found.get((row, name), []) for row in range(start, stop)] for key, name in self._names.items()}
        return rows.slice(start, stop), blobs

    def _requests(self, rows: RowBatch, needing: Sequence[int]) -> list[_Request]:
        """In the order of the rows."""
        values = {name: blob_values(each.template, each.section, rows) for name, each in self._wanted.items()}
        requests = [_Request(row, name, value) for row in needing for name in values for value in values[name][row]]
        paths = (_path_in(request.value) for request in requests if not isinstance(request.value, bytes))
        rows.names_files |= any(path and not isinstance(path, ListedPath) for path in paths)
        return requests

    def _each_loaded(self, requests: list[_Request]) -> Iterator[Loaded | BadBlobError | None]:
        """From a remote store several at once, and the fewer the larger they have been."""
        if self._is_local or not any(_path_in(request.value) for request in requests):
            yield from map(self._load, requests)
            return
        start, at_once, largest = 0, _FEWEST_REQUESTS, 1
        while start < len(requests):
            loaded = concurrently(self._load, requests[start : start + at_once], at_once)
            start += at_once
            largest = max([largest, *(len(each.data) for each in loaded if isinstance(each, Loaded))])
            at_once = min(max(BYTES_AT_ONCE // largest, _FEWEST_REQUESTS), REQUESTS_AT_ONCE)
            yield from loaded

    def _load(self, request: _Request, cancelled: threading.Event | None = None) -> Loaded | BadBlobError | None:
        """None for a value that is neither bytes nor a path. A fault is returned, so that other rows go on."""
        value = request.value
        if isinstance(value, LocatedBytes):
            return Loaded(value, value.location)
        if isinstance(value, bytes | bytearray | memoryview):
            return Loaded(bytes(value), None)
        try:
            return self._wanted[request.name].named_files.load(path, cancelled) if (path := _path_in(value)) else None
        except BadBlobError as fault:
            return fault

    def _blob_for(
        self, request: _Request, loaded: Loaded | BadBlobError | None, rows: RowBatch, earlier_bytes: int
    ) -> Blob | None:
        """`earlier_bytes` are those that its template has given for the row already."""
        template, section, _ = self._wanted[request.name]
        try:
            blob = _checked(section, request.value, loaded)
            if earlier_bytes + blob.size > limits.ROW_BYTES:
                raise BadBlobError(limits.TOO_LARGE)
            return blob
        except BadBlobError as fault:
            problem = f"the {section.noun} {template.text} {fault}"
            if isinstance(fault, OutsideError):
                stop_unless_allowed(self._source.allow, ("outside_paths", f"{rows.locate(request.row)}: {problem}"))
            if not all(are_empty(rows, [request.row])):  # Such a row is blank, and not bad.
                rows.faults[request.row] = problem
            return None


def _section_of(recipe: Recipe, key: str) -> BlobSection:
    part, _, name = key.partition(".")
    section = recipe.keep[name] if part == "keep" else ImageSection(image=recipe.blob_templates[key])
    assert isinstance(section, BlobSection)
    return section


def _path_in(value: Any) -> str | None:
    return os.fspath(value) if isinstance(value, str | os.PathLike) and os.fspath(value).strip() else None


def _checked(section: BlobSection, value: Any, loaded: Loaded | BadBlobError | None) -> Blob:
    if isinstance(loaded, BadBlobError):
        raise loaded
    if isinstance(value, OversizedMember) or (loaded and len(loaded.data) > limits.ROW_BYTES):
        raise BadBlobError(limits.TOO_LARGE)
    if loaded is None:
        if is_no_value(value) and not isinstance(value, list):  # An empty list is an array without values.
            raise BadBlobError("is missing")
        return section.from_value(value)
    try:
        if loaded.data.startswith(_LFS_POINTER):
            raise BadBlobError("is a Git LFS pointer, not the file itself. Run git lfs pull")
        return section.checked(loaded.data, loaded.location)
    except BadBlobError as fault:
        raise (BadBlobError(f"names {loaded.path}, which {fault}") if loaded.path else fault) from None
