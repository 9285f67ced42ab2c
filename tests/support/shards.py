"""Datasets in the stored format, written with tarfile and np.save, and not by the product's writer."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np

from train_io.format.checksums import block_checksum, file_checksum
from train_io.format.index import ShardIndex, block_bytes, index_name
from train_io.format.manifest import Field, Manifest, Sequence, Shard, Split

FIRST_ID = 10_000  # Of several datasets, number d counts from d x FIRST_ID.


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def tar_member(name, content, format=tarfile.USTAR_FORMAT):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    return info.tobuf(format) + content + bytes(-len(content) % 512)


def counting_rows(rows, length=4, first=0):
    """Row i holds first + i throughout, so a lost, repeated or misplaced row shows at once."""
    return np.repeat(np.arange(first, first + rows, dtype=np.uint32)[:, None], length, axis=1)


def write_counting(folder, shard_rows, length=4, first=0, **settings):
    ids = counting_rows(sum(shard_rows), length, first)
    return write_dataset(folder, {"input_ids": ids}, shard_rows, sequence=Sequence("pack", length), **settings)


def write_dataset(folder, columns, shard_rows=None, group=1, split="train", **manifest):
    """`columns` maps each field to an array of its rows, a list of 1-D arrays (ragged), or a list of texts."""
    folder = Path(folder)
    rows = len(next(iter(columns.values())))
    shards, first = [], 0
    for number, count in enumerate(shard_rows or [rows]):
        starts = range(first, first + count, group)
        samples = [_sample(columns, split, start, min(start + group, first + count), group) for start in starts]
        data = b"".join(samples) + bytes(1024)
        index = _index(data, samples, [start - first for start in starts], count).to_bytes()
        name = f"{split}-{number:06d}.tar"
        shards.append(Shard(name, len(samples), len(data), split, count, file_checksum(data), file_checksum(index)))
        (folder / index_name(shards[-1].index)).parent.mkdir(parents=True, exist_ok=True)
        (folder / index_name(shards[-1].index)).write_bytes(index)
        (folder / name).write_bytes(data)
        first += count
    fields = [_field(name, column) for name, column in columns.items()]
    content = Manifest(fields=fields, group=group, splits={split: Split(rows)}, shardlist=shards, **manifest)
    (folder / "manifest.json").write_bytes(content.to_bytes())
    return folder


def _field(name, column):
    if isinstance(column, np.ndarray):
        return Field(name, column.dtype.name, column.shape[1:])
    return Field(name, "text") if isinstance(column[0], str) else Field(name, column[0].dtype.name, (None,))


def _sample(columns, split, start, stop, group):
    members = []
    for name, column in columns.items():
        value = column[start] if group == 1 else column[start:stop]
        if not isinstance(column[0], str):
            extension, content = "npy", npy(value)
        else:
            extension, content = ("txt", value.encode()) if group == 1 else ("json", json.dumps(value).encode())
        members.append(tar_member(f"{split}_{start:012d}.{name}.{extension}", content))
    return b"".join(members)


def _index(data, samples, first_rows, rows):
    offsets, starts, offset = [], [], 0
    for sample, row in zip(samples, first_rows, strict=True):
        if not offsets or offset - offsets[-1] >= block_bytes(len(data)):
            offsets.append(offset)
            starts.append(row)
        offset += len(sample)
    checksums = [block_checksum(data[start:end]) for start, end in zip(offsets, [*offsets[1:], offset], strict=False)]
    return ShardIndex(np.array([*offsets, offset]), np.array([*starts, rows]), np.array(checksums, np.uint64))
