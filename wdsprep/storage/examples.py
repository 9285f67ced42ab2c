"""Examples of dropped rows, and the places of bad ones. They quote what a dataset must not hold.

So they stay in the cache of the user who wrote the dataset, where `info` and `report` find them by its manifest.
"""

import contextlib
import os

import msgspec
from msgspec.structs import replace

from train_io.format.checksums import file_checksum
from train_io.format.manifest import DroppedExample, Manifest
from wdsprep.cache import cache_folder
from wdsprep.errors import WdsprepError
from wdsprep.storage.folder import Folder


class _Examples(msgspec.Struct):
    dropped: list[DroppedExample]
    bad_rows: dict[str, list[str]]  # By source.


def without_examples(manifest: Manifest) -> Manifest:
    sources = {name: replace(counts, bad_rows=[]) for name, counts in manifest.sources.items()}
    return replace(manifest, sources=sources, dropped_examples=[])


def save_examples(manifest: Manifest) -> None:
    bad_rows = {name: counts.bad_rows for name, counts in manifest.sources.items() if counts.bad_rows}
    if not (manifest.dropped_examples or bad_rows):
        return
    folder = cache_folder() / "examples"
    with contextlib.suppress(OSError, WdsprepError):  # A read-only home costs only the examples.
        os.makedirs(folder, 0o700, exist_ok=True)
        Folder(folder).write(_name(manifest), msgspec.json.encode(_Examples(manifest.dropped_examples, bad_rows)))


def with_examples(manifest: Manifest) -> Manifest:
    """As it is, if the cache has none."""
    try:
        found = msgspec.json.decode((cache_folder() / "examples" / _name(manifest)).read_bytes(), type=_Examples)
    except (OSError, ValueError):
        return manifest
    sources = {
        name: replace(counts, bad_rows=found.bad_rows.get(name, [])) for name, counts in manifest.sources.items()
    }
    return replace(manifest, sources=sources, dropped_examples=found.dropped)


def _name(manifest: Manifest) -> str:
    return f"{file_checksum(without_examples(manifest).to_bytes())}.json"
