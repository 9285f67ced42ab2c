"""Reading over HTTP, one attempt at a time. fsspec's file system reports every failure as a missing file."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import requests
import urllib3
import xxhash

from train_io.errors import ChangedError, DatasetError
from train_io.store import hub
from train_io.store.faults import is_busy
from train_io.store.filesystems import CONNECTIONS, is_hub_repository
from train_io.store.retries import PassingFault

CONNECT_SECONDS, ANSWER_SECONDS = 10, 60
_CHUNK_BYTES = 1 << 16  # A cut connection loses at most this much.
_PARTIAL, _PAST_THE_END = 206, 416  # The statuses that answer a range. An empty file gets the second.
_FIXES = {401: "It needs a valid token or key", 403: "Access is denied, or the link has expired"}

Options = Mapping[str, Any]


class Refusal(Exception):
    """A status that is neither a success nor a busy server's."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}. {_FIXES.get(status, 'Check the address')}")
        self.status = status


def connection_fault(error: Exception, url: str) -> Exception:
    """What to raise in place of an HTTP library's error, whose message would quote the URL with its signature."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):  # Any other failure of TLS is a broken connection.
        return DatasetError(f"cannot read {url}: its certificate is not trusted. Name its issuer's in SSL_CERT_FILE")
    if isinstance(error, ValueError):
        return DatasetError(f"cannot read {url}: the address or a header is malformed")
    return ConnectionError("the connection failed, timed out or was cut")


def raise_if_busy(status: int, headers: Mapping[str, str]) -> None:
    if not is_busy(status):
        return
    retry_after = headers.get("Retry-After", "").strip()  # Seconds, or a date.
    waits = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    with suppress(ValueError):
        is_seconds = retry_after.isdecimal()
        waits.append(int(retry_after) if is_seconds else parsedate_to_datetime(retry_after).timestamp() - time.time())
    raise PassingFault(f"HTTP {status}", rate_limited=status == 429, asked_seconds=max(waits, default=None))


@dataclass(frozen=True)
class WebFile:
    url: str
    size: int
    version: str  # Empty if no header can confirm it.
    ranges: bool  # False on a server that can only send it from the start.
    digest: str = ""  # Of its bytes, if they had to be read through.


def describe(url: str, options: Options, *, identify: bool = False) -> WebFile:
    """The file is read through if its server does not give a size or, with `identify`, a version."""
    with _explaining(url), _get(url, options, "bytes=0-0") as answer:
        size, version = _size(answer), _version(answer)
    if size is not None and (version or not identify):
        return WebFile(url, size, version, ranges=answer.status_code == _PARTIAL)
    digest, size = xxhash.xxh3_128(), 0
    with _explaining(url), _get(url, options, None) as answer:
        for chunk in answer.raw.stream(_CHUNK_BYTES, decode_content=False):
            digest.update(chunk)
            size += len(chunk)
    return WebFile(url, size, "", ranges=False, digest=digest.hexdigest())


def read(url: str, options: Options, start: int | None, end: int | None) -> bytes | None:
    """The bytes from `start` up to `end`, or up to the file's end. None if the server sends another range."""
    first = start or 0
    with _explaining(url), _get(url, options, None if end is None else f"bytes={first}-{end - 1}") as answer:
        if answer.status_code == _PAST_THE_END:
            return b""
        if _first_byte(answer) != first:
            return None
        data = bytearray()
        for chunk in answer.iter_content(16 * _CHUNK_BYTES):
            data += chunk
            if end is not None and len(data) > end - first:  # The server ignores the range's end.
                del data[end - first :]
                break
        return bytes(data)


class WebReader:
    """Ranges of one version of a file. From a server that ignores ranges, one answer is kept open and read forwards.

    `retrying` runs each step that may fail.
    """

    def __init__(self, file: WebFile, options: Options, retrying: Callable[[Callable[[], bytes]], bytes]) -> None:
        self._file, self._options, self._retrying = file, options, retrying
        self._answer: requests.Response | None = None
        self._position = 0  # In the file, of the open answer's next byte.

    def fetch(self, start: int, end: int) -> bytes:
        """After a cut, it goes on from where it was, with fresh attempts."""
        chunks = []
        while start < end:
            chunks.append(self._retrying(functools.partial(self._read_chunk, start, end)))
            start += len(chunks[-1])
        if self._file.ranges:
            self._answer = None
        return b"".join(chunks)

    def _read_chunk(self, start: int, end: int) -> bytes:
        answer, self._answer = self._answer, None  # It is put back only if it does not fail.
        with _explaining(self._file.url):
            if answer is None or answer.raw.isclosed() or start < self._position:
                answer = self._open(start, end)
            while self._position <= start:  # All but the last chunk lie before the range.
                chunk_end = start if self._position < start else end
                chunk = answer.raw.read(min(chunk_end - self._position, _CHUNK_BYTES), decode_content=False)
                if not chunk:
                    raise PassingFault("the answer ended early")
                self._position += len(chunk)
        self._answer = answer
        return chunk

    def _open(self, start: int, end: int) -> requests.Response:
        file = self._file
        answer = _get(file.url, self._options, f"bytes={start}-{(end if file.ranges else file.size) - 1}")
        same_version = file.version in ("", _version(answer))
        if answer.status_code == _PAST_THE_END or _size(answer) not in (None, file.size) or not same_version:
            raise ChangedError.of(file.url)
        self._position = _first_byte(answer)
        if self._position > start:
            raise PassingFault("the server sent another range")
        return answer


@contextmanager
def _explaining(url: str) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise connection_fault(error, url) from None


@functools.cache
def _session(process: int) -> requests.Session:
    """One for each process, as a fork cannot share connections."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * CONNECTIONS))
    return session


def unused_options(url: str, options: Options) -> list[str]:
    """Those that no request would act on."""
    known = {"headers", "auth", "params", "cookies"} | ({"token", "endpoint"} if is_hub_repository(url) else set())
    given = {**options.get("client_kwargs", {}), **options, "client_kwargs": None}
    return [
        name
        for name, value in given.items()
        if name not in known and value is not None and not (name == "ssl" and isinstance(value, bool))
    ]


def _get(url: str, options: Options, byte_range: str | None) -> requests.Response:
    address = hub.web_address(url, options) if is_hub_repository(url) else url
    given = {**options.get("client_kwargs", {}), **options}  # fsspec takes these in either place.
    headers = hub.authorization(address, options) | dict(given.get("headers") or {})
    headers["Accept-Encoding"] = "identity"  # Sizes must be those of the file itself.
    if byte_range:
        headers["Range"] = byte_range
    trusted = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
    answer = _session(os.getpid()).get(
        address,
        headers=headers,
        params=given.get("params"),
        cookies=given.get("cookies"),
        auth=tuple(given["auth"][:2]) if given.get("auth") else None,
        verify=False if given.get("ssl") is False else trusted,
        timeout=(CONNECT_SECONDS, ANSWER_SECONDS),
        stream=True,
    )
    status = answer.status_code
    if status < 300 or status == _PAST_THE_END:
        return answer
    answer.close()
    raise_if_busy(status, answer.headers)
    raise Refusal(status)


def _first_byte(answer: requests.Response) -> int:
    found = re.match(r"bytes (\d+)-", answer.headers.get("Content-Range", ""))
    return int(found[1]) if found and answer.status_code == _PARTIAL else 0


def _size(answer: requests.Response) -> int | None:
    """Of the whole file."""
    header = "Content-Range" if answer.status_code in (_PARTIAL, _PAST_THE_END) else "Content-Length"
    size = answer.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version(answer: requests.Response) -> str:
    return answer.headers.get("ETag", "").removeprefix("W/").strip('"') or answer.headers.get("Last-Modified", "")
