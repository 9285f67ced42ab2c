"""A file's stamp, which changes when the file does."""

import os
from collections.abc import Mapping
from typing import Any

from wdsprep.errors import WdsprepError
from wdsprep.sources.types import InputFile

# Each store has its own name for a file's version. The hashes come first, as they are the surest.
_HASH_KEYS = ("etag", "generation", "md5hash", "checksum", "blob_id", "crc")
_TIME_KEYS = ("lastmodified", "last_modified", "mtime", "created")


def local_file(path: str, status: os.stat_result) -> InputFile:
    return InputFile(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}")


def remote_file(url: str, info: Mapping[str, Any]) -> InputFile:
    """`info` is what fsspec knows of the file."""
    known = {key.lower(): value for key, value in info.items() if value}
    version = next((str(known[key]).strip('"') for key in _HASH_KEYS + _TIME_KEYS if key in known), "")
    return InputFile(url, info["size"], f"{info['size']}-{version}")


def changed_error(file: InputFile) -> WdsprepError:
    return WdsprepError(f"{file.url} has changed since this run began. Run the command again when it is complete")
