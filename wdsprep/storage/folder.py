"""A folder that we write to, local or remote. No reader ever sees part of a file."""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from train_io.errors import DatasetError, NotFoundError
from train_io.format.checksums import FileHasher
from train_io.format.manifest import PRIVATE_FOLDER
from train_io.storage import Store, retrying
from wdsprep.errors import WdsprepError

PARTIAL_FOLDER = f"{PRIVATE_FOLDER}/partial"
UPLOAD_PART_BYTES = 32 << 20
_PARALLEL_PARTS = 4
_UPLOAD_ATTEMPTS = 3


class Stamp(NamedTuple):
    size: int
    version: str  # Changes when the file is written again.


def _stamp(info: dict[str, Any]) -> Stamp:
    version = info.get("ETag") or info.get("etag") or info.get("generation") or info.get("mtime") or ""
    return Stamp(info["size"], str(version).strip('"'))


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
    def sub(self, name: str) -> "Folder":
        return Folder(self.url_of(name), self.options)

    def listing(self, name: str = "") -> dict[str, Stamp]:
        """The files directly in a subfolder, or none if there is no such folder."""

        def entries() -> list[dict[str, Any]]:
            fs, path = self.locate(name)
            return fs.ls(path, detail=True) if not self.local else _local_entries(path)

        try:
            found = retrying(entries, f"list {self.url_of(name)}")
        except NotFoundError:
            return {}
        return {info["name"].rpartition("/")[2]: _stamp(info) for info in found if info["type"] != "directory"}

    def read_many(self, requests: Iterable[tuple[str, int | None, int | None]]) -> list[bytes]:
        if self.local:
            return [self.read(*request) for request in requests]
        with ThreadPoolExecutor(16) as threads:
            return list(threads.map(lambda request: self.read(*request), requests))

    def write(self, name: str, *chunks: Any) -> None:
        """For files whose readers check them."""
        if self.local:
            with self._local_file(name) as file:
                file.writelines(chunks)
                self._rename(file, name)
            return
        fs, path = self.locate(name)
        data = b"".join(chunks)
        self._upload(name, lambda: fs.pipe_file(path, data))

    def publish(self, name: str, chunks: Iterable[Any]) -> tuple[Stamp, str]:
        """Store a file durably, and confirm what the store holds. Returns its stamp and its checksum.

        Each chunk is written while the next is made, so it must stay unchanged until the one after that is asked for.
        """
        hasher, size = FileHasher(), 0

        def append(chunk: Any, start: int) -> None:
            file.write(chunk)
            file.flush()
            if self.local and hasattr(os, "posix_fadvise"):  # Starts the write to disk that fsync waits for.
                os.posix_fadvise(file.fileno(), start, len(chunk), os.POSIX_FADV_DONTNEED)

        with self._local_file(name) as file, ThreadPoolExecutor(1) as thread:
            appending = thread.submit(append, b"", 0)
            for chunk in chunks:
                hasher.update(chunk)
                appending.result()
                appending = thread.submit(append, chunk, size)
                size += len(chunk)
            appending.result()
            if self.local:
                os.fsync(file.fileno())
                self._rename(file, name)
                return _stamp(_local_entry(self.url_of(name))), hasher.hexdigest()
            return self._upload_confirmed(file, name, size, hasher.hexdigest()), hasher.hexdigest()

    def remove(self, names: Iterable[str]) -> None:
        if self.local:
            for name in names:
                with _explaining(self.url_of(name)), contextlib.suppress(FileNotFoundError):
                    os.unlink(self.url_of(name))
        elif paths := [self.locate(name)[1] for name in names]:
            fs = self.locate("")[0]
            with contextlib.suppress(NotFoundError), ThreadPoolExecutor(16) as threads:
                # One request each: a bulk delete needs a checksum header that some stores reject.
                list(threads.map(lambda path: retrying(lambda: fs.rm_file(path), f"delete in {self.url}"), paths))

    def remove_tree(self, name: str) -> None:
        if self.local:
            shutil.rmtree(self.url_of(name), ignore_errors=True)
            return
        fs, path = self.locate(name)
        found = retrying(lambda: fs.find(path), f"list {self.url_of(name)}")
        self.remove(name + file.removeprefix(path) for file in found)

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
        """A killed writer leaves the parts of large uploads behind, unseen and still billed."""
        fs, path = self.locate("")
        bucket, _, prefix = path.rstrip("/").partition("/")

        def abort() -> None:
            for upload in fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
                if upload["Key"].removeprefix(prefix).lstrip("/") in names:
                    fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        if hasattr(fs, "call_s3"):
            with contextlib.suppress(DatasetError):  # It takes a permission that writers do not always have.
                retrying(abort, f"abort uploads in {self.url}")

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

    def _upload(self, name: str, action: Any) -> None:
        try:
            retrying(action, f"write {self.url_of(name)}")
        except NotFoundError as error:
            raise WdsprepError(
                f"cannot write {self}: its bucket does not exist. Create it, or check the URL."
            ) from error

    def _upload_confirmed(self, file: IO[bytes], name: str, size: int, checksum: str) -> Stamp:
        fs, path = self.locate(name)
        options = {"chunksize": UPLOAD_PART_BYTES, "max_concurrency": _PARALLEL_PARTS} if hasattr(fs, "call_s3") else {}

        def send() -> None:
            file.seek(0)
            fs.put_file(f"/dev/fd/{file.fileno()}", path, **options)

        for _ in range(_UPLOAD_ATTEMPTS):
            self._upload(name, send)
            with contextlib.suppress(NotFoundError):
                stamp = _stamp(retrying(lambda: fs.info(path), f"confirm {self.url_of(name)}"))
                # Encrypted buckets and other stores have other ETags, and there the object is read back.
                if stamp.size == size and (stamp.version == _etag(file, size) or self.checksum(name, size) == checksum):
                    return stamp
        with contextlib.suppress(DatasetError):
            self.remove([name])
        raise WdsprepError(
            f"the store accepted {self.url_of(name)} {_UPLOAD_ATTEMPTS} times, but does not hold the {size:,} bytes "
            "that were sent. Check the store and any proxy before it, and run the same command again to go on."
        )

    def checksum(self, name: str, size: int) -> str:
        hasher = FileHasher()
        for start in range(0, size, UPLOAD_PART_BYTES):
            hasher.update(self.read(name, start, min(size, start + UPLOAD_PART_BYTES)))
        return hasher.hexdigest()


def _etag(file: IO[bytes], size: int) -> str:
    """S3's ETag for a file that s3fs uploads: its MD5 or, from two parts' size, the MD5 of its parts' MD5s."""
    file.seek(0)
    if size < 2 * UPLOAD_PART_BYTES:
        return hashlib.md5(file.read(), usedforsecurity=False).hexdigest()
    parts = [
        hashlib.md5(part, usedforsecurity=False).digest() for part in iter(lambda: file.read(UPLOAD_PART_BYTES), b"")
    ]
    return f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"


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
