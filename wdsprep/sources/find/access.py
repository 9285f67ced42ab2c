"""The stored bytes of an input file, wherever it lies."""

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from train_io.errors import ChangedError, DatasetError
from train_io.store.client import Client
from train_io.store.filesystems import is_hub_repository, is_local, is_web
from train_io.store.remote_file import RemoteFile
from train_io.store.storage import read_range, read_stamp
from wdsprep.errors import WdsprepError
from wdsprep.images.found import Location
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.stamps import local_file, local_stamp, remote_file
from wdsprep.sources.meter import MeteredFile, count_read
from wdsprep.sources.types import InputFile

_IMAGE_BUFFER_BYTES = 1 << 18  # Several samples of a tar. Where its images are skipped, most of that would be in vain.


@contextmanager
def explaining_stores() -> Iterator[None]:
    """Turn a store's errors into the writer's kind."""
    try:
        yield
    except DatasetError as error:
        denied = isinstance(error.__cause__, PermissionError) or "credentials" in str(error).lower()
        fix = ". Check your credentials; a public bucket needs storage_options: {anon: true}" if denied else ""
        raise WdsprepError(f"{error}{fix}") from error


@contextmanager
def open_stored(source: Source, file: InputFile, until: int | None = None) -> Iterator[BinaryIO]:
    """A seekable stream. A file that differs from its stamp, before or after the reading, is an error.

    A remote file is read ahead, but not past `until`.
    """
    client = source.client(file.url)
    client.note_answer()  # It did when the file was found, perhaps on another machine.
    try:
        _check_unchanged(client, file)
        raw = MeteredFile(file.url) if is_local(file.url) else _MeteredRemoteFile(source, client, file, until)
        reads_images = is_local(file.url) and source.shards and source.image_templates
        with io.BufferedReader(raw, _IMAGE_BUFFER_BYTES if reads_images else io.DEFAULT_BUFFER_SIZE) as stream:
            yield stream
        _check_unchanged(client, file)
    except OSError as error:
        raise _unreadable(file, error) from error


def read_small(source: Source, file: InputFile) -> bytes:
    """All the stored bytes, with the same checks. A local file costs only a few system calls."""
    if not is_local(file.url):
        with open_stored(source, file) as stream:
            return stream.read(file.size)
    try:
        with io.FileIO(file.url) as stream:
            data = stream.read(file.size)
            while len(data) < file.size and (more := stream.read(file.size - len(data))):
                data += more
            status = os.fstat(stream.fileno())
    except OSError as error:
        raise _unreadable(file, error) from error
    if local_stamp(status) != file.stamp:
        raise WdsprepError(str(ChangedError.of(file.url)))
    count_read(len(data))
    return data


def _unreadable(file: InputFile, error: OSError) -> WdsprepError:
    return WdsprepError(f"cannot read {file.url}: {error.strerror or error}")


def location_in(source: Source, file: InputFile, offset: int) -> Location | None:
    """None where bytes should not be asked for again: the Hub limits requests, and a signed URL expires."""
    if is_local(file.url):
        return Location(file.url, offset)
    is_on_hub = source.hf is not None or is_hub_repository(file.url)
    is_signed, is_in_archive = is_web(file.url) and "?" in file.url, "::" in file.url
    return Location(file.url, offset) if file.ranges and not (is_on_hub or is_signed or is_in_archive) else None


@explaining_stores()
def _check_unchanged(client: Client, file: InputFile) -> None:
    if is_web(file.url):  # Each answer is checked instead.
        return
    if is_local(file.url):
        now = local_file(file.url, os.stat(file.url))
    else:
        now = remote_file(file.url, read_stamp(client, file.url))
    if now.stamp != file.stamp:
        raise ChangedError.of(file.url)


class _MeteredRemoteFile(RemoteFile):
    def __init__(self, source: Source, client: Client, file: InputFile, until: int | None) -> None:
        fetch: Any = functools.partial(read_range, client, file.url)
        if is_web(file.url):
            from wdsprep.sources.find.web import web_reader

            fetch = web_reader(source, client, file).fetch
        super().__init__(explaining_stores()(fetch), file.size, until)

    def readinto(self, buffer: Any) -> int:
        return count_read(super().readinto(buffer))
