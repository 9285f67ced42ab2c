"""Reading over HTTP: five attempts, waiting as long as a rate limit asks, and none more after a permanent error."""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import requests
import urllib3
import xxhash

from train_io.errors import redact
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.access import changed
from wdsprep.sources.find.hub import settings
from wdsprep.sources.types import BY_CONTENT, InputFile

T = TypeVar("T")
ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 3600
_TIMEOUT_SECONDS = (10, 60)
_CHUNK_BYTES = 1 << 16  # A cut connection loses at most this much.
_BROKEN = (requests.RequestException, urllib3.exceptions.HTTPError)
_sessions = threading.local()


class Refused(WdsprepError):
    """An answer that asking again would not change."""

    def __init__(self, url: str, status: int, code: str) -> None:
        fix = {401: "It needs a valid token or key", 403: "Access is denied, or the link has expired"}
        if url.startswith(settings.endpoint()) and status in fix:
            fix[status] = (
                "If it is gated, accept its terms on its Hub page; and set HF_TOKEN to a token that may read it"
            )
        super().__init__(f"cannot read {url}: HTTP {status}. {fix.get(status, 'Check the address')}")
        self.status, self.code = status, code

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WdsprepError, (str(self),)  # It may be raised in a worker.


class Unreachable(WdsprepError):
    """Every attempt failed."""


class Passing(Exception):
    """A fault that may be gone at the next attempt."""

    def __init__(self, problem: str, wait: float | None = None, *, limited: bool = False) -> None:
        super().__init__(problem)
        self.wait, self.limited = wait, limited


class Client:
    def __init__(self, source: Source, stop: threading.Event | None = None) -> None:
        self._headers: Mapping[str, str] = source.storage_options.get("headers", {})
        self._stop = stop or threading.Event()

    def retrying(self, action: Callable[[], T], url: str, attempts: int = ATTEMPTS) -> T:
        for attempt in range(1, attempts + 1):
            try:
                return action()
            except (Passing, *_BROKEN) as fault:
                self._pause(fault, url, attempt, attempts)
        raise AssertionError

    def get(self, url: str, attempts: int = ATTEMPTS) -> requests.Response:
        """A small answer, read whole."""
        return self.retrying(lambda: self._ask(url, {}, stream=False), url, attempts)

    def describe(self, url: str) -> InputFile:
        def probe() -> InputFile | None:
            with self._ask(url, {"Range": "bytes=0-0"}) as answer:
                size, version = _size(answer), _version(answer)
                if size is None or not version:
                    return None
                return InputFile(url, size, f"{size}-{version}", ranges=answer.status_code == 206)

        def read_through() -> InputFile:
            digest, size = xxhash.xxh3_128(), 0
            with self._ask(url, {}) as answer:
                for chunk in answer.raw.stream(_CHUNK_BYTES, decode_content=False):
                    digest.update(chunk)
                    size += len(chunk)
            return InputFile(url, size, f"{BY_CONTENT}{digest.hexdigest()}", ranges=False)

        return self.retrying(probe, url) or self.retrying(read_through, url)

    def chunks(self, file: InputFile, start: int, end: int) -> Iterator[bytes]:
        """Those bytes of the file. After a cut, it goes on from where it was."""
        attempt = 0
        while start < end:
            try:
                with self._ask(file.url, {"Range": f"bytes={start}-{end - 1}"}) as answer:
                    _check_unchanged(file, answer)
                    position = _first_byte(answer)
                    for chunk in answer.raw.stream(_CHUNK_BYTES, decode_content=False):
                        if position <= start and (wanted := chunk[start - position : end - position]):
                            yield wanted
                            start, attempt = start + len(wanted), 0
                        position += len(chunk)
                        if start == end and answer.status_code != 206:
                            break
                if start < end:
                    raise Passing("the answer ended early")
            except (Passing, *_BROKEN) as fault:
                attempt += 1
                self._pause(fault, file.url, attempt, ATTEMPTS)

    def _ask(self, url: str, headers: dict[str, str], *, stream: bool = True) -> requests.Response:
        if getattr(_sessions, "process", None) != os.getpid():  # Connections must not cross a fork.
            _sessions.process, _sessions.session = os.getpid(), requests.Session()
        if stream:  # Sizes and ranges must be those of the file itself.
            headers["Accept-Encoding"] = "identity"
        headers = {**settings.authorization(url), **self._headers, **headers}
        try:
            answer = _sessions.session.get(url, headers=headers, stream=stream, timeout=_TIMEOUT_SECONDS)
        except (ValueError, requests.exceptions.SSLError) as error:
            problem = (
                "the address or a header is malformed" if isinstance(error, ValueError) else "its TLS check failed"
            )
            raise WdsprepError(f"cannot read {url}: {problem}") from None
        status = answer.status_code
        if status < 300 or status == 416:  # 416: the file is shorter than the range, as an empty one is.
            return answer
        answer.close()
        if status in (408, 429) or status >= 500:
            raise Passing(f"HTTP {status}", _asked_wait(answer), limited=status == 429)
        raise Refused(url, status, answer.headers.get("X-Error-Code", ""))

    def _pause(self, fault: Exception, url: str, attempt: int, attempts: int) -> None:
        # The libraries' own messages and tracebacks quote the URL with its signature.
        if not isinstance(fault, Passing):
            timed_out = isinstance(fault, requests.Timeout | urllib3.exceptions.TimeoutError)
            fault = Passing("the server did not answer in time" if timed_out else "the connection failed or was cut")
        wait = FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * (8 if fault.limited else 1) * random.uniform(0.75, 1)
        wait = wait if fault.wait is None else max(fault.wait, FIRST_WAIT_SECONDS)
        if attempt >= attempts or wait > _LONGEST_WAIT_SECONDS:
            raise Unreachable(f"cannot read {url}: {fault}, at attempt {attempt}. Try again later") from None
        note(f"{redact(url)}: {fault}; trying again in {wait:.0f} s")
        if self._stop.wait(wait):
            raise Unreachable(f"stopped reading {url}") from None


class Fetcher:
    """Ranges of one file. From a server that ignores ranges, one answer is kept open and read forwards."""

    def __init__(self, source: Source, file: InputFile) -> None:
        self._client, self._file = Client(source), file
        self._chunks: Iterator[bytes] | None = None
        self._held, self._held_at = bytearray(), 0

    def __call__(self, start: int, end: int) -> bytes:
        if self._file.ranges:
            return b"".join(self._client.chunks(self._file, start, end))
        if self._chunks is None or not self._held_at <= start <= self._held_at + len(self._held):
            self._chunks = self._client.chunks(self._file, start, self._file.size)
            self._held, self._held_at = bytearray(), start
        del self._held[: start - self._held_at]
        self._held_at = start
        while len(self._held) < end - start:
            self._held += next(self._chunks)
        return bytes(self._held[: end - start])


def _size(answer: requests.Response) -> int | None:
    ranged = answer.status_code in (206, 416)
    size = answer.headers.get("Content-Range" if ranged else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version(answer: requests.Response) -> str:
    return answer.headers.get("ETag", "").removeprefix("W/").strip('"') or answer.headers.get("Last-Modified", "")


def _first_byte(answer: requests.Response) -> int:
    found = re.match(r"bytes (\d+)-", answer.headers.get("Content-Range", "")) if answer.status_code == 206 else None
    return int(found[1]) if found else 0


def _check_unchanged(file: InputFile, answer: requests.Response) -> None:
    if answer.status_code == 416 or _size(answer) not in (None, file.size):
        raise changed(file)
    if not file.stamp.startswith(BY_CONTENT) and file.stamp != f"{file.size}-{_version(answer)}":
        raise changed(file)


def _asked_wait(answer: requests.Response) -> float | None:
    """The seconds that Retry-After or the Hub's RateLimit header asks for."""
    waits = []
    if (after := answer.headers.get("Retry-After", "").strip()).isdecimal():
        waits.append(float(after))
    elif after:
        with suppress(ValueError):
            waits.append(parsedate_to_datetime(after).timestamp() - time.time())
    if limit := re.search(r"\br=0\s*;\s*t=(\d+)", answer.headers.get("RateLimit", "")):
        waits.append(float(limit[1]))
    return max(waits, default=None)
