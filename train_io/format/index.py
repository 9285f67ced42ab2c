"""A shard's index: where each small block of whole samples lies, and its checksum."""

import struct
from dataclasses import dataclass

import numpy as np

from train_io.errors import DatasetError
from train_io.format.checksums import file_checksum
from train_io.format.manifest import PRIVATE_FOLDER, Shard

INDEX_VERSION = 1
INDEX_FOLDER = f"{PRIVATE_FOLDER}/index"
MAX_INDEX_BYTES = 256 << 20
_MAGIC = b"WDSI"
_HEADER = struct.Struct("<4sIQ")  # Magic, version, blocks.


def index_name(checksum: str) -> str:
    return f"{INDEX_FOLDER}/{checksum}.idx"


def block_bytes(shard_bytes: int) -> int:
    """The size to aim at for blocks. Small shards get small ones, so that a rank reads little beyond its share."""
    return min(64 << 10, shard_bytes // 64 + 1)


@dataclass(frozen=True)
class ShardIndex:
    """Block i is bytes offsets[i]:offsets[i + 1] and rows rows[i]:rows[i + 1] of the shard."""

    offsets: np.ndarray  # int64
    rows: np.ndarray  # int64
    checksums: np.ndarray  # uint64

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(_MAGIC, INDEX_VERSION, len(self.checksums))
        return header + b"".join(array.astype("<u8").tobytes() for array in (self.offsets, self.rows, self.checksums))


def parse_index(data: bytes, shard: Shard, place: str) -> ShardIndex:
    """`place` is the shard's URL, for messages."""

    def damaged(reason: str) -> DatasetError:
        return DatasetError(f"the index of {place} is damaged: {reason}. Copy {index_name(shard.index)} again.")

    if file_checksum(data) != shard.index:
        raise damaged("it does not match the manifest's checksum")
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise damaged("it is not an index")
    _, version, blocks = _HEADER.unpack_from(data)
    if version > INDEX_VERSION:
        raise DatasetError(
            f"the index of {place} has version {version}, newer than the {INDEX_VERSION} that this release reads. "
            "Upgrade wdsprep."
        )
    if len(data) != _HEADER.size + 8 * (3 * blocks + 2):
        raise damaged("it has the wrong size")
    offsets, rows, checksums = np.split(np.frombuffer(data, "<i8", offset=_HEADER.size), [blocks + 1, 2 * blocks + 2])
    rising = (offsets[1:] > offsets[:-1]).all() and (rows[1:] > rows[:-1]).all()
    if not rising or offsets[0] < 0 or offsets[-1] > shard.filesize or rows[0] != 0 or rows[-1] != shard.rows:
        raise damaged("its blocks do not cover the shard")
    return ShardIndex(offsets, rows, checksums.view("<u8"))
