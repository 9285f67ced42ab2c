"""The checksums of the stored format. Changing one makes every stored dataset unreadable."""

import json
from typing import Any

import xxhash

block_checksum = xxhash.xxh3_64_intdigest
file_checksum = xxhash.xxh3_128_hexdigest
FileHasher = xxhash.xxh3_128


def json_checksum(value: Any) -> str:
    """A checksum of what a JSON value says, however it was indented or ordered."""
    return file_checksum(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
