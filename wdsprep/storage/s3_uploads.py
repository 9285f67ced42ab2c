"""Uploads to S3, in which each part is tried again alone. s3fs would send the whole file again."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any

from train_io.arithmetic import ceil_div
from train_io.errors import DatasetError, NotFoundError
from train_io.store.client import Client, concurrently
from train_io.store.storage import read_stamp

PART_BYTES = 32 << 20
_PARALLEL_PARTS = 4
_MOST_PARTS = 10_000
_SLOW_BYTES_A_SECOND = 250_000
_SECONDS_FOR_LATE_PARTS = 10

Read = Callable[[int, int], bytes]  # An object's bytes, from a start up to an end.


def upload(client: Client, url: str, read: Read, size: int, before_retry: Callable[[], None] | None) -> None:
    """An upload in parts that fails is aborted. `before_retry` is as for `Client.retrying`."""

    def call(client: Client, method: str, **arguments: Any) -> Any:
        return client.request(url, _s3_call(method, **arguments), "write", before_retry)

    def send_part(number: int, cancelled: threading.Event) -> dict[str, Any]:
        ended: Future[None] = Future()
        begun_parts.append(ended)
        try:
            if cancelled.is_set():  # The abort may not have seen this part.
                raise CancelledError
            part = {"UploadId": upload_id, "PartNumber": number, "Body": read(*ranges[number - 1])}
            return {"PartNumber": number, "ETag": call(client.until(cancelled), "upload_part", **part)["ETag"]}
        finally:
            ended.set_result(None)

    begun_parts: list[Future[None]] = []
    ranges = _part_ranges(size)
    if len(ranges) == 1:
        call(client, "put_object", Body=read(0, size))
        return
    upload_id = call(client, "create_multipart_upload")["UploadId"]
    try:
        parts = concurrently(send_part, range(1, len(ranges) + 1), _PARALLEL_PARTS)
        call(client, "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
    except NotFoundError:
        # The upload is gone. Either it was completed and the reply was lost, or someone aborted it.
        with contextlib.suppress(NotFoundError):
            if read_stamp(client, url).size == size:
                return
        raise DatasetError(f"cannot write {url}: something else aborted its upload") from None
    except Exception:
        wait(begun_parts, _SECONDS_FOR_LATE_PARTS)  # A part that arrives during the abort can outlive it.
        with contextlib.suppress(DatasetError):  # The patience may be used up. A rerun aborts what is left.
            Client(url, client.options, patience=0).request(url, _s3_call("abort_multipart_upload", UploadId=upload_id))
        raise


def etag(read: Read, size: int) -> str:
    """What S3 gives the object: its MD5, or the MD5 of its parts' MD5s."""
    digests = [_md5(read(start, end)) for start, end in _part_ranges(size)]
    return digests[0].hex() if len(digests) == 1 else f"{_md5(b''.join(digests)).hex()}-{len(digests)}"


def abort_uploads(client: Client, folder_url: str, names: set[str]) -> None:
    """A killed writer leaves the parts of large uploads behind, unseen and still billed."""

    def abort(fs: Any, path: str) -> None:
        bucket, _, prefix = path.rstrip("/").partition("/")
        for upload in fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
            if upload["Key"].removeprefix(prefix).lstrip("/") in names:
                fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    with contextlib.suppress(DatasetError):  # It takes a permission that writers do not always have.
        client.request(folder_url, abort, "abort uploads in")


def _part_ranges(size: int) -> list[tuple[int, int]]:
    if size < 2 * PART_BYTES:
        return [(0, size)]
    part_bytes = max(PART_BYTES, ceil_div(size, _MOST_PARTS))
    return [(start, min(start + part_bytes, size)) for start in range(0, size, part_bytes)]


def _s3_call(method: str, **arguments: Any) -> Callable[[Any, str], Any]:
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


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()
