"""A kept array of any shape: from nested lists, an ndarray, or a .npy file. Its blob is the .npy that is stored."""

import io
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from train_io.format.manifest import ARRAY_TYPES, MAX_AXES, ArrayType, Field
from train_io.format.members import array_in, npy_file, read_npy_header
from wdsprep.blobs.blob import BadBlobError, Blob, BlobSection, Location, RowBlobs
from wdsprep.blobs.column import fetch_blobs
from wdsprep.errors import first_line
from wdsprep.fields.blob import BlobField
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import Shape, common_shape
from wdsprep.fields.tokens import TokenField
from wdsprep.records import Columns
from wdsprep.sources import Documents

_NO_AXIS = -1  # Fills a row's shape up to MAX_AXES.
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_NO_NPY = {
    b"\x80": "is a pickle, which is never loaded",
    b"PK": "is an archive, as torch.save and numpy.savez write",
}


class _Header(NamedTuple):
    """A blob's detail."""

    dtype: str
    shape: tuple[int, ...]


class ArrayField(BlobField):
    class Settings(BlobSection):
        noun, takes_lists, may_be_labels, may_be_grouped = "array", True, True, True

        array: str
        dtype: ArrayType | None = None  # Default: that of the first rows.

        def checked(self, data: bytes, location: Location | None) -> Blob:
            array = self._in_stored_type(_loaded(data))
            stored = npy_file(array)
            return Blob.of(stored, location if stored == data else None, _Header(array.dtype.name, array.shape))

        def from_value(self, value: Any) -> Blob:
            array = _as_array(value)
            if isinstance(value, list | tuple | float) and array.dtype == np.float64 and not self.dtype:
                array = _converted(array, "float32", may_round=True)  # Python has no narrower floats to write.
            return _blob_of(self._in_stored_type(array))

        def from_column(self, column: pa.Array) -> list[Any] | None:
            holds_arrays = isinstance(column.type, (*_LIST_TYPES, pa.FixedShapeTensorType))
            return list(map(_from_arrow, column)) if holds_arrays else None

        def _in_stored_type(self, array: np.ndarray) -> np.ndarray:
            if array.dtype.kind not in "biuf":
                raise BadBlobError(f"holds values of the type {array.dtype.name}, and no real numbers")
            if array.ndim > MAX_AXES:
                raise BadBlobError(f"has {array.ndim} axes, over the limit of {MAX_AXES}")
            widest = "float64" if array.dtype.kind == "f" else "int64"
            own = array.dtype.name if array.dtype.name in ARRAY_TYPES else widest
            return _converted(array, self.dtype or own, may_round=self.dtype is not None)

    def __init__(self, name: str, settings: Settings, tokens: TokenField) -> None:
        super().__init__(name, settings, tokens)
        self._dtype: Any = settings.dtype or "float32"
        self.learns_from_rows = settings.dtype is None

    def first_values(self, documents: Documents) -> list[Any]:
        return [array.detail for (array,) in documents.blobs[self.key]]

    def learn_from(self, first_values: list[Any]) -> None:
        """The commonest type wins. Floats go first, since a list of them may happen to hold only whole numbers."""
        types = Counter(header.dtype for header in first_values if math.prod(header.shape))
        self._dtype = max(types, key=lambda name: (name.startswith("float"), types[name]), default=self._dtype)

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, self._dtype, (None,))]

    def stored_blobs(self, candidates: Candidates) -> list[RowBlobs]:
        """The candidates get the converted ones, so that equal arrays are copies however they were written."""
        rows = candidates.blobs(self.key)
        others = [row for row, arrays in enumerate(rows) if arrays and arrays[0].detail.dtype != self._dtype]
        for row, npy in zip(others, fetch_blobs([rows[row][0] for row in others], candidates.source), strict=True):
            array = array_in(npy, rows[row][0].detail.dtype)
            try:
                rows[row] = [_blob_of(_converted(array, self._dtype, may_round=False))]
            except BadBlobError:
                problem = f"holds {array.dtype} values, and the first rows hold {self._dtype}. Give the field a dtype"
                candidates.reject(row, f"the array {self.settings.template} {problem}")
        candidates.found_blobs[self.key] = rows
        return rows

    def member_length(self, blobs: RowBlobs) -> int:
        return sum(math.prod(array.detail.shape) for array in blobs)

    def to_columns(self, candidates: Candidates) -> Columns:
        shapes = np.full((candidates.count, MAX_AXES), _NO_AXIS, np.int64)
        for row, arrays in enumerate(candidates.blobs(self.key)):
            for array in arrays:
                shapes[row, : len(array.detail.shape)] = array.detail.shape
        return super().to_columns(candidates) | {f"{self.key}.shape": shapes}

    def shapes(self, columns: Columns) -> dict[str, Shape]:
        shapes = columns[f"{self.key}.shape"]
        extremes = (sizes[sizes != _NO_AXIS].tolist() for sizes in (shapes.min(axis=0), shapes.max(axis=0)))
        return {self.name: common_shape([tuple(size or None for size in sizes) for sizes in extremes])}

    def to_members(self, columns: Columns) -> Columns:
        return {self.name: [array_in(npy, self._dtype) for (npy,) in self.fetch(columns)]}


def _blob_of(array: np.ndarray) -> Blob:
    return Blob.of(npy_file(array), None, _Header(array.dtype.name, array.shape))


def _loaded(npy: bytes) -> np.ndarray:
    """A view, since NumPy's own reader would allocate whatever size the header claims."""
    if not npy.startswith(np.lib.format.MAGIC_PREFIX):
        what = next((what for start, what in _NO_NPY.items() if npy.startswith(start)), "is no .npy file")
        raise BadBlobError(f"{what}. Save one array with numpy.save, or have a map function load it")
    file = io.BytesIO(npy)
    try:
        shape, by_columns, dtype = read_npy_header(file)
        if min(shape, default=0) < 0:  # To `reshape`, -1 would mean any size.
            raise ValueError(f"its shape is {shape}")
        if dtype.hasobject:
            raise BadBlobError("holds pickled objects, which are never loaded. Save an array of numbers")
        return np.frombuffer(npy, dtype, offset=file.tell()).reshape(shape, order="F" if by_columns else "C")
    except (ValueError, OverflowError) as error:
        raise BadBlobError(f"is cut short or damaged ({first_line(error)})") from None


def _as_array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except Exception as error:  # A tensor converts itself, and raises what it likes.
        raise BadBlobError(f"is no array, or has lists of different lengths ({first_line(error)})") from None
    if array.dtype == object:
        raise BadBlobError(f"is a {type(value).__name__} that holds a null, or something else than numbers")
    return array


def _from_arrow(cell: pa.Scalar) -> Any:
    """In the column's own type. What is no array of numbers comes as lists, for `_as_array` to explain."""
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    values, shape = cell.values, [len(cell)]
    while isinstance(values.type, _LIST_TYPES) and not values.null_count:
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            break
        values, shape = values.flatten(), [*shape, max(lengths, default=0)]
    holds_numbers = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return np.from_dlpack(values).reshape(shape) if holds_numbers and not values.null_count else cell.as_py()


def _converted(array: np.ndarray, dtype: str, may_round: bool) -> np.ndarray:
    """With the same values. `may_round` allows the nearest float, but never an infinity for a number."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if may_round and converted.dtype.kind == "f":
            is_lost = np.isinf(converted) & ~np.isinf(array)
        else:  # Comparing two types can itself round, so the way back is tried too.
            is_lost = (converted != array) | (converted.astype(array.dtype) != array)
            is_lost &= ~(np.isnan(converted) & np.isnan(array))
    if is_lost.any():
        raise BadBlobError(
            f"has the value {array[is_lost][0]}, which {dtype} cannot hold. Give the field another dtype"
        )
    return converted
