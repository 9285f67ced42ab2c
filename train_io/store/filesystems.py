"""The kinds of URL, and each one's fsspec file system, which survives a change of keys and a fork."""

import contextlib
import math
import os
import re
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

CONNECTIONS = 32
RENEWAL_SECONDS = 5.0  # Between two new clients of one store. Each costs a lookup of credentials, and some 0.2 s.

_S3_SCHEMES = ("s3://", "s3a://")
_AZURE_SCHEMES = ("az://", "abfs://", "abfss://")
_BUCKET_SCHEMES = (*_S3_SCHEMES, *_AZURE_SCHEMES, "gs://", "gcs://")
# Each store has its own name for a file's version. The hashes come first, as they are the surest.
_HASH_KEYS = ("etag", "generation", "md5hash", "checksum", "blob_id", "crc")
_TIME_KEYS = ("lastmodified", "last_modified", "mtime", "created")
_HUB_FILE = re.compile(r"https?://[^?]+/resolve/[^/?]+/")

_renewed_at: dict[str, float] = {}
_replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By id: equal ones must all stay.
_held_for_fork: list[Any] = []
_inherited: list[Any] = []


class Stamp(NamedTuple):
    size: int
    version: str  # Changes when the file is written again.


def stamp_of(info: Mapping[str, Any]) -> Stamp:
    """`info` is what fsspec knows of a file. The fingerprints of sources hold the result, so it must never change."""
    known = {key.lower(): value for key, value in info.items() if value}
    version = next((str(known[key]).strip('"') for key in _HASH_KEYS + _TIME_KEYS if key in known), "")
    return Stamp(info["size"], version)


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_bucket(url: str) -> bool:
    return url.startswith(_BUCKET_SCHEMES)


def is_s3(url: str) -> bool:
    return url.startswith(_S3_SCHEMES)


def is_hub_repository(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def is_served_by_http(url: str) -> bool:
    return is_web(url) or is_hub_repository(url)


def is_on_hub(url: str) -> bool:
    """Also for a file's address there or on a mirror, as in https://huggingface.co/datasets/a/b/resolve/main/c.tar."""
    return is_hub_repository(url) or bool(_HUB_FILE.match(url))


def hub_endpoint(options: Mapping[str, Any] | None = None) -> str:
    """huggingface_hub reads the variable on import, which may precede the loading of `.env`."""
    return ((options or {}).get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def store_of(url: str) -> str:
    """The bucket or host that `url` is on, as in "s3://corpora"; or nothing for a disk."""
    return "" if is_local(url) else "/".join(url.split("/")[:3])


def real_url(url: str) -> str:
    """With the links of a local path resolved."""
    return os.path.realpath(url) if is_local(url) else url


def local_path(url: str) -> str:
    return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))


def filesystem(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of `url` and the path on it. Never keep it: a fork or a change of keys ends its use."""
    import fsspec

    if is_local(url):
        return fsspec.filesystem("file"), local_path(url)
    options = dict(options or {})
    if is_bucket(url):
        # A cached listing hides files that other processes wrote.
        options.setdefault("use_listings_cache", False)
    if is_hub_repository(url):
        options["endpoint"] = hub_endpoint(options)
    if is_s3(url):
        # Some stores reject botocore's checksum headers. An upload carries its MD5, and readers check all bytes.
        options["config_kwargs"] = {
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            # `Client` is the one place that retries: botocore's, s3fs's and its attempts would multiply.
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": CONNECTIONS,
            **options.get("config_kwargs", {}),
        }
    fs, path = fsspec.core.url_to_fs(url, **options)
    if is_s3(url):
        fs.retries = 1
    elif url.startswith(_AZURE_SCHEMES):
        _shorten_azures_pauses(fs)
    return fs, path


def _shorten_azures_pauses(fs: Any) -> None:
    """Its own attempts stay, as they resend single blocks, but their pauses would hide a wrong endpoint for minutes."""
    with contextlib.suppress(AttributeError):  # adlfs has no option for it.
        policy = fs.service_client._config.retry_policy
        policy.initial_backoff, policy.increment_base, policy.random_jitter_range = 0, 1, 0


def renew(fs: Any) -> None:
    """Make `filesystem` build a new one in place of `fs`, which looks for credentials anew.

    Requests that are under way on `fs` go on. fsspec's own `clear_instance_cache` would drop the user's instances too.
    """
    instances, token, now = type(fs)._cache, fs._fs_token, time.monotonic()
    if instances.get(token) is fs and now - _renewed_at.get(token, -math.inf) >= RENEWAL_SECONDS:
        _renewed_at[token] = now
        _replaced[id(fs)] = fs  # Until it is collected, a forked child would inherit it too.
        instances.pop(token, None)


def _hold_filesystems() -> None:
    """Keep a forked child from breaking its parent's connections.

    fsspec drops its file systems in a child, and s3fs then closes their sockets through the poller that parent and
    child share. The parent's next requests would stall until they time out. So the child keeps them, unused, for life.
    """
    _held_for_fork.extend(reference() for reference in _replaced.valuerefs())
    spec = sys.modules.get("fsspec.spec")
    classes = [spec.AbstractFileSystem] if spec else []
    while classes:
        kind = classes.pop()
        classes += kind.__subclasses__()
        _held_for_fork.extend(list(kind._cache.values()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_filesystems,
        after_in_parent=_held_for_fork.clear,
        after_in_child=lambda: _inherited.extend(_held_for_fork),
    )
