"""The stored bytes of an input file, wherever it lies."""

import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from train_io.errors import DatasetError, NotFoundError
from train_io.storage import filesystem, is_local, is_web, retrying
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.stamps import changed_error, local_file, remote_file
from wdsprep.sources.meter import MeteredFile, count_read
from wdsprep.sources.types import InputFile

_FIRST_FETCH_BYTES, _MAX_FETCH_BYTES = 1 << 17, 1 << 24


def on_store(action: Callable[[], Any], what: str, *, missing_ok: bool = False) -> Any:
    """`retrying`, with the writer's kind of error. With `missing_ok`, what does not exist gives None."""
    try:
        return retrying(action, what)
    except DatasetError as error:
        if missing_ok and isinstance(error, NotFoundError):
            return None
        denied = isinstance(error.__cause__, PermissionError) or "credentials" in str(error).lower()
        fix = ". Check your credentials; a public bucket needs storage_options: {anon: true}" if denied else ""
        raise WdsprepError(f"{error}{fix}") from error


@contextmanager
def open_stored(source: Source, file: InputFile, until: int | None = None) -> Iterator[BinaryIO]:
    """A seekable stream. A file that differs from its stamp, before or after the reading, is an error.

    A remote file is read ahead, but not past `until`.
    """
    try:
        _check_unchanged(source, file)
        raw = MeteredFile(file.url) if is_local(file.url) else _RemoteFile(source, file, until)
        with io.BufferedReader(raw) as stream:
            yield stream
        _check_unchanged(source, file)
    except OSError as error:
        raise WdsprepError(f"cannot read {file.url}: {error.strerror or error}") from error


def _check_unchanged(source: Source, file: InputFile) -> None:
    if is_web(file.url):  # Each answer is checked instead.
        return
    if is_local(file.url):
        now = local_file(file.url, os.stat(file.url))
    else:
        fs, path = filesystem(file.url, source.storage_options)
        now = remote_file(file.url, on_store(lambda: fs.info(path), f"read {file.url}"))
    if now.stamp != file.stamp:
        raise changed_error(file)


def _fetch(source: Source, file: InputFile, start: int, end: int) -> bytes:
    fs, path = filesystem(file.url, source.storage_options)

    def fetch() -> bytes:
        data = fs.cat_file(path, start=start, end=end)
        if len(data) != end - start:
            raise OSError(f"asked for {end - start} bytes at {start} and got {len(data)}")
        return data

    return on_store(fetch, f"read {file.url}")


class _RemoteFile(io.RawIOBase):
    """Ranged reads that grow while the reader goes forwards: a glance is cheap, and a long read takes few requests."""

    def __init__(self, source: Source, file: InputFile, until: int | None) -> None:
        self._file, self._until = file, file.size if until is None else until
        self._fetch: Callable[[int, int], bytes] = functools.partial(_fetch, source, file)
        if is_web(file.url):
            from wdsprep.sources.find.web import WebReader

            self._fetch = WebReader(source, file).fetch
        self._position = self._held_at = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not self._held_at <= self._position < self._held_at + len(self._held):
            end = min(self._position + self._fetch_bytes(len(buffer)), self._file.size)
            self._held, self._held_at = self._fetch(self._position, end), self._position
        data = memoryview(self._held)[self._position - self._held_at :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return count_read(len(data))

    def _fetch_bytes(self, asked_bytes: int) -> int:
        goes_forwards = 0 <= self._position - self._held_at <= 2 * len(self._held)
        useful_bytes = self._until - self._position + _FIRST_FETCH_BYTES  # A part's last row goes on past its end.
        ahead_bytes = min(4 * len(self._held), useful_bytes) if goes_forwards else 0
        return min(max(asked_bytes, ahead_bytes, _FIRST_FETCH_BYTES), _MAX_FETCH_BYTES)
