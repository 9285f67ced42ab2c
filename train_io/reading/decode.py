"""The fields in verified blocks of a shard that wdsprep wrote, with no Python loop over samples of tokens."""

import functools
import json
import tarfile
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.errors import DatasetError
from train_io.format.bfloat16 import numpy_type
from train_io.format.layout import NPY_HEADER, TAR_BLOCK, fixed_layout, member_size
from train_io.format.manifest import Field, Manifest, ragged_token_fields
from train_io.format.members import array_in, images_in
from train_io.ragged import Ragged
from train_io.reading.columns import Columns, concatenate, objects

_SIZE_DIGITS = slice(124, 135)
_TYPE = 156
_OCTAL_PLACES = 8 ** np.arange(10, -1, -1)
_MAGIC_WORD, _MAGIC = 32, int.from_bytes(b"\0ustar\x000", "little")  # Bytes 256 to 263 of a header.


class _LayoutError(Exception):
    pass


def layout_error(place: str) -> DatasetError:
    return DatasetError(
        f"{place} does not hold the samples that the manifest and its index describe. Write the dataset again."
    )


def decode_fields(data: memoryview, rows: int, manifest: Manifest, names: Collection[str], place: str) -> Columns:
    """The named fields of the `rows` rows in `data`. Arrays may be views of `data`."""
    records = np.frombuffer(data, np.uint8, len(data) // TAR_BLOCK * TAR_BLOCK).reshape(-1, TAR_BLOCK)
    try:
        if all(field.is_fixed for field in manifest.fields) and not _has_long_keys(records, rows, manifest):
            return _decode_fixed(records, rows, manifest, names)
        return _decode_varying(records, rows, manifest, names, place)
    except _LayoutError:
        raise layout_error(place) from None


def _has_long_keys(records: np.ndarray, rows: int, manifest: Manifest) -> bool:
    """Columns on another tool's tars have its keys, and one that USTAR cannot hold takes a PAX header more."""
    return manifest.base is not None and records.size > rows * _fixed_members(tuple(manifest.fields), 1)[1]


def _groups(rows: int, group: int) -> list[tuple[int, int]]:
    """(samples, rows in each): the whole groups, and then a short one."""
    return [(count, size) for count, size in ((rows // group, group), (1, rows % group)) if count and size]


def _sizes(headers: np.ndarray) -> np.ndarray:
    return ((headers[..., _SIZE_DIGITS] - ord("0")) & 7) @ _OCTAL_PLACES


def _typed(contents: np.ndarray, field: Field, group: int) -> np.ndarray:
    """The rows in .npy members, given the bytes of one member in each row of `contents`."""
    values = contents[:, NPY_HEADER : NPY_HEADER + group * field.row_bytes]
    return values.view(numpy_type(field.dtype)).reshape(-1, *field.shape)


class _FixedMember(NamedTuple):
    """Where a field lies in a sample, and what its tar header must say."""

    field: Field
    size_digits: slice
    size: bytes
    values: slice


@functools.lru_cache(maxsize=256)
def _fixed_members(fields: tuple[Field, ...], group: int) -> tuple[list[_FixedMember], int]:
    """For a sample of `group` rows: its members, and its size."""
    offsets, stride = fixed_layout(fields, group)
    members = []
    for field, offset in zip(fields, offsets, strict=True):
        size_digits = slice(offset + _SIZE_DIGITS.start, offset + _SIZE_DIGITS.stop)
        start, size = offset + TAR_BLOCK + NPY_HEADER, group * field.row_bytes
        members.append(_FixedMember(field, size_digits, b"%011o" % (NPY_HEADER + size), slice(start, start + size)))
    return members, stride


def _decode_fixed(records: np.ndarray, rows: int, manifest: Manifest, names: Collection[str]) -> Columns:
    parts: dict[str, list[np.ndarray]] = {}
    rest = records.reshape(-1)
    for count, group in _groups(rows, manifest.group):
        members, stride = _fixed_members(tuple(manifest.fields), group)
        if len(rest) < count * stride:
            raise _LayoutError
        samples, rest = rest[: count * stride].reshape(count, stride), rest[count * stride :]
        last_sample = samples[-1].data
        for field, size_digits, size, values in members:
            if last_sample[size_digits] != size:
                raise _LayoutError
            if field.name in names:
                column = samples[:, values].view(numpy_type(field.dtype)).reshape(-1, *field.shape)
                parts.setdefault(field.name, []).append(column)
    return {name: concatenate(part) for name, part in parts.items()}


def _find_headers(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The record that holds each member's header, and the member's size."""
    found = np.flatnonzero(records.view("<u8")[:, _MAGIC_WORD] == _MAGIC)
    sizes = _sizes(records[:, : _SIZE_DIGITS.stop][found])
    following = found + member_size(sizes) // TAR_BLOCK
    if len(found) and (found[0] or (following[:-1] != found[1:]).any()):
        # Some content looks like a header, so follow the chain from the first.
        numbers = {record: number for number, record in enumerate(found.tolist())}
        chain, record = [], 0
        while record in numbers:
            chain.append(numbers[record])
            record = int(following[chain[-1]])
        found, sizes, following = found[chain], sizes[chain], following[chain]
    if not len(found) or following[-1] > len(records):
        raise _LayoutError
    is_member = records[found, _TYPE] != ord(tarfile.XHDTYPE)
    return found[is_member], sizes[is_member]


def _decode_varying(records: np.ndarray, rows: int, manifest: Manifest, names: Collection[str], place: str) -> Columns:
    headers, sizes = _find_headers(records)
    width, first, ragged = len(manifest.fields), 0, ragged_token_fields(manifest)
    if len(headers) != ceil_div(rows, manifest.group) * width:
        raise _LayoutError
    parts: dict[str, list[np.ndarray | Ragged]] = {}
    for count, group in _groups(rows, manifest.group):
        for number, field in enumerate(manifest.fields):
            if field.name in names:
                own = slice(first + number, first + count * width, width)
                starts, size = headers[own] + 1, sizes[own]
                column: np.ndarray | Ragged
                if field.is_fixed or field.name in ragged:
                    column = _arrays(records, starts, size, field, group)
                elif field.dtype == "text":
                    column = _texts(records, starts, size, group if manifest.group > 1 else None)
                else:
                    column = _one_by_one(_contents(records, starts, size), field, place)
                parts.setdefault(field.name, []).append(column)
        first += count * width
    return {name: concatenate(part) for name, part in parts.items()}


def _arrays(
    records: np.ndarray, starts: np.ndarray, sizes: np.ndarray, field: Field, group: int
) -> np.ndarray | Ragged:
    lengths, odd_bytes = np.divmod(sizes - NPY_HEADER, field.row_bytes)
    if odd_bytes.any() or (lengths != group if field.is_fixed else lengths < 0).any():
        raise _LayoutError
    if not field.is_fixed:
        first_values = (starts * TAR_BLOCK + NPY_HEADER) // field.row_bytes
        return Ragged.from_spans(records.reshape(-1).view(field.dtype), first_values, lengths)
    # Whole records are far cheaper to gather than single values.
    records_each = member_size(int(sizes[0])) // TAR_BLOCK - 1
    contents = records.take(starts[:, None] + np.arange(records_each), axis=0)
    return _typed(contents.reshape(len(starts), -1), field, group)


def _contents(records: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
    data = records.reshape(-1).data
    spans = zip((starts * TAR_BLOCK).tolist(), sizes.tolist(), strict=True)
    return [data[start : start + size] for start, size in spans]


def _one_by_one(contents: list[memoryview], field: Field, place: str) -> np.ndarray:
    try:
        if field.is_decimal:
            return np.array([int(bytes(content)) for content in contents], field.dtype)
        if field.is_array:
            return objects([array_in(content, numpy_type(field.dtype)) for content in contents])
    except (ValueError, OverflowError):
        raise _LayoutError from None
    if field.dtype == "images":
        return objects([images_in(content, place) for content in contents])
    return objects(list(map(bytes, contents)))


def _texts(records: np.ndarray, starts: np.ndarray, sizes: np.ndarray, group: int | None) -> np.ndarray:
    try:
        texts = [str(content, "utf-8") for content in _contents(records, starts, sizes)]
        if group is None:
            return objects(texts)
        lists = [json.loads(text) for text in texts]
    except (ValueError, RecursionError):
        raise _LayoutError from None
    if any(not isinstance(each, list) or len(each) != group for each in lists):
        raise _LayoutError
    texts = [text for each in lists for text in each]
    if set(map(type, texts)) != {str}:
        raise _LayoutError
    return objects(texts)
