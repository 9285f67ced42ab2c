"""The files that a data file's rows name by their paths."""

import functools
import os
import posixpath
import threading
from dataclasses import replace

import msgspec

from train_io.errors import NotFoundError, redact
from train_io.store.files import read_range
from train_io.store.filesystems import is_local, is_web, real_url, store_of
from wdsprep.blobs.blob import BadBlobError, Location
from wdsprep.recipe.source import Source
from wdsprep.sources import limits, side_files
from wdsprep.sources.find.access import explaining_stores, location_in, read_small
from wdsprep.sources.formats.files import ListedPath
from wdsprep.sources.render.templates import Template
from wdsprep.sources.rows import excerpt
from wdsprep.sources.types import InputFile

_LONGEST_PATH = 1024


class OutsideError(BadBlobError):
    """It is no bad row: skipping those would make the stored rows depend on `allow`."""


class Loaded(msgspec.Struct, frozen=True):
    data: bytes
    location: Location | None
    path: str | None = None  # Where the row named a file.


def folder_of(file: InputFile) -> str:
    if file.copied:
        return file.copied.folder
    return (file.url.partition("?")[0] if is_web(file.url) else file.url).rpartition("/")[0]


class NamedFiles:
    """The files that a data file may name: those in or below its folder, or the one that the template starts with.

    Downloaded data could otherwise put any file that the user can read into the shards.
    """

    def __init__(self, source: Source, file: InputFile, template: Template) -> None:
        self._source, self._file, self._folder = source, file, folder_of(file)
        self._store, self._start = store_of(self._folder), template.literals[0]

    @functools.cached_property
    def _open_folders(self) -> tuple[str, ...]:
        # In the Hugging Face cache, the data file and those that it names are links into one folder.
        folders = [self._folder, real_url(self._file.url).rpartition("/")[0]]
        start = self._start.replace("\\", "/")
        if start.startswith(("/", "../")) or "://" in start:  # A folder within could be a link that the data brought.
            folders.append(self._url_of(start[: start.rfind("/") + 1]))
        return tuple(f"{real_url(folder or '/').rstrip('/')}/" for folder in folders)

    def load(self, path: str, cancelled: threading.Event | None) -> Loaded:
        if isinstance(path, ListedPath):
            return self._load_listed(path.file)
        if len(path) > _LONGEST_PATH:
            raise BadBlobError(f"is {excerpt(path)}, which is no path. For base64, have a map function decode it")
        url = self._url_of(path)
        if "outside_paths" not in self._source.allow and not f"{real_url(url)}/".startswith(self._open_folders):
            folder = "the working folder" if self._file.copied else "the folder of its data file"
            raise OutsideError(
                f"is {excerpt(path)}, which leads to {redact(real_url(url))}, outside {folder}. "
                "Check that you trust the data."
            )
        if (data := self._read(url, cancelled)) is None:
            raise BadBlobError(f"names {redact(url)}, which does not exist")
        if len(data) > limits.ROW_BYTES:
            raise BadBlobError(f"names {redact(url)}, which {limits.TOO_LARGE}")
        return Loaded(data, location_in(replace(self._file, url=url), 0), redact(url))

    def _load_listed(self, file: InputFile) -> Loaded:
        """The row's place in a message is this very file."""
        if file.size > limits.ROW_BYTES:
            raise BadBlobError(limits.TOO_LARGE)
        return Loaded(read_small(self._source, file), location_in(file, 0))

    def _url_of(self, path: str) -> str:
        folder, store = self._folder, self._store
        path = path if store else path.removeprefix("file://")
        if "\\" in path and (store or not os.path.lexists(posixpath.join(folder, path))):  # It was written on Windows.
            path = path.replace("\\", "/")
        if "://" in path and not (store and path.startswith(f"{store}/")):
            fix = "Download such files first, as img2dataset does"
            fix += ", or have a map open it, as datasets.Image().decode_example does" if self._file.copied else ""
            raise BadBlobError(f"is the URL {excerpt(redact(path))}. {fix}")
        if "\0" in path or (store and "::" in path):
            raise BadBlobError(f"is {excerpt(path)}, which is no path")
        inside = posixpath.join(folder.removeprefix(store) or "/", path.removeprefix(store))
        return store + posixpath.normpath(inside) if store else inside

    @explaining_stores()
    def _read(self, url: str, cancelled: threading.Event | None) -> bytes | None:
        """At most one byte over the limit."""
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
