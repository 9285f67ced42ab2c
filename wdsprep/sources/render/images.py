"""A row's image: the bytes in a member or a column, or the file that a path names."""

import functools
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from train_io.errors import NotFoundError, redact
from train_io.store.client import concurrently
from train_io.store.files import read_range
from train_io.store.filesystems import is_local, is_web, real_url, store_of
from wdsprep.images.column import BYTES_AT_ONCE, REQUESTS_AT_ONCE
from wdsprep.images.found import NO_IMAGE, BadImageError, FoundImage, LocatedBytes, Location
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.schema import Source
from wdsprep.sources import limits, side_files
from wdsprep.sources.column_paths import MISSING, to_python, values_of
from wdsprep.sources.find.access import explaining_stores, location_in
from wdsprep.sources.render.templates import Template
from wdsprep.sources.render.values import filled_in, texts_of
from wdsprep.sources.rows import RowBatch, excerpt
from wdsprep.sources.types import InputFile

_LONGEST_PATH = 1024
_FEWEST_REQUESTS = 4  # At once: for large images, and until their size is known.


class _OutsideError(BadImageError):
    """It is no bad row: skipping those would make the stored rows depend on `allow`."""


def images_of(
    source: Source, template: Template, rows: RowBatch, file: InputFile, blank: np.ndarray
) -> list[FoundImage]:
    """Each row's checked image. Rows that have none are added to `rows.faults`, unless they are `blank` or lost."""
    values, beside = _values(template, rows), _Beside(source, file, template)
    wanted = [row for row in np.flatnonzero(~blank).tolist() if row not in rows.faults and row not in rows.drop_reasons]
    rows.names_files |= any(_path_in(values[row]) for row in wanted)
    images = [NO_IMAGE] * rows.count
    for row, loaded in zip(wanted, _each_loaded([values[row] for row in wanted], beside, file), strict=True):
        if isinstance(loaded, _OutsideError):
            stop_unless_allowed(
                source.allow, ("outside_paths", f"{rows.locate(row)}: the image {template.text} {loaded}")
            )
        try:
            images[row] = _checked(loaded)
        except BadImageError as fault:
            rows.faults[row] = f"the image {template.text} {fault}"
    return images


def _each_loaded(values: list[Any], beside: "_Beside", file: InputFile) -> Iterator["_Loaded | BadImageError"]:
    """From a remote store several at once, and the fewer the larger they have been."""

    def load(value: Any, cancelled: threading.Event | None = None) -> _Loaded | BadImageError:
        try:
            return _load(value, beside, cancelled)
        except BadImageError as fault:
            return fault

    if is_local(file.url) or all(isinstance(value, bytes) for value in values):
        yield from map(load, values)
        return
    start, at_once, largest = 0, _FEWEST_REQUESTS, 1
    while start < len(values):
        loaded = concurrently(load, values[start : start + at_once], at_once)
        start += at_once
        largest = max([largest, *(len(each.data) for each in loaded if isinstance(each, _Loaded))])
        at_once = min(max(BYTES_AT_ONCE // largest, _FEWEST_REQUESTS), REQUESTS_AT_ONCE)
        yield from loaded


def _values(template: Template, rows: RowBatch) -> list[Any]:
    if template.literals == ("", ""):
        values = values_of(rows, template.paths[0])
        return to_python(values, rows) if isinstance(values, pa.Array) else values
    texts = {path: texts_of(rows, path, objects=False) for path in template.paths}
    return filled_in(template, texts, rows.count).to_pylist()


class _Loaded(NamedTuple):
    data: bytes
    location: Location | None
    path: str | None = None  # Where the row named a file.


def _load(value: Any, beside: "_Beside", cancelled: threading.Event | None) -> _Loaded:
    if isinstance(value, LocatedBytes) and value.location:
        return _Loaded(value, value.location)
    if path := _path_in(value):
        return beside.load(path, cancelled)
    value = _unwrapped(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _Loaded(bytes(value), None)
    if value is None or value is MISSING or isinstance(value, str):
        raise BadImageError("is missing")
    raise BadImageError(f"is of the type {type(value).__name__}. Give the bytes of an image file, or its path")


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # As the datasets library stores one.
        return value.get("path") if value.get("bytes") is None else value["bytes"]
    return value


def _path_in(value: Any) -> str | None:
    value = _unwrapped(value)
    return os.fspath(value) if isinstance(value, str | os.PathLike) and os.fspath(value).strip() else None


def _checked(loaded: _Loaded | BadImageError) -> FoundImage:
    if isinstance(loaded, BadImageError):
        raise loaded
    try:
        if len(loaded.data) > limits.ROW_BYTES:
            raise BadImageError(f"is larger than the limit of {limits.ROW_BYTES // 10**6} MB")
        return FoundImage.checked(loaded.data, loaded.location)
    except BadImageError as fault:
        raise (BadImageError(f"names {loaded.path}, which {fault}") if loaded.path else fault) from None


class _Beside:
    """The files that a data file may name: those in or below its folder, or the one that the template starts with.

    Downloaded data could otherwise put any image that the user can read into the shards.
    """

    def __init__(self, source: Source, file: InputFile, template: Template) -> None:
        self._source, self._file = source, file
        self._folder = (file.url.partition("?")[0] if is_web(file.url) else file.url).rpartition("/")[0]
        self._store, self._start = store_of(self._folder), template.literals[0]

    @functools.cached_property
    def _open_folders(self) -> tuple[str, ...]:
        # In the Hugging Face cache, the data file and its images are links into one folder.
        folders = [self._folder, real_url(self._file.url).rpartition("/")[0]]
        start = self._start.replace("\\", "/")
        if start.startswith(("/", "../")) or "://" in start:  # A folder within could be a link that the data brought.
            folders.append(self._url_of(start[: start.rfind("/") + 1]))
        return tuple(f"{real_url(folder or '/').rstrip('/')}/" for folder in folders)

    def load(self, path: str, cancelled: threading.Event | None) -> _Loaded:
        if len(path) > _LONGEST_PATH:
            raise BadImageError(f"is {excerpt(path)}, which is no path. For base64, have a map function decode it")
        url = self._url_of(path)
        if "outside_paths" not in self._source.allow and not f"{real_url(url)}/".startswith(self._open_folders):
            raise _OutsideError(
                f"is {excerpt(path)}, which leads to {redact(real_url(url))}, outside the folder of its data file. "
                "Check that you trust the data."
            )
        if (data := self._read(url, cancelled)) is None:
            raise BadImageError(f"names {redact(url)}, which does not exist")
        return _Loaded(data, location_in(replace(self._file, url=url), 0), redact(url))

    def _url_of(self, path: str) -> str:
        folder, store = self._folder, self._store
        path = path if store else path.removeprefix("file://")
        if "\\" in path and (store or not os.path.lexists(posixpath.join(folder, path))):  # It was written on Windows.
            path = path.replace("\\", "/")
        if "://" in path and not (store and path.startswith(f"{store}/")):
            raise BadImageError(f"is the URL {excerpt(redact(path))}. Download such images first, with img2dataset")
        if "\0" in path or (store and "::" in path):
            raise BadImageError(f"is {excerpt(path)}, which is no path")
        inside = posixpath.join(folder.removeprefix(store) or "/", path.removeprefix(store))
        return store + posixpath.normpath(inside) if store else inside

    @explaining_stores()
    def _read(self, url: str, cancelled: threading.Event | None) -> bytes | None:
        most_bytes = limits.ROW_BYTES + 1
        if is_local(url):
            side_files.note_local(url)
            if not os.path.isfile(url):
                return None
            most_bytes = min(most_bytes, os.path.getsize(url) + 1)  # A read allocates all that it may need.
        try:
            data = read_range(self._source.client(url).until(cancelled), url, None, most_bytes)
        except NotFoundError:
            data = None
        if not is_local(url):
            side_files.note({url: side_files.content_stamp(data)})
        return data
