"""The stored bytes of an input file, wherever it lies, and the stamp that shows whether it has changed."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from train_io.errors import ChangedError, DatasetError
from train_io.store.files import RemoteFile
from train_io.store.filesystems import Stamp, is_hub_repository, is_local, is_on_hub, is_web
from wdsprep.blobs.blob import Location
from wdsprep.errors import WdsprepError
from wdsprep.recipe.source import Source
from wdsprep.sources.types import BY_CONTENT, InputFile

_TAR_BUFFER_BYTES = 1 << 18  # Several samples. Where large members are skipped, most of that would be in vain.
_bytes_read = 0


def local_file(path: str, status: os.stat_result) -> InputFile:
    return InputFile(path, status.st_size, _local_stamp(status))


def _local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def remote_file(url: str, stamp: Stamp, ranges: bool = True) -> InputFile:
    return InputFile(url, stamp.size, f"{stamp.size}-{stamp.version}", ranges=ranges)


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
    try:
        _check_unchanged(file)
        raw = _MeteredFile(file.url) if is_local(file.url) else _MeteredRemoteFile(source, file, until)
        reads_members = is_local(file.url) and source.shards and source.reads_blobs
        with io.BufferedReader(raw, _TAR_BUFFER_BYTES if reads_members else io.DEFAULT_BUFFER_SIZE) as stream:
            yield stream
        _check_unchanged(file)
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
    if _local_stamp(status) != file.stamp:
        raise WdsprepError(str(ChangedError.of(file.url)))
    _count_read(len(data))
    return data


def _unreadable(file: InputFile, error: OSError) -> WdsprepError:
    return WdsprepError(f"cannot read {file.url}: {error.strerror or error}")


def location_in(file: InputFile, offset: int) -> Location | None:
    """None where bytes should not be asked for again: the Hub limits requests, and a signed URL expires."""
    if is_local(file.url):
        return Location(file.url, offset)
    is_signed, is_in_archive = is_web(file.url) and "?" in file.url, "::" in file.url
    can_ask_again = file.ranges and not (is_on_hub(file.url) or is_signed or is_in_archive)
    return Location(file.url, offset) if can_ask_again else None


def _check_unchanged(file: InputFile) -> None:
    """A RemoteFile checks each request instead."""
    if is_local(file.url) and _local_stamp(os.stat(file.url)) != file.stamp:
        raise WdsprepError(str(ChangedError.of(file.url)))


def bytes_read() -> int:
    """By this process, of all input files. It tells how far a reader has got into a compressed one."""
    return _bytes_read


def _count_read(size: int) -> int:
    global _bytes_read
    _bytes_read += size
    return size


class _MeteredFile(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        return _count_read(super().readinto(buffer) or 0)


class _MeteredRemoteFile(RemoteFile):
    def __init__(self, source: Source, file: InputFile, until: int | None) -> None:
        client = source.client(file.url)
        client.note_answer()  # It did when the file was found, perhaps on another machine.
        # The URL of a file on the Hub names a commit, and its answers do not repeat the listing's version.
        has_version = not (file.stamp.startswith(BY_CONTENT) or is_hub_repository(file.url))
        version = file.stamp.partition("-")[2] if has_version else ""
        super().__init__(client, file.url, Stamp(file.size, version), until, file.ranges)

    @explaining_stores()
    def readinto(self, buffer: Any) -> int:
        return _count_read(super().readinto(buffer))
