"""Index a tar that another tool wrote, in one forward pass."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from train_io.errors import DatasetError
from train_io.format.checksums import FileHasher, block_checksum
from train_io.format.foreign import is_array_member, whole_members
from train_io.format.index import MAX_BLOCK_BYTES, ShardIndex, block_bytes
from train_io.format.layout import TAR_BLOCK, TAR_END
from train_io.format.tars import TarReader, cut_short
from wdsprep.commands.array_scan import ArrayScan

MAX_SUFFIXES = 1000
_READ_BYTES = 8 << 20
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh91AY": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\x03\x04": "zip",
}


@dataclass(frozen=True)
class Scan:
    index: ShardIndex
    checksum: str
    suffixes: list[str]
    arrays: ArrayScan


class _HashingFile:
    """A file for tarfile, which reads `stream` once. It hashes all of it, and keeps what has not been taken yet."""

    def __init__(self, stream: BinaryIO, size: int, place: str) -> None:
        self.hasher = FileHasher()
        self._stream, self._size, self._place = stream, size, place
        self._kept, self._kept_from, self._position = bytearray(), 0, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        data = self.peek(self._position, self._position + count)
        self._position += len(data)
        return data

    def peek(self, start: int, end: int) -> bytes:
        if start >= self._size:
            return b""
        end = min(end, self._size)
        if end - self._kept_from > MAX_BLOCK_BYTES:
            raise DatasetError(f"{self._place} has a sample of over {MAX_BLOCK_BYTES:,} bytes. Store it in parts.")
        while self._kept_from + len(self._kept) < end and (data := self._stream.read(_READ_BYTES)):
            self.hasher.update(data)
            self._kept += data
        return bytes(self._kept[start - self._kept_from : end - self._kept_from])

    def take(self, end: int) -> bytes:
        """The bytes from the last take up to `end`."""
        data = self.peek(self._kept_from, end)
        del self._kept[: len(data)]
        self._kept_from += len(data)
        return data


def scan_tar(stream: BinaryIO, size: int, place: str) -> Scan:
    file = _HashingFile(stream, size, place)
    _refuse_compressed(file.peek(0, TAR_BLOCK), place)
    tar = TarReader(file, place)
    offsets, first_rows, checksums = [0], [0], []
    seen: dict[str, set[str]] = {}
    suffixes: dict[str, None] = {}
    arrays = ArrayScan()
    rows, current = 0, None
    for key, suffix, header in whole_members(tar, place):
        if key != current:
            # A key that comes back with the same members is another sample, as stock webdataset has it.
            if key in seen and suffix not in seen[key]:
                raise DatasetError(
                    f"{place}: the members of the sample {key!r} are not adjacent, as {header.name!r} comes after "
                    "other samples. Make the tar again with `tar --sort=name`."
                )
            if rows and header.offset - offsets[-1] >= block_bytes(size):
                checksums.append(block_checksum(file.take(header.offset)))
                offsets.append(header.offset)
                first_rows.append(rows)
            rows, current, seen[key] = rows + 1, key, set()
        if suffix in seen[key] or suffix in ("__key__", "__url__"):
            raise DatasetError(f"{place}: the sample {key!r} has {suffix!r} twice. Make the tar again without one.")
        seen[key].add(suffix)
        suffixes[suffix] = None
        if len(suffixes) > MAX_SUFFIXES:
            raise DatasetError(
                f"{place} has over {MAX_SUFFIXES:,} kinds of member, such as {header.name!r}. "
                "A key ends at the first dot of a name, so rename the files to have no dot in their keys."
            )
        if is_array_member(suffix):
            arrays.add(suffix, file.peek, header.offset_data, header.size)
    end = tar.offset
    last_block = file.take(end)
    if rows:
        checksums.append(block_checksum(last_block))
        offsets.append(end)
        first_rows.append(rows)
    if size - end < TAR_END:  # A single record of zeros could be the end of a member's content.
        raise cut_short(place)
    tar.require_end()
    index = ShardIndex(np.array(offsets), np.array(first_rows), np.array(checksums, np.uint64))
    return Scan(index, file.hasher.hexdigest(), list(suffixes), arrays)


def _refuse_compressed(head: bytes, place: str) -> None:
    for magic, name in _COMPRESSIONS.items():
        if head.startswith(magic) and head[257:262] != b"ustar":
            raise DatasetError(
                f"{place} is compressed with {name}, so it cannot be read from the middle. Decompress it first."
            )
