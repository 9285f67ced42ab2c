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
from wdsprep.errors import first_line
from wdsprep.fields.blob import BlobField
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import Shape, common_shape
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


class ArraySection(BlobSection):
    noun, holds_numbers, takes_lists, may_be_labels, may_be_grouped = "array", True, True, True, True

    array: str
    dtype: ArrayType | None = None  # Default: that of the first rows.
    # What the first rows show. The plan sets them.
    _usual_dtype: str | None = None
    _empty_shape: tuple[int, ...] = (0,)  # An empty list does not show how many axes it lacks.

    @property
    def stored_dtype(self) -> Any:
        return self.dtype or self._usual_dtype

    def learn_from(self, headers: list[_Header]) -> None:
        """The commonest type wins. Floats go first, since a list of them may happen to hold only whole numbers."""
        filled = [header for header in headers if math.prod(header.shape)]
        types = Counter(header.dtype for header in filled)
        self._usual_dtype = max(types, key=lambda name: (name.startswith("float"), types[name]), default="float32")
        shape = common_shape([header.shape for header in filled])
        self._empty_shape = (0, *(size or 0 for size in shape[1:]))

    def checked(self, data: bytes, location: Location | None) -> Blob:
        array = self._in_stored_type(_loaded(data))
        stored = npy_file(array)
        return Blob.of(stored, location if stored == data else None, _Header(array.dtype.name, array.shape))

    def from_column(self, column: pa.Array) -> list[Any] | None:
        holds_arrays = isinstance(column.type, (*_LIST_TYPES, pa.FixedShapeTensorType))
        return [cell if cell.is_valid else None for cell in column] if holds_arrays else None

    def from_value(self, value: Any) -> Blob:
        array = _from_arrow(value) if isinstance(value, pa.Scalar) else _as_array(value)
        if isinstance(value, list | tuple | float) and array.dtype == np.float64:  # Python has no other floats.
            array = _converted(array, self.stored_dtype or "float32", may_round=True)
        if isinstance(value, list | tuple | pa.Scalar) and array.shape[:1] == (0,):
            array = array.reshape(self._empty_shape)
        array = self._in_stored_type(array)
        return Blob.of(npy_file(array), None, _Header(array.dtype.name, array.shape))

    def _in_stored_type(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "biuf":
            raise BadBlobError(f"holds values of the type {array.dtype.name}, and no real numbers")
        if array.ndim > MAX_AXES:
            raise BadBlobError(f"has {array.ndim} axes, over the limit of {MAX_AXES}")
        widest = "float64" if array.dtype.kind == "f" else "int64"
        own = array.dtype.name if array.dtype.name in ARRAY_TYPES else widest
        return _converted(array, self.stored_dtype or own, may_round=self.dtype is not None)


class ArrayField(BlobField):
    Settings = ArraySection
    learns_from_rows = True

    def first_values(self, documents: Documents) -> list[Any]:
        return [array.detail for (array,) in documents.blobs[self.key]]

    def learn_from(self, first_values: list[Any]) -> None:
        self.settings.learn_from(first_values)

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, self.settings.stored_dtype or "float32", (None,))]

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
        return {self.name: [array_in(npy, self.settings.stored_dtype) for (npy,) in self.fetch(columns)]}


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


def _from_arrow(cell: pa.Scalar) -> np.ndarray:
    """In the column's own type, and far faster than through Python's lists."""
    if isinstance(cell, pa.FixedShapeTensorScalar):
        if (order := cell.type.permutation) and order != sorted(order):  # pyarrow gives wrong values for those.
            raise BadBlobError("is a tensor with permuted axes. Save it from numpy.ascontiguousarray")
        return _from_arrow(cell.value).reshape(cell.type.shape)
    values, shape = cell.values, [len(cell)]
    while isinstance(values.type, _LIST_TYPES) and not values.null_count:
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            break
        values, shape = values.flatten(), [*shape, max(lengths, default=0)]
    holds_numbers = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if holds_numbers and not values.null_count:
        return np.from_dlpack(values).reshape(shape)
    return _as_array(cell.as_py())  # Truth values, or a fault for it to explain.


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
        fix = "Give the field a dtype that holds or rounds it"
        raise BadBlobError(f"has the {array.dtype} value {array[is_lost][0]}, which {dtype} cannot hold. {fix}")
    return converted
