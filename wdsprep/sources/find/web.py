"""Reading over HTTP. fsspec's file system is no help: it reports every failure as a missing file."""

import functools
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import requests
import urllib3
import xxhash

from train_io.retries import GaveUp, PassingFault, Retries
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.hub import settings
from wdsprep.sources.find.stamps import changed_error
from wdsprep.sources.types import BY_CONTENT, InputFile

T = TypeVar("T")
ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0
CONNECT_SECONDS, ANSWER_SECONDS = 10, 60
_CHUNK_BYTES = 1 << 16  # A cut connection loses at most this much.
_PARTIAL, _PAST_THE_END = 206, 416  # The statuses that answer a range. An empty file gets the second.


class Unreachable(WdsprepError):
    """Every attempt failed."""


def retrying(action: Callable[[], T], url: str, attempts: int = ATTEMPTS, stop: threading.Event | None = None) -> T:
    """Run `action`, again after a broken connection or a PassingFault, with a note at each pause."""

    def attempt() -> T:
        try:
            return action()
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise connection_fault(error, url) from None

    def note_pause(fault: PassingFault, seconds: float) -> None:
        note(f"{url} failed: {fault}; trying again in {seconds:.0f} s")

    try:
        return Retries(attempts, FIRST_WAIT_SECONDS, note_pause).run(attempt, stop)
    except GaveUp as error:
        raise Unreachable(f"cannot read {url}: {error}, at attempt {error.attempts}. Try again later") from None


def connection_fault(error: Exception, url: str) -> Exception:
    """What to raise in place of an HTTP library's error, whose message would quote the URL with its signature."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):  # Any other failure of TLS is a broken connection.
        return WdsprepError(f"cannot read {url}: its certificate is not trusted. Name its issuer's in SSL_CERT_FILE")
    if isinstance(error, ValueError):
        return WdsprepError(f"cannot read {url}: the address or a header is malformed")
    return PassingFault("the connection failed, timed out or was cut")


def raise_if_passing(status: int, headers: Mapping[str, str]) -> None:
    if status not in (408, 429) and status < 500:
        return
    retry_after = headers.get("Retry-After", "").strip()  # Seconds, or a date.
    waits = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    with suppress(ValueError):
        is_seconds = retry_after.isdecimal()
        waits.append(int(retry_after) if is_seconds else parsedate_to_datetime(retry_after).timestamp() - time.time())
    raise PassingFault(f"HTTP {status}", rate_limited=status == 429, asked_seconds=max(waits, default=None))


def web_file(source: Source, url: str) -> InputFile:
    """The file at `url`. If its server does not give a size and a version, it is read through and hashed."""

    def describe() -> InputFile:
        with _get(source, url, "bytes=0-0") as answer:
            size, version = _size(answer), _version(answer)
        if size is not None and version:
            return InputFile(url, size, f"{size}-{version}", ranges=answer.status_code == _PARTIAL)
        digest, size = xxhash.xxh3_128(), 0
        with _get(source, url, None) as answer:
            for chunk in answer.raw.stream(_CHUNK_BYTES, decode_content=False):
                digest.update(chunk)
                size += len(chunk)
        return InputFile(url, size, BY_CONTENT + digest.hexdigest(), ranges=False)

    return retrying(describe, url)


class WebReader:
    """Ranges of one file. From a server that ignores ranges, one answer is kept open and read forwards."""

    def __init__(self, source: Source, file: InputFile) -> None:
        self._source, self._file = source, file
        self._answer: requests.Response | None = None
        self._position = 0  # In the file, of the open answer's next byte.

    def fetch(self, start: int, end: int) -> bytes:
        """After a cut, it goes on from where it was, with fresh attempts."""
        chunks = []
        while start < end:
            chunks.append(retrying(functools.partial(self._read_chunk, start, end), self._file.url))
            start += len(chunks[-1])
        if self._file.ranges:
            self._answer = None
        return b"".join(chunks)

    def _read_chunk(self, start: int, end: int) -> bytes:
        answer, self._answer = self._answer, None  # It is put back only if it does not fail.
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
        answer = _get(self._source, file.url, f"bytes={start}-{(end if file.ranges else file.size) - 1}")
        same_version = file.stamp.startswith(BY_CONTENT) or file.stamp == f"{file.size}-{_version(answer)}"
        if answer.status_code == _PAST_THE_END or _size(answer) not in (None, file.size) or not same_version:
            raise changed_error(file)
        first_byte = re.match(r"bytes (\d+)-", answer.headers.get("Content-Range", ""))
        self._position = int(first_byte[1]) if first_byte and answer.status_code == _PARTIAL else 0
        if self._position > start:
            raise PassingFault("the server sent another range")
        return answer


@functools.lru_cache(maxsize=64)
def _session(process: int, thread: int) -> requests.Session:
    """One for each process and thread, as they cannot share connections."""
    return requests.Session()


def _get(source: Source, url: str, byte_range: str | None) -> requests.Response:
    headers = settings.authorization(url) | source.storage_options.get("headers", {})
    headers |= {"Range": byte_range, "Accept-Encoding": "identity"}  # Sizes must be those of the file itself.
    trusted = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
    session = _session(os.getpid(), threading.get_ident())
    answer = session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, ANSWER_SECONDS), verify=trusted)
    status = answer.status_code
    if status < 300 or status == _PAST_THE_END:
        return answer
    answer.close()
    raise_if_passing(status, answer.headers)
    fixes = {401: "It needs a valid token or key", 403: "Access is denied, or the link has expired"}
    if url.startswith(settings.endpoint()):
        fixes = dict.fromkeys(fixes, settings.ACCESS_FIX)
    raise WdsprepError(f"cannot read {url}: HTTP {status}. {fixes.get(status, 'Check the address')}")


def _size(answer: requests.Response) -> int | None:
    """Of the whole file."""
    header = "Content-Range" if answer.status_code in (_PARTIAL, _PAST_THE_END) else "Content-Length"
    size = answer.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version(answer: requests.Response) -> str:
    return answer.headers.get("ETag", "").removeprefix("W/").strip('"') or answer.headers.get("Last-Modified", "")
