"""A shard's index: where each small block of whole samples lies, and its checksum."""

import struct
from dataclasses import dataclass

import numpy as np

from train_io.errors import DamagedError, DatasetError
from train_io.format.checksums import file_checksum
from train_io.format.manifest import PRIVATE_FOLDER, Shard

INDEX_VERSION = 1
INDEX_FOLDER = f"{PRIVATE_FOLDER}/index"
BLOCK_BYTES = 64 << 10
MAX_INDEX_BYTES = 256 << 20
MAX_BLOCK_BYTES = 2 << 30  # And so of one sample.
_MAGIC = b"WDSI"
_HEADER = struct.Struct("<4sIQ")  # Magic, version, blocks.


def index_name(checksum: str) -> str:
    return f"{INDEX_FOLDER}/{checksum}.idx"


def block_bytes(shard_bytes: int) -> int:
    """The size to aim at for blocks. Small shards get small ones, so that a rank reads little beyond its share."""
    return min(BLOCK_BYTES, shard_bytes // 64 + 1)


def index_bytes(blocks: int) -> int:
    return _HEADER.size + 8 * (3 * blocks + 2)


@dataclass(frozen=True)
class ShardIndex:
    """Block i is bytes offsets[i]:offsets[i + 1] and rows rows[i]:rows[i + 1] of the shard."""

    offsets: np.ndarray  # int64
    rows: np.ndarray  # int64
    checksums: np.ndarray  # uint64

    def row_bytes(self, rows: np.ndarray) -> np.ndarray:
        """An estimate for each. A block ends once it is full, so whatever it has beyond that is its last row's."""
        blocks = np.searchsorted(self.rows, rows, "right") - 1
        sizes, first_rows, stops = np.diff(self.offsets)[blocks], self.rows[blocks], self.rows[blocks + 1]
        shared = np.minimum(sizes, BLOCK_BYTES)
        return shared // (stops - first_rows) + np.where(rows == stops - 1, sizes - shared, 0)

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(_MAGIC, INDEX_VERSION, len(self.checksums))
        return header + b"".join(array.astype("<u8").tobytes() for array in (self.offsets, self.rows, self.checksums))


def parse_index(data: bytes, shard: Shard, place: str) -> ShardIndex:
    """`place` is the shard's URL, for messages."""

    def damaged(reason: str) -> DatasetError:
        return DamagedError(f"the index of {place} is damaged: {reason}. Copy {index_name(shard.index)} again.")

    if len(data) > MAX_INDEX_BYTES:
        raise damaged(f"an index may have at most {MAX_INDEX_BYTES:,} bytes")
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
    if len(data) != index_bytes(blocks):
        raise damaged("it has the wrong size")
    offsets, rows, checksums = np.split(np.frombuffer(data, "<i8", offset=_HEADER.size), [blocks + 1, 2 * blocks + 2])
    rising = (offsets[1:] > offsets[:-1]).all() and (rows[1:] > rows[:-1]).all()
    if not rising or offsets[0] < 0 or offsets[-1] > shard.filesize or rows[0] != 0 or rows[-1] != shard.rows:
        raise damaged("its blocks do not cover the shard")
    sizes = np.diff(offsets)
    if (sizes > MAX_BLOCK_BYTES).any() or (np.diff(rows) > sizes).any():
        raise damaged(f"a block has more than {MAX_BLOCK_BYTES:,} bytes, or more rows than bytes")
    return ShardIndex(offsets, rows, checksums.view("<u8"))
