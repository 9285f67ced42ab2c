"""Blobs on their way through the shuffle. One that has a location travels as that, and is fetched at the end."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import msgspec
import xxhash

from train_io.errors import NotFoundError, redact
from train_io.ragged import Ragged, offsets_of
from train_io.store.client import concurrently
from train_io.store.files import read_range
from train_io.store.filesystems import is_local
from wdsprep.arrays import group_starts, to_binary
from wdsprep.blobs.blob import Blob, RowBlobs
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.storage.folder import read_local
from wdsprep.storage.slices import DamagedScratchError

REQUESTS_AT_ONCE = 32
BYTES_AT_ONCE = 16 << 20  # Blobs are held in groups, which end with the one that passes this size.


class _Packed(msgspec.Struct, array_like=True, gc=False):
    """A blob in a column. It has `data` or a `url`, and the other is empty."""

    data: bytes
    url: bytes  # A path need not be UTF-8.
    offset: int
    size: int
    digest: bytes
    source: int  # Its place in the recipe, which has the keys to the store.


_encode_row, _decode_row = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[_Packed]).decode


def _packed(blob: Blob, source_number: int) -> _Packed:
    url, offset = (os.fsencode(blob.location.url), blob.location.offset) if blob.location else (b"", 0)
    return _Packed(bytes(blob.data), url, offset, blob.size, blob.digest, source_number)


def blob_column(rows: Sequence[RowBlobs], source_number: int) -> Ragged:
    return Ragged.from_bytes([_encode_row([_packed(blob, source_number) for blob in blobs]) for blobs in rows])


def fetch_column(column: Ragged, recipe: Recipe) -> Iterator[list[bytes]]:
    """The bytes of each row's blobs, which are those that were checked."""
    rows = list(map(_decode_row, to_binary(column).to_pylist()))
    fetched = _fetch([blob for blobs in rows for blob in blobs], list(recipe.sources.values()))
    return (list(islice(fetched, len(blobs))) for blobs in rows)


def fetch_blobs(blobs: Sequence[Blob], source: Source) -> Iterator[bytes]:
    return _fetch([_packed(blob, 0) for blob in blobs], [source])


def _fetch(blobs: Sequence[_Packed], sources: Sequence[Source]) -> Iterator[bytes]:
    """Few are held at a time, however large they are."""

    def fetch(blob: _Packed, cancelled: threading.Event | None = None) -> bytes:
        return _read_again(blob, sources[blob.source], cancelled) if blob.url else blob.data

    if all(is_local(os.fsdecode(url)) for url in {blob.url for blob in blobs}):
        yield from map(fetch, blobs)
        return
    group_numbers = offsets_of([blob.size for blob in blobs])[:-1] // BYTES_AT_ONCE
    for start, end in pairwise(group_starts(group_numbers)):
        yield from concurrently(fetch, blobs[start:end], REQUESTS_AT_ONCE)


def _read_again(blob: _Packed, source: Source, cancelled: threading.Event | None) -> bytes:
    """A change since the blob was found spoils the work that was done on it."""
    url = os.fsdecode(blob.url)
    data = _read(source, url, blob.offset, blob.size, cancelled)
    if xxhash.xxh3_128_digest(data) != blob.digest:
        raise DamagedScratchError(f"{redact(url)} changed or vanished during the write")
    return data


def _read(source: Source, url: str, offset: int, size: int, cancelled: threading.Event | None) -> bytes:
    if is_local(url):
        with contextlib.suppress(OSError):  # Else the client explains or waits.
            return read_local(url, offset, size)
    client = source.client(url)
    client.note_answer()  # It did when the blob was found, perhaps on another machine.
    try:
        return read_range(client.until(cancelled), url, offset, offset + size)
    except NotFoundError:
        return b""
