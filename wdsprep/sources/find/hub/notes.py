"""What we have learnt about a repository. It lies in the repository's cache folder, and so is deleted with it."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash


def recall(path: Path) -> Any:
    """None if it was never noted, or has been damaged since."""
    with suppress(OSError):
        checksum, _, text = path.read_bytes().partition(b"\n")
        if checksum == xxhash.xxh3_64_hexdigest(text).encode():
            return json.loads(text)
    return None


def remember(path: Path, value: Any) -> None:
    text = json.dumps(value).encode()
    with suppress(OSError):  # A read-only cache is still of use.
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
        os.replace(draft, path)
