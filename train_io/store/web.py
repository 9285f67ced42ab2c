"""Reading from web servers and from the Hub's repositories, which are one too.

fsspec's HTTP file system hides the headers of a good answer, so it can tell neither a replaced file nor a server that
ignores ranges. The Hub's own file system spends API calls on every file.
"""

import functools
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import requests
import urllib3
import xxhash

from train_io.errors import ChangedError, DatasetError
from train_io.store.client import Client
from train_io.store.faults import Fault, PassingError, fault_of_status
from train_io.store.filesystems import CONNECTIONS, Stamp, hub_endpoint, is_hub_repository

CONNECT_SECONDS, ANSWER_SECONDS = 10, 60
_LONGEST_ASKED_SECONDS = 3600
_CHUNK_BYTES = 1 << 18  # A cut connection loses at most this much.
_PARTIAL, _PAST_THE_END = 206, 416  # The statuses that answer a range. An empty file gets the second.
_FIXES = {401: "It needs a valid token or key", 403: "Access is denied, or the link has expired"}

Options = Mapping[str, Any]


class WebFile(NamedTuple):
    stamp: Stamp  # Its version is empty if no header gives one.
    ranges: bool  # False if it can only be read from the start.
    digest: str = ""  # Of its bytes, if they had to be read through.


def describe(client: Client, url: str, *, identify: bool = False) -> WebFile:
    """The file is read through if its server does not give a size or, with `identify`, a version."""

    def attempt() -> WebFile:
        with _explaining(url), _get(url, client.options, "bytes=0-0") as answer:
            size, version = _size(answer), _version(answer)
        if size is not None and (version or not identify):
            return WebFile(Stamp(size, version), ranges=answer.status_code == _PARTIAL)
        digest, size = xxhash.xxh3_128(), 0
        with _explaining(url), _get(url, client.options, None) as answer:
            for chunk in answer.raw.stream(_CHUNK_BYTES, decode_content=False):
                digest.update(chunk)
                size += len(chunk)
        return WebFile(Stamp(size, ""), ranges=False, digest=digest.hexdigest())

    return client.retrying(attempt, f"read {url}")


def read(url: str, options: Options, start: int | None, end: int | None) -> bytes | None:
    """One attempt at the bytes from `start` up to `end`, or the file's end. None if the server sends another range."""
    first = start or 0
    with _explaining(url), _get(url, options, None if end is None else f"bytes={first}-{end - 1}") as answer:
        if answer.status_code == _PAST_THE_END:
            return b""
        if _first_byte(answer) != first:
            return None
        data = bytearray()
        for chunk in answer.iter_content(4 * _CHUNK_BYTES):
            data += chunk
            if end is not None and len(data) > end - first:  # The server ignores the range's end.
                del data[end - first :]
                break
        return bytes(data)


class WebReader:
    """Ranges of one version of a file. Without `ranges`, one answer is kept open and read forwards."""

    def __init__(self, client: Client, url: str, stamp: Stamp, ranges: bool) -> None:
        self._client, self._url, self._stamp, self._ranges = client, url, stamp, ranges
        self._answer: requests.Response | None = None
        self._position = 0  # In the file, of the open answer's next byte.

    def fetch(self, start: int, end: int) -> bytes:
        """After a cut, it goes on from where it was, with fresh patience."""
        chunks = []
        while start < end:
            chunks.append(self._client.retrying(functools.partial(self._read_chunk, start, end), f"read {self._url}"))
            start += len(chunks[-1])
        if self._ranges:
            self._answer = None
        return b"".join(chunks)

    def _read_chunk(self, start: int, end: int) -> bytes:
        answer, self._answer = self._answer, None  # It is put back only if it does not fail.
        with _explaining(self._url):
            if answer is None or answer.raw.isclosed() or start < self._position:
                answer = self._open(start, end if self._ranges else self._stamp.size)
            while self._position <= start:  # All but the last chunk lie before the range.
                chunk_end = start if self._position < start else end
                chunk = answer.raw.read(min(chunk_end - self._position, _CHUNK_BYTES), decode_content=False)
                if not chunk:
                    raise ConnectionError("the answer ended early")
                self._position += len(chunk)
        self._answer = answer
        return chunk

    def _open(self, start: int, end: int) -> requests.Response:
        answer = _get(self._url, self._client.options, f"bytes={start}-{end - 1}")
        is_same_size = answer.status_code != _PAST_THE_END and _size(answer) in (None, self._stamp.size)
        if not is_same_size or self._stamp.version not in ("", _version(answer)):
            raise ChangedError.of(self._url)
        self._position = _first_byte(answer)
        if self._position > start:
            raise PassingError("the server sent another range", Fault.UNCLEAR)
        return answer


class _Refusal(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}. {_FIXES.get(status, 'Check the address')}")
        self.status = status


def busy_error(status: int, headers: Mapping[str, str]) -> PassingError:
    """With the pause that the server asks for, in Retry-After or in the Hub's RateLimit."""
    pauses = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    retry_after = headers.get("Retry-After", "").strip()  # Seconds, or a date.
    with suppress(ValueError):
        is_seconds = retry_after.isdecimal()
        pauses.append(int(retry_after) if is_seconds else parsedate_to_datetime(retry_after).timestamp() - time.time())
    return PassingError(f"HTTP {status}", Fault.BUSY, min(max(pauses, default=0), _LONGEST_ASKED_SECONDS))


def connection_error(error: BaseException, url: str) -> Exception:
    """What to raise in place of an HTTP library's error, whose message would quote the URL with its signature."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):  # Any other failure of TLS is a broken connection.
        return DatasetError(f"cannot read {url}: its certificate is not trusted. Name its issuer's in SSL_CERT_FILE")
    if isinstance(error, ValueError):
        return DatasetError(f"cannot read {url}: the address or a header is malformed")
    return ConnectionError("the connection failed, timed out or was cut")


@contextmanager
def _explaining(url: str) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise connection_error(error, url) from None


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
    address = _hub_address(url, options) if is_hub_repository(url) else url
    given = {**options.get("client_kwargs", {}), **options}  # fsspec takes these in either place.
    headers = _hub_authorization(address, options) | dict(given.get("headers") or {})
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
    raise busy_error(status, answer.headers) if fault_of_status(status) is Fault.BUSY else _Refusal(status)


@functools.cache
def _session(process: int) -> requests.Session:
    """One for each process, as a fork cannot share connections."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * CONNECTIONS))
    return session


def _hub_address(url: str, options: Options) -> str:
    """hf://datasets/a/b@v1/c.tar gives https://huggingface.co/datasets/a/b/resolve/v1/c.tar."""
    from huggingface_hub import hf_hub_url, parse_hf_uri

    file, endpoint = parse_hf_uri(url), hub_endpoint(options)
    return hf_hub_url(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision, endpoint=endpoint)


def _hub_authorization(address: str, options: Options) -> dict[str, str]:
    """The token goes to the Hub and to no other host. It is looked up for each request, so it may change in a run."""
    if not address.startswith(f"{hub_endpoint(options)}/"):
        return {}
    from huggingface_hub import get_token

    token = options.get("token")
    if token in (None, True):
        token = get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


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
