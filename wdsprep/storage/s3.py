"""Uploads and bulk deletes on S3, as single calls through s3fs, so that `Client` can try each again alone.

s3fs's own `put_file` gives up the whole file at one status 500 or after two seconds of 503s, sends no MD5, and aborts
while parts are on their way. Its `rm` takes names for patterns, so "a [1]/b" would delete "a 1/b".
"""

import base64
import contextlib
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from train_io.arithmetic import ceil_div
from train_io.errors import DatasetError, NotFoundError
from train_io.store.client import Client, concurrently
from train_io.store.files import read_stamp

PART_BYTES = 32 << 20
DELETES_A_REQUEST = 1000  # The most that S3 takes.
_PARALLEL_PARTS = 4
_MOST_PARTS = 10_000
_SLOW_BYTES_A_SECOND = 250_000
_SECONDS_FOR_LATE_PARTS = 10  # A part that arrives during the abort can outlive it.
_EXPRESS_SUFFIX = "--x-s3"  # Ends the name of every bucket of S3 Express.


def upload(
    client: Client, url: str, read: Callable[[int, int], bytes], size: int, before_retry: Callable[[], None] | None
) -> str:
    """Store the `size` bytes that `read` gives by range. An upload in parts that fails is aborted.

    Returns the ETag that S3 gives those bytes: their MD5, or the MD5 of the parts' MD5s.
    """

    def call(client: Client, method: str, **arguments: Any) -> Any:
        return client.request(url, _object_call(method, **arguments), "write", before_retry)

    def send(client: Client, method: str, body: bytes, **arguments: Any) -> tuple[str, bytes]:
        md5 = _md5(body)
        return call(client, method, Body=body, **_checksum_argument(url, md5), **arguments).get("ETag"), md5

    def send_part(number: int, cancelled: threading.Event) -> tuple[str, bytes]:
        body = read((number - 1) * part_bytes, min(number * part_bytes, size))
        return send(client.until(cancelled), "upload_part", body, UploadId=upload_id, PartNumber=number)

    if size < 2 * PART_BYTES:
        _, md5 = send(client, "put_object", read(0, size))
        return md5.hex()
    part_bytes = max(PART_BYTES, ceil_div(size, _MOST_PARTS))
    numbers = range(1, ceil_div(size, part_bytes) + 1)
    upload_id = call(client, "create_multipart_upload")["UploadId"]
    try:
        etags, md5s = zip(*concurrently(send_part, numbers, _PARALLEL_PARTS, _SECONDS_FOR_LATE_PARTS), strict=True)
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in zip(numbers, etags, strict=True)]
        try:
            call(client, "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
        except NotFoundError:  # It may have been completed, and the reply lost.
            if read_stamp(client, url).size != size:
                raise
    except NotFoundError:
        raise DatasetError(f"cannot write {url}: something else aborted its upload") from None
    except Exception:
        with contextlib.suppress(DatasetError):  # The patience may be used up. A rerun aborts what is left.
            _impatient(client, url).request(url, _object_call("abort_multipart_upload", UploadId=upload_id))
        raise
    return f"{_md5(b''.join(md5s)).hex()}-{len(md5s)}"


def _checksum_argument(url: str, md5: bytes) -> dict[str, str]:
    """A bucket with Object Lock needs a checksum. This is the oldest kind, which only S3 Express refuses."""
    bucket = url.split("/")[2]
    return {} if bucket.endswith(_EXPRESS_SUFFIX) else {"ContentMD5": base64.b64encode(md5).decode()}


def _object_call(method: str, **arguments: Any) -> Callable[[Any, str], Any]:
    """The read timeout starts only once a body is sent, so a store that takes none would stall a request for ever."""
    sending_seconds = len(arguments.get("Body", b"")) / _SLOW_BYTES_A_SECOND

    def call(fs: Any, path: str) -> Any:
        nonlocal sending_seconds
        bucket, key, _ = fs.split_path(path)
        answer_seconds = fs.config_kwargs.get("read_timeout") or fs.read_timeout
        seconds = answer_seconds + sending_seconds if sending_seconds else None
        try:
            return fs.call_s3(method, Bucket=bucket, Key=key, timeout=seconds, **arguments)
        except TimeoutError:
            sending_seconds *= 2  # The line may only be slow.
            raise TimeoutError("the store did not take the data in time") from None

    return call


def abort_uploads(client: Client, folder_url: str, names: set[str]) -> None:
    """A killed writer leaves the parts of large uploads behind, unseen and still billed."""

    def abort(fs: Any, path: str) -> None:
        bucket, _, prefix = f"{path}/".partition("/")  # S3 Express takes only a prefix that ends in a slash.
        for upload in fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
            if upload["Key"].removeprefix(prefix) in names:
                fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    with contextlib.suppress(DatasetError):  # It takes a permission that writers do not always have.
        client.request(folder_url, abort, "abort uploads in")


def delete_in_batches(client: Client, folder_url: str, names: Sequence[str]) -> list[str]:
    """Returns the names that the store has not confirmed. It stops at the first request that fails."""
    left = dict.fromkeys(names)

    def delete(fs: Any, path: str) -> None:
        bucket, _, prefix = f"{path}/".partition("/")
        for start in range(0, len(names), DELETES_A_REQUEST):
            objects = [{"Key": prefix + name} for name in names[start : start + DELETES_A_REQUEST]]
            for deleted in fs.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects}).get("Deleted", []):
                left.pop(deleted["Key"].removeprefix(prefix), None)

    with contextlib.suppress(DatasetError):  # A store that cannot do it may look like a busy one.
        _impatient(client, folder_url).request(folder_url, delete, "delete in")
    return list(left)


def _impatient(client: Client, url: str) -> Client:
    return Client(url, client.options, patience=0)


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()
