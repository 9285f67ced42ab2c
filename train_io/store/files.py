"""Reading files from a disk, a web server or any fsspec file system: by name in a folder, by range, or as a stream.

A file that is cut short is an error, and so is one that is replaced while it is read as a stream.
"""

import functools
import io
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from train_io.errors import ChangedError, DatasetError, redact
from train_io.store.client import Client
from train_io.store.faults import Fault, PassingError, reply_of
from train_io.store.filesystems import Stamp, is_local, is_served_by_http, local_path, stamp_of

_PAST_THE_END = 416
_FIRST_FETCH_BYTES, _MAX_FETCH_BYTES = 1 << 17, 1 << 24


class Store:
    """A folder, local or remote. It holds no connection, so it pickles and survives a fork."""

    def __init__(
        self, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None, patience: float | None = None
    ) -> None:
        url = os.fspath(url)
        self.local = is_local(url)
        self.url = local_path(url) if self.local else url.rstrip("/")
        self.client = Client(self.url, options, patience)
        self.options = self.client.options

    def __str__(self) -> str:
        return redact(self.url)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def size(self, name: str) -> int:
        return read_stamp(self.client, self.url_of(name)).size or 0  # A folder need not have one.

    def read(
        self, name: str, start: int | None = None, end: int | None = None, cancelled: threading.Event | None = None
    ) -> bytes:
        """The whole file; or at most its first `end` bytes; or exactly the bytes from `start` up to `end`."""
        return read_range(self.client.until(cancelled), self.url_of(name), start, end)

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from a local file. Fresh memory for each read would cost more than the reading does."""
        path = self.url_of(name)
        try:
            _fill(path, start, buffer)  # Setting up retries costs as much as reading 200 KB, so it waits for a fault.
        except OSError:
            self.client.retrying(lambda: _fill(path, start, buffer), f"read {path}")


def _fill(path: str, start: int, buffer: memoryview) -> None:
    with io.FileIO(path) as file:
        filled = 0
        while filled < len(buffer):
            count = os.preadv(file.fileno(), [buffer[filled:]], start + filled)
            if not count:
                _require_size(path, os.fstat(file.fileno()).st_size, start + len(buffer))
                raise OSError("it changed while it was being read")
            filled += count


def read_stamp(client: Client, url: str) -> Stamp:
    if is_local(url):  # fsspec is slow to import.
        status = client.retrying(lambda: os.stat(local_path(url)), f"read {url}")
        return Stamp(status.st_size, str(status.st_mtime_ns))
    if is_served_by_http(url):
        from train_io.store import web

        return web.describe(client, url).stamp
    return stamp_of(client.request(url, lambda fs, path: fs.info(path)))


def read_range(client: Client, url: str, start: int | None = None, end: int | None = None) -> bytes:
    """`Store.read`, for a file's own URL."""
    if start is not None and start == end:
        return b""  # S3 would answer an empty range with the whole object.

    def checked(data: bytes | None) -> bytes:
        if data is not None and (start is None or end is None or len(data) == end - start):
            return data
        _require_size(url, read_stamp(client, url).size, end or 0)
        problem = "it sent other bytes than those asked for; the server must support Range requests"
        raise PassingError(problem, Fault.UNCLEAR)

    def from_filesystem(fs: Any, path: str) -> bytes:
        try:
            return checked(fs.cat_file(path, start=start, end=end))  # By position, s3fs would take a version.
        except Exception as error:
            reply = reply_of(error)
            if reply and reply.status == _PAST_THE_END:
                return checked(b"")
            raise

    if is_served_by_http(url):
        from train_io.store import web

        return client.retrying(lambda: checked(web.read(url, client.options, start, end)), f"read {url}")
    return client.request(url, from_filesystem)


def _require_size(url: str, size: int, needed: int) -> None:
    if size < needed:
        raise DatasetError(
            f"{url} has {size:,} bytes, where at least {needed:,} were expected. "
            "It was cut short or replaced: copy it again."
        )


def open_file(client: Client, url: str) -> BinaryIO:
    """For reading a file through."""
    if is_local(url):
        return client.retrying(lambda: open(local_path(url), "rb"), f"read {url}")
    if is_served_by_http(url):
        from train_io.store import web

        file = web.describe(client, url)
        return io.BufferedReader(RemoteFile(client, url, file.stamp, ranges=file.ranges))
    return io.BufferedReader(RemoteFile(client, url, read_stamp(client, url)))


class RemoteFile(io.RawIOBase):
    """The version of a file that has `stamp`. It goes on after an outage, and gives no byte of another version.

    Its requests grow while the reader goes forwards, so a glance is cheap and a long read takes few. It does not read
    far past `until`. `ranges` is false for a file that a web server can only send from the start.
    """

    def __init__(self, client: Client, url: str, stamp: Stamp, until: int | None = None, ranges: bool = True) -> None:
        self._size = stamp.size
        self._until = stamp.size if until is None else until
        self._position = self._held_at = 0
        self._held = b""
        self._fetch: Callable[[int, int], bytes] = functools.partial(_read_unchanged, client, url, stamp)
        if is_served_by_http(url):
            from train_io.store.web import WebReader

            self._fetch = WebReader(client, url, stamp, ranges).fetch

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


def _read_unchanged(client: Client, url: str, stamp: Stamp, start: int, end: int) -> bytes:
    data = read_range(client, url, start, end)
    if read_stamp(client, url) != stamp:
        raise ChangedError.of(url)
    return data
