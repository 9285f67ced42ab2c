"""A remote file as a stream, which goes on from where it was after an outage."""

import functools
import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from train_io.errors import ChangedError
from train_io.store.client import Client
from train_io.store.filesystems import is_local, local_path
from train_io.store.storage import is_served_by_http, read_range, read_stamp

_FIRST_FETCH_BYTES, _MAX_FETCH_BYTES = 1 << 17, 1 << 24


def open_file(client: Client, url: str) -> BinaryIO:
    """For reading a file through. If it is replaced meanwhile, no byte of the new one is delivered."""
    if is_local(url):
        return client.retrying(lambda: open(local_path(url), "rb"), f"read {url}")
    if is_served_by_http(url):
        from train_io.store import web

        file = client.retrying(lambda: web.describe(url, client.options), f"read {url}")
        reader = web.WebReader(file, client.options, functools.partial(client.retrying, what=f"read {url}"))
        return io.BufferedReader(RemoteFile(reader.fetch, file.size))
    stamp = read_stamp(client, url)

    def fetch(start: int, end: int) -> bytes:
        data = read_range(client, url, start, end)
        if read_stamp(client, url) != stamp:
            raise ChangedError.of(url)
        return data

    return io.BufferedReader(RemoteFile(fetch, stamp.size))


class RemoteFile(io.RawIOBase):
    """Ranged reads that grow while the reader goes forwards: a glance is cheap, and a long read takes few requests.

    `fetch` gives the bytes from a start up to an end. It reads ahead, but not far past `until`.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, until: int | None = None) -> None:
        self._fetch, self._size, self._until = fetch, size, size if until is None else until
        self._position = self._held_at = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not self._held_at <= self._position < self._held_at + len(self._held):
            end = min(self._position + self._fetch_bytes(len(buffer)), self._size)
            self._held, self._held_at = self._fetch(self._position, end), self._position
        data = memoryview(self._held)[self._position - self._held_at :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch_bytes(self, asked_bytes: int) -> int:
        goes_forwards = 0 <= self._position - self._held_at <= 2 * len(self._held)
        useful_bytes = self._until - self._position + _FIRST_FETCH_BYTES  # A part's last row goes on past its end.
        ahead_bytes = min(4 * len(self._held), useful_bytes) if goes_forwards else 0
        return min(max(asked_bytes, ahead_bytes, _FIRST_FETCH_BYTES), _MAX_FETCH_BYTES)
