"""The lists of side files that a write's finished tasks have read. sources/side_files.py says what those are."""

import os
import threading
from collections.abc import Mapping

import msgspec

from train_io.errors import NotFoundError
from train_io.format.checksums import file_checksum
from train_io.store.client import concurrently
from train_io.store.files import read_range
from train_io.store.filesystems import is_local, store_of
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import Inputs, side_files
from wdsprep.storage.folder import Folder

_SUFFIX = ".side-files"
_THREADS = 32


def save_noted(scratch: Folder) -> None:
    """Before the work that rests on them counts as finished."""
    if noted := side_files.take_noted():
        data = msgspec.msgpack.encode({os.fsencode(path): stamp for path, stamp in noted.items()})
        scratch.write(file_checksum(data) + _SUFFIX, data)


def first_changed(scratch: Folder, recipe: Recipe, inputs: Mapping[str, Inputs]) -> str | None:
    """A side file that is no longer as the work in `scratch` found it."""
    sources_by_store = {store_of(found.files[0].url): recipe.sources[name] for name, found in inputs.items()}

    def stamp_now(url: str, cancelled: threading.Event) -> str:
        if is_local(url):
            return side_files.local_stamp(url)
        try:
            return side_files.content_stamp(
                read_range(sources_by_store[store_of(url)].client(url).until(cancelled), url)
            )
        except (NotFoundError, KeyError):
            return side_files.MISSING_STAMP

    for name in filter(lambda name: name.endswith(_SUFFIX), scratch.listing()):
        if file_checksum(data := scratch.read(name)) + _SUFFIX != name:
            return scratch.url_of(name)
        stamps = {os.fsdecode(path): stamp for path, stamp in msgspec.msgpack.decode(data).items()}
        now = concurrently(stamp_now, stamps, 1 if all(map(is_local, stamps)) else _THREADS)
        if changed := [url for url, stamp in zip(stamps, now, strict=True) if stamp != stamps[url]]:
            return changed[0]
    return None
