"""Checked reads from a folder on any fsspec file system."""

import errno
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import train_io.forking  # noqa: F401  # Whoever opens a file system may fork later.
from train_io.errors import DatasetError, NotFoundError, redact
from train_io.retries import GaveUp, PassingFault, Retries

T = TypeVar("T")
ATTEMPTS = 8
FIRST_WAIT_SECONDS = 0.1
CONNECTIONS = 32

S3_SCHEMES = ("s3://", "s3a://")
_PERMANENT_TYPES = (
    *(PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError),
    *(ImportError, NotImplementedError, TypeError, ValueError, MemoryError),  # A wrong scheme, option or size.
)
_PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP}
# By name, so that reading from a disk does not import botocore.
_PERMANENT_NAMES = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_PASSING_STATUSES = {408, 409, 429}
_PASSING_S3_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"}  # All status 400.


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def local_path(url: str) -> str:
    return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))


def filesystem(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of `url` and the path on it. Never keep it: one inherited through a fork does not work."""
    import fsspec

    if is_local(url):
        return fsspec.filesystem("file"), local_path(url)
    options = dict(options or {})
    is_s3 = url.startswith(S3_SCHEMES)
    if is_s3:
        # A cached listing hides files that other processes wrote.
        options.setdefault("use_listings_cache", False)
        # Some stores reject botocore's checksum headers, and we check all bytes ourselves.
        options["config_kwargs"] = {
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            # `retrying` is the one place that retries: botocore's, s3fs's and its attempts would multiply.
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": CONNECTIONS,
            **options.get("config_kwargs", {}),
        }
    fs, path = fsspec.core.url_to_fs(url, **options)
    if is_s3:
        fs.retries = 1
    return fs, path


def is_permanent(error: BaseException) -> bool:
    """Whether the same request would fail again."""
    for link in (error, error.__cause__):  # s3fs turns botocore's errors into OSErrors.
        reply = getattr(link, "response", None)
        if isinstance(reply, dict):
            if reply.get("Error", {}).get("Code") in _PASSING_S3_CODES:
                return False
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(link, "status", None) or getattr(reply, "status_code", None)
        if isinstance(status, int) and status >= 300:
            return status == 501 or (status < 500 and status not in _PASSING_STATUSES)
    return (
        isinstance(error, _PERMANENT_TYPES)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or type(error).__name__ in _PERMANENT_NAMES
    )


def retrying(action: Callable[[], T], what: str, cancelled: threading.Event | None = None) -> T:
    """Run a remote `action`, again after passing faults. `what` completes "cannot ...", as in "read s3://a/b"."""

    def attempt() -> T:
        try:
            return action()
        except DatasetError:
            raise
        except Exception as error:
            reason = str(error) or type(error).__name__
            cause = error if redact(reason) == reason else None  # A traceback would show a signed URL.
            if isinstance(error, FileNotFoundError):
                raise NotFoundError(f"cannot {what}: it does not exist") from cause
            if is_permanent(error):
                raise DatasetError(f"cannot {what}: {reason}") from cause
            raise PassingFault(reason) from cause

    try:
        return Retries(ATTEMPTS, FIRST_WAIT_SECONDS).run(attempt, cancelled)
    except GaveUp as error:
        raise DatasetError(f"cannot {what}: {error} (tried {error.attempts} times)") from error.__cause__


class Store:
    """A folder, local or remote. It holds no connection, so it pickles and survives a fork."""

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        url = os.fspath(url)
        self.local = is_local(url)
        self.url = local_path(url) if self.local else url.rstrip("/")
        self.options = dict(options or {})

    def __str__(self) -> str:
        return redact(self.url)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def locate(self, name: str) -> tuple[Any, str]:
        return filesystem(self.url_of(name), self.options)

    def size(self, name: str) -> int:
        def ask() -> int:
            if self.local:
                return os.stat(self.url_of(name)).st_size
            fs, path = self.locate(name)
            return fs.size(path) or 0  # A web server need not say.

        return retrying(ask, f"read {self.url_of(name)}")

    def read(
        self, name: str, start: int | None = None, end: int | None = None, cancelled: threading.Event | None = None
    ) -> bytes:
        """The whole file; or at most its first `end` bytes; or exactly the bytes from `start` up to `end`."""
        if start is not None and start == end:
            return b""  # S3 would answer an empty range with the whole object.

        def fetch() -> bytes:
            fs, path = self.locate(name)
            try:
                data = fs.cat_file(path, start=start, end=end)  # By position, s3fs would take a version.
            except OSError as error:
                if error.errno == errno.EINVAL and end is not None:  # What s3fs makes of a range past the end.
                    if start is None and fs.size(path) == 0:
                        return b""
                    self._require_size(name, fs.size(path), 0 if start is None else end)
                raise
            if start is not None and end is not None and len(data) != end - start:
                self._require_size(name, fs.size(path), end)
                hint = "; the server must support Range requests" if len(data) > end - start else ""
                raise OSError(f"asked for {end - start:,} bytes at {start:,} and got {len(data):,}{hint}")
            return data

        return retrying(fetch, f"read {self.url_of(name)}", cancelled)

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from a local file. Fresh memory for each read would cost more than the reading does."""

        def fill() -> None:
            descriptor = os.open(self.url_of(name), os.O_RDONLY)
            try:
                filled = 0
                while filled < len(buffer):
                    count = os.preadv(descriptor, [buffer[filled:]], start + filled)
                    if not count:
                        self._require_size(name, os.fstat(descriptor).st_size, start + len(buffer))
                        raise OSError("it changed while it was being read")
                    filled += count
            finally:
                os.close(descriptor)

        retrying(fill, f"read {self.url_of(name)}")

    def _require_size(self, name: str, size: int, needed: int) -> None:
        if size < needed:
            raise DatasetError(
                f"{self.url_of(name)} has {size:,} bytes, where at least {needed:,} were expected. "
                "It was cut short or replaced: copy it again."
            )
