"""The columns of a Parquet export: what a Loader gives, without padding, under the names that trainers know."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from train_io.dataset import Dataset
from train_io.fields.attention import keeps_documents_apart
from train_io.fields.sequences import MAIN, stored_name, token_fields_of
from train_io.format.bfloat16 import numpy_type, without_bfloat16
from train_io.format.manifest import Field, Manifest, kept_member
from train_io.ragged import Ragged, offsets_of
from train_io.reading.codecs import KEY, SAMPLES
from train_io.reading.columns import Columns
from wdsprep.arrays import to_numbers
from wdsprep.exports.tokens import Unpadded

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])  # As datasets stores one.
_IMAGE_FEATURE = {"_type": "Image"}


class Chunk:
    """Some rows' stored columns."""

    def __init__(self, dataset: Dataset, columns: Columns) -> None:
        self.dataset, self.columns = dataset, columns
        sequences: dict[str, Any] = {MAIN: dataset.codec.sequence, **dataset.codec.kept_sequences}
        self.tokens = functools.cache(lambda name: Unpadded(columns, name, sequences[name]))


class Column(NamedTuple):
    name: str
    type: pa.DataType
    needs: Sequence[str]  # The fields that it is made from.
    values: Callable[[Chunk], pa.Array]
    feature: Any = None  # What datasets should take it for, where its type does not say.


def columns_of(datasets: Sequence[Dataset]) -> list[Column]:
    """The same for all splits, as `load_dataset` needs."""
    first, manifest = datasets[0], datasets[0].manifest
    in_sequences = {*token_fields_of(first.codec), "document_starts", "source"}
    columns = [
        *_main_columns(first),
        *(each for name in manifest.kept_sequences for each in _kept_columns(first, name)),
    ]
    columns += [_stored_column(field, manifest) for field in manifest.fields if field.name not in in_sequences]
    if manifest.foreign:
        return [Column(KEY, pa.string(), [KEY], _values_of(KEY, pa.string())), *_member_columns(datasets), *columns]
    if "source" in first.codec.stored:
        columns.append(Column("source", pa.string(), ["source"], _values_of("source", pa.string())))
    return columns


def schema_of(columns: Sequence[Column]) -> pa.Schema:
    features = {column.name: column.feature for column in columns if column.feature}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.schema([(column.name, column.type) for column in columns], metadata)


# Tokens.


def _main_columns(dataset: Dataset) -> Iterator[Column]:
    codec, sequence = dataset.codec, dataset.codec.sequence
    if sequence is None:
        return
    apart, id_type = keeps_documents_apart(codec), _id_type(dataset, MAIN)
    column = functools.partial(_token_column, MAIN)
    yield column("input_ids", id_type, lambda rows: rows.ids)
    if not apart:  # With a mask, a model would ignore where the positions restart.
        yield column("attention_mask", np.int8, _ones)
    if "labels" not in codec.stored:
        yield column("labels", id_type, lambda rows: rows.labels(id_type, apart))
    elif "loss_mask" in codec.stored:
        yield column("loss_mask", np.int8, lambda rows: rows.stored("loss_mask"))
    if sequence.targets:
        yield column("targets", id_type, lambda rows: rows.targets(id_type, apart))
    if "token_type_ids" in token_fields_of(codec):
        types = column("token_type_ids", np.int8, lambda rows: rows.stored("token_type_ids"))
        yield types._replace(needs=[*types.needs, "token_type_ids"])
    if apart:
        yield (positions := column("position_ids", np.int32, Unpadded.positions))
        yield positions._replace(name="seq_lengths", values=lambda chunk: _lists(chunk.tokens(MAIN).document_lengths()))


def _kept_columns(dataset: Dataset, name: str) -> Iterator[Column]:
    id_type, column = _id_type(dataset, name), functools.partial(_token_column, name)
    labels = column(kept_member(name, "labels"), id_type, lambda rows: rows.labels(id_type, restart=False))
    if name == "labels":
        yield labels._replace(name=name)
    else:
        yield column(name, id_type, lambda rows: rows.ids)
        yield column(kept_member(name, "attention_mask"), np.int8, _ones)
        yield labels


def _token_column(sequence_name: str, name: str, dtype: Any, values: Callable[[Unpadded], np.ndarray]) -> Column:
    def as_lists(chunk: Chunk) -> pa.Array:
        rows = chunk.tokens(sequence_name)
        return _lists(Ragged(values(rows).astype(dtype, copy=False), rows.offsets))

    needs = [stored_name(sequence_name, each) for each in (MAIN, "attention_mask", "loss_mask", "document_starts")]
    return Column(name, pa.list_(pa.from_numpy_dtype(dtype)), needs, as_lists)


def _id_type(dataset: Dataset, name: str) -> np.dtype:
    """It holds -100 too."""
    return np.promote_types(dataset.codec.stored[name], np.int32)


def _ones(rows: Unpadded) -> np.ndarray:
    return np.ones(rows.offsets[-1], np.int8)


def _lists(rows: Ragged) -> pa.Array:
    return pa.ListArray.from_arrays(to_numbers(rows.offsets, np.int32), to_numbers(rows.values, rows.values.dtype))


# The other fields.


def _stored_column(field: Field, manifest: Manifest) -> Column:
    name = field.name

    def as_images(chunk: Chunk) -> pa.Array:
        values = chunk.columns[name]
        if field.dtype == "image":
            return pa.array([{"bytes": image} for image in values], _IMAGE)
        return pa.array([[{"bytes": image} for image in images] for images in values], pa.list_(_IMAGE))

    if field.dtype == "image":
        return Column(name, _IMAGE, [name], as_images, _IMAGE_FEATURE)
    if field.dtype == "images":
        return Column(name, pa.list_(_IMAGE), [name], as_images, {"_type": "List", "feature": _IMAGE_FEATURE})
    if not field.is_array:
        kind = pa.string() if field.dtype == "text" else pa.binary()
        return Column(name, kind, [name], _values_of(name, kind))
    dtype = without_bfloat16(np.empty(0, numpy_type(field.dtype))).dtype
    classes = list(manifest.summaries[name].classes) if name in manifest.summaries else []
    feature: Any = {"_type": "ClassLabel", "names": classes} if classes else None
    for _ in field.shape if feature else ():
        feature = {"_type": "List", "feature": feature}
    return _array_column(name, np.dtype(np.int64) if dtype.kind in "iu" else dtype, len(field.shape), feature)


def _array_column(name: str, dtype: np.dtype, axes: int, feature: Any = None) -> Column:
    def as_lists(chunk: Chunk) -> pa.Array:
        return nested_lists(chunk.dataset.codec.values(name, chunk.columns), dtype)

    kind = functools.reduce(lambda inner, _: pa.list_(inner), range(axes), pa.from_numpy_dtype(dtype))
    return Column(name, kind, [name], as_lists, feature)


def nested_lists(rows: np.ndarray | list[np.ndarray], dtype: np.dtype) -> pa.Array:
    """From arrays with as many axes each.

    >>> nested_lists([np.array([[1, 2]]), np.array([[3], [4]])], np.dtype("int64")).to_pylist()
    [[[1, 2]], [[3], [4]]]
    """
    if isinstance(rows, list):
        values, shapes = np.concatenate([row.reshape(-1) for row in rows]), np.array([row.shape for row in rows], int)
    else:
        values, shapes = rows.reshape(-1), np.full((len(rows), rows.ndim - 1), rows.shape[1:], int)
    column = pa.array(without_bfloat16(values).astype(dtype, copy=False))
    for axis in reversed(range(shapes.shape[1])):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        column = pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), column)
    return column


def _values_of(name: str, kind: pa.DataType) -> Callable[[Chunk], pa.Array]:
    return lambda chunk: pa.array(chunk.dataset.codec.values(name, chunk.columns), kind)


def _member_columns(datasets: Sequence[Dataset]) -> Iterator[Column]:
    """Of another tool's tars. A member is its bytes, unless all samples have it as an array of one shape."""
    own_fields = {field.name for field in datasets[0].manifest.fields}
    suffixes = {name: suffix for dataset in datasets for name, suffix in dataset.codec.stored.items()}
    for name, suffix in suffixes.items():
        if name in own_fields:
            continue
        tensor, *others = ((each.manifest.tars(each.split).tensors or {}).get(suffix) for each in datasets)
        if tensor and all(other == tensor for other in others) and "complex" not in tensor.dtype:
            yield _array_column(name, np.dtype(tensor.dtype), len(tensor.shape))
        else:
            yield Column(name, pa.binary(), [name], functools.partial(_member_bytes, name, suffix))


def _member_bytes(name: str, suffix: str, chunk: Chunk) -> pa.Array:
    codec, rows = chunk.dataset.codec, len(chunk.columns["__row__"])
    if name not in codec.stored:
        return pa.nulls(rows, pa.binary())
    return pa.array([sample.get(suffix) for sample in chunk.columns[SAMPLES]], pa.binary())
