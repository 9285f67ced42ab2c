"""The stored bytes of an input file, wherever it lies."""

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from train_io.client import Client
from train_io.errors import ChangedError, DatasetError
from train_io.filesystems import is_local, is_web
from train_io.remote_file import RemoteFile
from train_io.storage import read_range, read_stamp
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.stamps import local_file, remote_file
from wdsprep.sources.meter import MeteredFile, count_read
from wdsprep.sources.types import InputFile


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
        with io.BufferedReader(raw) as stream:
            yield stream
        _check_unchanged(client, file)
    except OSError as error:
        raise WdsprepError(f"cannot read {file.url}: {error.strerror or error}") from error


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
