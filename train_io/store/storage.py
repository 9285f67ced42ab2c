"""Checked reads from a folder on a disk, a web server or any fsspec file system."""

import io
import os
import threading
from collections.abc import Mapping
from typing import Any

from train_io.errors import DatasetError, redact
from train_io.store import client as clients
from train_io.store.client import Client
from train_io.store.faults import reply_of
from train_io.store.filesystems import Stamp, is_hub_repository, is_local, is_web, local_path, stamp_of
from train_io.store.retries import PassingFault

_PAST_THE_END = 416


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
        return read_size(self.client, self.url_of(name))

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
    with io.FileIO(path) as file:  # Windows has no os.preadv.
        file.seek(start)
        filled = 0
        while filled < len(buffer):
            count = file.readinto(buffer[filled:])
            if not count:
                _require_size(path, os.fstat(file.fileno()).st_size, start + len(buffer))
                raise OSError("it changed while it was being read")
            filled += count


def is_served_by_http(url: str) -> bool:
    return is_web(url) or is_hub_repository(url)


def read_stamp(client: Client, url: str) -> Stamp:
    """Of a file on an fsspec file system."""
    return stamp_of(client.request(url, lambda fs, path: fs.info(path)))


def read_size(client: Client, url: str) -> int:
    if is_local(url):
        return client.retrying(lambda: os.stat(local_path(url)).st_size, f"read {url}")
    if is_served_by_http(url):
        from train_io.store import web

        return client.retrying(lambda: web.describe(url, client.options).size, f"read {url}")
    return read_stamp(client, url).size or 0  # A folder need not have one.


def read_range(client: Client, url: str, start: int | None = None, end: int | None = None) -> bytes:
    """`Store.read`, for a file's own URL."""
    if start is not None and start == end:
        return b""  # S3 would answer an empty range with the whole object.

    def checked(data: bytes | None) -> bytes:
        if data is not None and (start is None or end is None or len(data) == end - start):
            return data
        _require_size(url, read_size(client, url), end or 0)
        problem = "it sent other bytes than those asked for; the server must support Range requests"
        raise PassingFault(problem, worth_seconds=clients.BRIEF_SECONDS)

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
