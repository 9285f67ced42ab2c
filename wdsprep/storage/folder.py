"""A folder that we write to, local or remote. No reader ever sees part of a file."""

import contextlib
import copy
import errno
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from train_io.errors import DatasetError, NotFoundError
from train_io.format.checksums import FileHasher
from train_io.format.manifest import PRIVATE_FOLDER
from train_io.store.client import checked_patience, concurrently
from train_io.store.files import Store, read_stamp
from train_io.store.filesystems import Stamp, filesystem, is_hub_repository, is_s3, stamp_of
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.storage import s3

PARTIAL_FOLDER = f"{PRIVATE_FOLDER}/partial"
_READ_BACK_BYTES = 32 << 20
_UPLOAD_ATTEMPTS = 3
_THREADS = 16


@contextlib.contextmanager
def _explaining(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "The disk is full: free some space, or move --scratch or the output" if full else "Mend that"
        raise WdsprepError(
            f"cannot write {place}: {error.strerror or error}. {fix}, and run the same command again to go on."
        ) from error


class Folder(Store):
    # Called before a change to a remote folder is tried again. It raises an error if that is no longer safe.
    before_retry: Callable[[], None] | None = None

    def sub(self, name: str) -> "Folder":
        folder = Folder(self.url_of(name), self.options, self.client.patience)
        folder.before_retry = self.before_retry
        return folder

    def until(self, cancelled: threading.Event) -> "Folder":
        """A copy that stops waiting for the store when `cancelled` is set."""
        folder = copy.copy(self)
        folder.client = self.client.until(cancelled)
        return folder

    def listing(self, name: str = "") -> dict[str, Stamp]:
        """The files directly in a subfolder, or none if there is no such folder."""

        def entries(fs: Any, path: str) -> list[dict[str, Any]]:
            return fs.ls(path, detail=True) if not self.local else _local_entries(path)

        try:
            found = self.client.request(self.url_of(name), entries, "list")
        except NotFoundError:
            return {}
        return {info["name"].rpartition("/")[2]: stamp_of(info) for info in found if info["type"] != "directory"}

    def read_many(self, requests: Iterable[tuple[str, int | None, int | None]]) -> list[bytes]:
        threads = 1 if self.local else _THREADS
        return concurrently(lambda request, cancelled: self.read(*request, cancelled), requests, threads)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """`read_many` for thousands of small ranges, where fsspec would take longer than a local disk does."""
        if not self.local:
            return self.read_many(ranges)

        def read(name: str, start: int, end: int) -> bytes:
            data = read_local(self.url_of(name), start, end - start)
            return data if len(data) == end - start else self.read(name, start, end)

        return self.client.retrying(lambda: [read(*each) for each in ranges], f"read {self}")

    def write(self, name: str, *chunks: Any) -> None:
        """For files whose readers check them."""
        if self.local:
            with self._local_file(name) as file:
                file.writelines(chunks)
                self._rename(file, name)
            return
        data = b"".join(chunks)
        self._upload(name, lambda start, end: data[start:end], len(data), lambda fs, path: fs.pipe_file(path, data))

    def publish(self, name: str, chunks: Iterable[Any]) -> tuple[Stamp, str]:
        """Store a file durably, and confirm what the store holds. Returns its stamp and its checksum.

        Each chunk is written while the next is made, so it must stay unchanged until the one after that is asked for.
        """
        hasher, size = FileHasher(), 0

        def append(chunk: Any) -> None:
            file.write(chunk)
            file.flush()
            if self.local and hasattr(os, "posix_fadvise"):
                # This starts the write that fsync waits for, and frees the pages written so far for the next chunk.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        with self._local_file(name) as file, ThreadPoolExecutor(1) as thread:
            appending = thread.submit(append, b"")
            for chunk in chunks:
                hasher.update(chunk)
                appending.result()
                appending = thread.submit(append, chunk)
                size += len(chunk)
            appending.result()
            if self.local:
                os.fsync(file.fileno())
                self._rename(file, name)
                return stamp_of(_local_entry(self.url_of(name))), hasher.hexdigest()
            return self._upload_confirmed(file, name, size, hasher.hexdigest()), hasher.hexdigest()

    def move_from(self, source: "Folder", names: Iterable[str]) -> None:
        """Move files here from a folder on the same store. At every moment, each is whole in one place or both."""
        if self.local:
            for name in names:
                with _explaining(self.url_of(name)):
                    os.makedirs(os.path.dirname(self.url_of(name)), exist_ok=True)
                    os.replace(source.url_of(name), self.url_of(name))
            return

        def move(name: str, cancelled: threading.Event) -> None:
            self.until(cancelled)._move_remote(source.until(cancelled), name)

        concurrently(move, names, _THREADS)

    def _move_remote(self, source: "Folder", name: str) -> None:
        _, origin = filesystem(source.url_of(name), self.options)
        self.client.request(self.url_of(name), lambda fs, path: fs.cp_file(origin, path), "write", self.before_retry)
        if self.size(name) != source.size(name):
            raise WdsprepError(f"the store did not copy {source.url_of(name)} whole. Run the same command again.")
        source.remove([name])

    def remove(self, names: Iterable[str]) -> None:
        if self.local:
            for name in names:
                with _explaining(self.url_of(name)), contextlib.suppress(FileNotFoundError):
                    os.unlink(self.url_of(name))
        else:
            concurrently(lambda name, cancelled: self.until(cancelled)._remove_remote(name), names, _THREADS)

    def remove_in_batches(self, names: Sequence[str]) -> None:
        """A bulk delete needs a checksum header that some stores reject. What it leaves takes a request a file."""
        if is_s3(self.url):
            names = s3.delete_in_batches(self.client, self.url, names)
        self.remove(names)

    def _remove_remote(self, name: str) -> None:
        with contextlib.suppress(NotFoundError):
            self.client.request(self.url_of(name), lambda fs, path: fs.rm_file(path), "delete", self.before_retry)

    def remove_tree(self, name: str) -> None:
        if self.local:
            _remove_local_tree(self.url_of(name))
            return

        def names(fs: Any, path: str) -> list[str]:
            return [name + file.removeprefix(path) for file in fs.find(path)]

        self.remove_in_batches(self.client.request(self.url_of(name), names, "list"))

    def remove_if_empty(self, *names: str) -> None:
        for name in names if self.local else ():
            with contextlib.suppress(OSError):
                os.rmdir(self.url_of(name))

    def sync(self, name: str = "") -> None:
        """Make the renames and deletions in a local folder survive a loss of power."""
        with contextlib.suppress(OSError):  # Not every file system can.
            if self.local:
                descriptor = os.open(self.url_of(name), os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def abort_uploads(self, names: set[str]) -> None:
        if is_s3(self.url):
            s3.abort_uploads(self.client, self.url, names)

    @contextlib.contextmanager
    def _local_file(self, name: str) -> Iterator[IO[bytes]]:
        """Where a file grows before it gets its name. For a remote folder it has no name, so a kill leaves nothing."""
        if not self.local:
            with _explaining(f"a copy of {name} in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as file:
                yield file
            return
        partial = self.url_of(f"{PARTIAL_FOLDER}/{uuid.uuid4().hex}")
        with _explaining(self.url_of(name)):
            os.makedirs(os.path.dirname(partial), exist_ok=True)
            try:
                with open(partial, "wb") as file:
                    yield file
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial)

    def _rename(self, file: IO[bytes], name: str) -> None:
        file.flush()
        os.makedirs(os.path.dirname(self.url_of(name)), exist_ok=True)
        os.replace(file.name, self.url_of(name))

    def _upload(
        self, name: str, read: Callable[[int, int], bytes], size: int, send_whole: Callable[[Any, str], None]
    ) -> str | None:
        """S3 gets the ranges that `read` gives. Other stores get `send_whole`, called with the file system and path.

        Returns the version that the file should now have, where that is known.
        """
        try:
            if is_s3(self.url):
                return s3.upload(self.client, self.url_of(name), read, size, self.before_retry)
            self.client.request(self.url_of(name), send_whole, "write", self.before_retry)
            return None
        except NotFoundError as error:
            raise WdsprepError(
                f"cannot write {self}: its bucket does not exist. Create it, or check the URL."
            ) from error

    def _upload_confirmed(self, file: IO[bytes], name: str, size: int, checksum: str) -> Stamp:
        def read(start: int, end: int) -> bytes:
            return os.pread(file.fileno(), end - start, start)

        def send_whole(fs: Any, path: str) -> None:
            file.seek(0)
            fs.put_file(f"/dev/fd/{file.fileno()}", path)

        for _ in range(_UPLOAD_ATTEMPTS):
            etag = self._upload(name, read, size, send_whole)
            with contextlib.suppress(NotFoundError):
                stamp = read_stamp(self.client, self.url_of(name))
                # Encrypted buckets and other stores have other ETags, and there the object is read back.
                if stamp.size == size and (stamp.version == etag or self.checksum(name, size) == checksum):
                    return stamp
        with contextlib.suppress(DatasetError):
            self.remove([name])
        raise WdsprepError(
            f"the store accepted {self.url_of(name)} {_UPLOAD_ATTEMPTS} times, but does not hold the {size:,} bytes "
            "that were sent. Check the store and any proxy before it, and run the same command again to go on."
        )

    def checksum(self, name: str, size: int) -> str:
        hasher = FileHasher()
        for start in range(0, size, _READ_BACK_BYTES):
            hasher.update(self.read(name, start, min(size, start + _READ_BACK_BYTES)))
        return hasher.hexdigest()


def open_output(url: str | os.PathLike[str], options: Mapping[str, Any] | None, patience: float) -> Folder:
    """The folder that a user has named for a write or an export."""
    refuse_hub_repository(os.fspath(url))
    try:
        folder = Folder(url, options, checked_patience(patience))
    except ValueError as error:
        raise RecipeError(str(error)) from None
    if folder.local and os.path.isfile(folder.url):
        raise RecipeError(f"the output {folder} is a file. Give a folder.")
    return folder


def refuse_hub_repository(url: str) -> None:
    if is_hub_repository(url):
        raise RecipeError(
            f"{url} is a Hub repository, which limits commits, and would keep every unfinished file in its "
            "history. Write to a folder, and then use `hf upload`."
        )


def read_local(path: str, offset: int, size: int) -> bytes:
    """In one read, which may give fewer bytes. The caller checks them, and explains an OSError."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _remove_local_tree(root: str) -> None:
    """In threads, since the kernel frees a file's cached pages before it returns."""

    def unlink(path: str, _cancelled: threading.Event) -> None:
        with contextlib.suppress(OSError):
            os.unlink(path)

    if not os.path.islink(root):
        concurrently(unlink, [f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names], _THREADS)
    shutil.rmtree(root, ignore_errors=True)


def _local_entry(path: str) -> dict[str, Any]:
    status = os.lstat(path)
    kind = "directory" if os.path.isdir(path) else "file"
    return {"name": path, "type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}


def _local_entries(path: str) -> list[dict[str, Any]]:
    entries = []
    for name in os.listdir(path):
        with contextlib.suppress(FileNotFoundError):  # Another process removed it meanwhile.
            entries.append(_local_entry(f"{path}/{name}"))
    return entries
