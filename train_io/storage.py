"""Checked reads from a folder on any fsspec file system."""

import os
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from train_io.errors import DatasetError, NotFoundError, redact

T = TypeVar("T")
ATTEMPTS = 5
FIRST_WAIT_SECONDS = 0.2


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def filesystem(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of `url` and the path on it. Never keep it: one inherited through a fork does not work."""
    import fsspec

    if is_local(url):
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    options = dict(options or {})
    if url.startswith(("s3://", "s3a://")):
        # A cached listing hides files that other processes wrote.
        options.setdefault("use_listings_cache", False)
        # Some stores reject botocore's checksum headers, and we check all bytes ourselves.
        options["config_kwargs"] = {
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **options.get("config_kwargs", {}),
        }
    return fsspec.core.url_to_fs(url, **options)


def retrying(action: Callable[[], T], what: str) -> T:
    """Run a remote `action`, again after passing faults. `what` completes "cannot ...", as in "read s3://a/b"."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return action()
        except DatasetError:
            raise
        except FileNotFoundError as error:
            raise NotFoundError(f"cannot {what}: it does not exist") from error
        except Exception as error:
            if attempt == ATTEMPTS or isinstance(error, PermissionError):
                raise DatasetError(f"cannot {what}: {error}") from error
            time.sleep(FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1))
    raise AssertionError


class Store:
    """A folder, local or remote. It holds no connection, so it pickles and survives a fork."""

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        url = os.fspath(url)
        self.local = is_local(url)
        self.url = filesystem(url)[1] if self.local else url.rstrip("/")
        self.options = dict(options or {})

    def __str__(self) -> str:
        return redact(self.url)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def locate(self, name: str) -> tuple[Any, str]:
        return filesystem(self.url_of(name), self.options)

    def size(self, name: str) -> int:
        fs, path = self.locate(name)
        return retrying(lambda: fs.size(path), f"read {self.url_of(name)}")

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """The whole file, or exactly the bytes from `start` up to `end`."""
        fs, path = self.locate(name)

        def fetch() -> bytes:
            data = fs.cat_file(path, start, end)
            if start is not None and end is not None and len(data) != end - start:
                raise OSError(f"asked for {end - start} bytes at {start} and got {len(data)}")
            return data

        return retrying(fetch, f"read {self.url_of(name)}")
