"""Rows to tar bytes, with no loop over samples: one sample's headers are tiled, and their digits patched."""

import json
from collections.abc import Sequence

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.layout import KEY_DIGITS, NPY_HEADER, TAR_BLOCK, fixed_layout, member_size, member_suffix, row_key
from train_io.format.manifest import Field
from train_io.format.members import member_content, npy_header, tar_header
from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import join_rows, to_texts
from wdsprep.records import Columns

_SIZE = slice(124, 135)  # The octal digits of a USTAR header's numbers.
_CHECKSUM = slice(148, 154)
_LENGTH_DIGITS = 9
_ZERO = ord("0")


def _digits(numbers: np.ndarray, base: int, count: int) -> np.ndarray:
    digits = np.empty((len(numbers), count), np.uint8)
    for digit in reversed(range(count)):
        numbers, digits[:, digit] = np.divmod(numbers, base)
    return digits


def _npy_header(dtype: str, shape: str) -> np.ndarray:
    return np.frombuffer(npy_header(dtype, shape), np.uint8)


def sample_sizes(rows: Columns, count: int, fields: Sequence[Field], group: int) -> np.ndarray:
    """The tar bytes of each row; under `group`, about its share. `rows` needs only the fields that vary in size."""
    _, fixed_bytes = fixed_layout([field for field in fields if field.is_fixed], group)
    sizes = np.full(count, ceil_div(fixed_bytes, group))
    for field in fields:
        if field.is_decimal:
            sizes += member_size(1)  # Any number's digits fit one block.
        elif not field.is_fixed:
            lengths = rows[field.name].lengths
            content = NPY_HEADER + lengths * field.row_bytes if field.is_array else lengths
            sizes += member_size(content) if group == 1 else content + 4 + 2 * TAR_BLOCK // group
    return sizes


class TarEncoder:
    def __init__(self, split: str, fields: Sequence[Field], group: int) -> None:
        self._split, self._fields, self._group = split, fields, group
        self._key = slice(len(row_key(split, 0)) - KEY_DIGITS, len(row_key(split, 0)))
        self._tiled = np.empty((0, 0), np.uint8)  # Reused: fresh pages cost more than filling them does.
        self._tiled_rows = 0

    def encode(self, rows: Columns, first_row: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes, valid until the next call, and each sample's offset in them. Give whole groups, or one short.

        A column of `rows` is a matrix, a Ragged of tokens or of bytes, or a list of arrays.
        """
        rows = rows | {field.name: np.asarray(rows[field.name]) for field in self._fields if field.is_fixed}
        sample_rows = min(self._group, count)
        keys = _digits(np.arange(first_row, first_row + count, sample_rows), 10, KEY_DIGITS)
        if all(field.is_fixed for field in self._fields):
            return self._encode_fixed(rows, keys, sample_rows)
        return self._encode_varied(rows, keys, sample_rows)

    def _header(self, field: Field, size: int) -> np.ndarray:
        name = f"{row_key(self._split, 0)}.{member_suffix(field, self._group)}"
        return np.frombuffer(tar_header(name, size), np.uint8)

    def _patch(self, headers: np.ndarray, template: np.ndarray, keys: np.ndarray, more: np.ndarray | int = 0) -> None:
        """Put keys into copies of `template`. `more` is what other patches added to the sum of their bytes."""
        headers[:, self._key] = keys + _ZERO
        checksums = int(template[_CHECKSUM].tobytes(), 8) + keys.sum(axis=1, dtype=np.int32) + more
        headers[:, _CHECKSUM] = _digits(checksums, 8, 6) + _ZERO

    def _shape(self, field: Field, sample_rows: int) -> str:
        return str(field.shape if self._group == 1 else (sample_rows, *field.shape))

    def _encode_fixed(self, rows: Columns, keys: np.ndarray, sample_rows: int) -> tuple[np.ndarray, np.ndarray]:
        starts, stride = fixed_layout(self._fields, sample_rows)
        templates = [self._header(field, NPY_HEADER + sample_rows * field.row_bytes) for field in self._fields]
        if sample_rows != self._tiled_rows or len(keys) > len(self._tiled):
            sample = np.zeros(stride, np.uint8)
            for field, start, template in zip(self._fields, starts, templates, strict=True):
                headers = np.concatenate([template, _npy_header(field.dtype, self._shape(field, sample_rows))])
                sample[start : start + len(headers)] = headers
            self._tiled, self._tiled_rows = np.tile(sample, (len(keys), 1)), sample_rows
        samples = self._tiled[: len(keys)]
        for field, start, template in zip(self._fields, starts, templates, strict=True):
            self._patch(samples[:, start : start + TAR_BLOCK], template, keys)
            values = samples[:, start + TAR_BLOCK + NPY_HEADER :][:, : sample_rows * field.row_bytes]
            values.view(np.dtype(field.dtype).newbyteorder("<"))[:] = rows[field.name].reshape(len(keys), -1)
        return samples.reshape(-1), stride * np.arange(len(keys) + 1)

    def _encode_varied(self, rows: Columns, keys: np.ndarray, sample_rows: int) -> tuple[np.ndarray, np.ndarray]:
        parts = []
        for field in self._fields:
            content = self._content(rows[field.name], field, sample_rows)
            template, size_digits = self._header(field, 0), _digits(content.lengths, 8, 11)
            headers = np.tile(template, (len(keys), 1))
            headers[:, _SIZE] = size_digits + _ZERO
            self._patch(headers, template, keys, size_digits.sum(axis=1, dtype=np.int32))
            filling = offsets_of(-content.lengths % TAR_BLOCK)
            parts += [Ragged.from_matrix(headers), content, Ragged(np.zeros(filling[-1], np.uint8), filling)]
        samples = join_rows(*parts)
        return samples.values, samples.offsets

    def _content(self, column: np.ndarray | Ragged | list[np.ndarray], field: Field, sample_rows: int) -> Ragged:
        """For each sample, the bytes of a field's member."""
        if isinstance(column, list) or field.is_decimal:
            assert not isinstance(column, Ragged)
            return Ragged.from_bytes([member_content(field, value) for value in column])
        if not field.is_array:
            assert isinstance(column, Ragged)
            if self._group == 1:
                return column
            texts = to_texts(column)
            groups = (texts[at : at + sample_rows] for at in range(0, len(texts), sample_rows))
            return Ragged.from_texts([json.dumps(group, ensure_ascii=False) for group in groups])
        dtype = np.dtype(field.dtype).newbyteorder("<")
        if isinstance(column, Ragged):
            template = _npy_header(field.dtype, f"({'#' * _LENGTH_DIGITS},)")
            digits = _digits(column.lengths, 10, _LENGTH_DIGITS)
            headers = np.tile(template, (len(column), 1))
            headers[:, template == ord("#")] = np.where(digits.cumsum(axis=1) > 0, digits + _ZERO, ord(" "))
            values = Ragged(column.values.astype(dtype).view(np.uint8), column.offsets * dtype.itemsize)
        else:
            headers = np.tile(
                _npy_header(field.dtype, self._shape(field, sample_rows)), (len(column) // sample_rows, 1)
            )
            values = Ragged.from_matrix(np.ascontiguousarray(column, dtype).reshape(len(headers), -1).view(np.uint8))
        return join_rows(Ragged.from_matrix(headers), values)
