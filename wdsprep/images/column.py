"""Images on their way through the shuffle. One that has a location travels as that, and is fetched at the end."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import xxhash

from train_io.errors import NotFoundError, redact
from train_io.ragged import Ragged, offsets_of
from train_io.store.client import concurrently
from train_io.store.files import read_range
from train_io.store.filesystems import is_local
from wdsprep.arrays import group_starts, lengths_only, to_binary
from wdsprep.images.found import FoundImage, Location
from wdsprep.recipe.schema import Recipe, Source
from wdsprep.records import Columns
from wdsprep.storage.folder import read_local
from wdsprep.storage.slices import DamagedScratchError

REQUESTS_AT_ONCE = 32
BYTES_AT_ONCE = 16 << 20  # Images are fetched in groups, which end with the one that passes this size.
_PARTS = ("data", "url", "offset", "size", "digest", "source")


@dataclass(frozen=True)
class ImageColumn:
    """The attributes of a FoundImage for each row. A row has `data` or a `url`, and the other is empty."""

    data: Ragged
    url: Ragged
    offset: np.ndarray
    size: np.ndarray
    digest: np.ndarray
    source: np.ndarray  # Its place in the recipe, which has the keys to the store.

    @classmethod
    def of(cls, images: Sequence[FoundImage], source_number: int) -> Self:
        locations = [image.location or Location("", 0) for image in images]
        return cls(
            Ragged.from_bytes([image.data for image in images]),
            Ragged.from_bytes([os.fsencode(location.url) for location in locations]),
            np.array([location.offset for location in locations], np.int64),
            np.array([image.size for image in images], np.int64),
            np.frombuffer(b"".join(image.digest for image in images), np.uint8).reshape(-1, 16),
            np.full(len(images), source_number, np.uint16),
        )

    def to_columns(self, key: str) -> Columns:
        return {f"{key}.{part}": getattr(self, part) for part in _PARTS}

    @classmethod
    def from_columns(cls, columns: Columns, key: str) -> Self:
        return cls(*(columns[f"{key}.{part}"] for part in _PARTS))

    def outline(self) -> Ragged:
        """Without values: only the images' sizes."""
        return lengths_only(self.size)

    def fetch(self, recipe: Recipe) -> Iterator[bytes]:
        """Each image's bytes, which are those that were checked."""
        sources = list(recipe.sources.values())
        for rows in _groups(self.size):
            numbers = self.source[rows].tolist()
            yield from _fetch_together(self._images(rows), [sources[number] for number in numbers])

    def _images(self, rows: slice) -> list[FoundImage]:
        urls, offsets = map(os.fsdecode, to_binary(self.url[rows]).to_pylist()), self.offset[rows].tolist()
        locations = [Location(url, offset) if url else None for url, offset in zip(urls, offsets, strict=True)]
        data, digests = to_binary(self.data[rows]).to_pylist(), map(bytes, self.digest[rows])
        return list(map(FoundImage, data, locations, self.size[rows].tolist(), digests))


def fetch_images(images: Sequence[FoundImage], source: Source) -> Iterator[bytes]:
    """Each image's bytes. Few are held at a time, however large they are."""
    for rows in _groups([image.size for image in images]):
        yield from _fetch_together(images[rows], [source] * len(images[rows]))


def _groups(sizes: Sequence[int] | np.ndarray) -> Iterator[slice]:
    starts = group_starts(offsets_of(sizes)[:-1] // BYTES_AT_ONCE)
    return (slice(start, end) for start, end in pairwise(starts) if start < end)


def _fetch_together(images: Sequence[FoundImage], sources: Sequence[Source]) -> list[bytes]:
    """`sources` has each image's. A change since the image was found spoils the work that was done on it."""

    def fetch(row: int, cancelled: threading.Event) -> bytes:
        image = images[row]
        if image.location is None:
            return image.data
        data = _read(sources[row], image.location, image.size, cancelled)
        if xxhash.xxh3_128_digest(data) != image.digest:
            raise DamagedScratchError(f"{redact(image.location.url)} changed or vanished during the write")
        return data

    has_remote = any(image.location and not is_local(image.location.url) for image in images)
    return concurrently(fetch, range(len(images)), REQUESTS_AT_ONCE if has_remote else 1)


def _read(source: Source, location: Location, size: int, cancelled: threading.Event) -> bytes:
    url, offset = location
    if is_local(url):
        with contextlib.suppress(OSError):  # Else the client explains or waits.
            return read_local(url, offset, size)
    client = source.client(url)
    client.note_answer()  # It did when the image was found, perhaps on another machine.
    try:
        return read_range(client.until(cancelled), url, offset, offset + size)
    except NotFoundError:
        return b""
