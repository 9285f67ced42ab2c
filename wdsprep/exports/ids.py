"""The formats that hold nothing but ids: `flat`, and Megatron's indexed dataset."""

import functools
import struct
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from train_io.dataset import Dataset
from train_io.reading.columns import Columns
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.exports.output import is_export
from wdsprep.exports.plan import Export, PlannedFiles, Stretch
from wdsprep.exports.tokens import DocumentStream
from wdsprep.storage.folder import Folder

_TOKEN_FIELDS = ("input_ids", "attention_mask", "document_starts")
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Its magic, version, type of id, sequences, and documents plus one.
_MEGATRON_MAGIC, _MEGATRON_VERSION = b"MMIDIDX\0\0", 1
_MEGATRON_CODES = {"int32": 4, "uint16": 8}
_LARGEST_INT32 = np.iinfo(np.int32).max
_ENTRIES_AT_ONCE = 1 << 18


def plan_flat(export: Export) -> PlannedFiles:
    _require_only_ids(export, "flat")
    dtype = _stored_type(export.base.filled[0]).newbyteorder("<")

    def write_split(folder: Folder, stretch: Stretch, chunks: Iterator[Columns]) -> None:
        ids = (ids.astype(dtype).view(np.uint8) for ids, _ in _stream(stretch.dataset, chunks))
        folder.publish(f"{stretch.dataset.split}.bin", ids)

    note(f"The ids are {dtype.name}.")
    return _for_each_split(export, ["bin"], write_split)


def plan_megatron(export: Export) -> PlannedFiles:
    _require_only_ids(export, "megatron")
    dtype = np.dtype("<u2" if _stored_type(export.base.filled[0]).itemsize <= 2 else "<i4")

    def write_split(folder: Folder, stretch: Stretch, chunks: Iterator[Columns]) -> None:
        dataset = stretch.dataset
        with tempfile.TemporaryFile() as edges:  # A corpus can have billions of documents.
            folder.publish(f"{dataset.split}.bin", _noting_edges(_stream(dataset, chunks), edges, dtype, dataset))
            folder.publish(f"{dataset.split}.idx", _megatron_index(edges, dtype, dataset))

    return _for_each_split(export, ["bin", "idx"], write_split)


def _for_each_split(
    export: Export, extensions: list[str], write_split: Callable[[Folder, Stretch, Iterator[Columns]], None]
) -> PlannedFiles:
    splits = [Stretch(dataset, 0, range(len(dataset))) for dataset in export.base.filled]
    return PlannedFiles(
        [f"{stretch.dataset.split}.{extension}" for stretch in splits for extension in extensions],
        lambda folder: export.for_each(splits, _TOKEN_FIELDS, functools.partial(write_split, folder)),
    )


def _require_only_ids(export: Export, format: str) -> None:
    """Kept texts and the source say where a row is from. Any other field is part of what a model learns."""
    manifest, place = export.base.manifest, export.base.store
    if manifest.sequence is None:
        raise WdsprepError(f"{place} has no input_ids, and {format} holds nothing else. Use --format parquet.")
    if manifest.sequence.mode == "pack" and is_export(export.base.chain[-1].manifest):
        raise WdsprepError(
            f"the packed rows of {place} are an export's, which does not record where rows were left out, so their "
            "documents cannot be joined. Export the dataset that it was made from, or use --format parquet."
        )
    others = {field.name: field for field in manifest.fields if field.name not in _TOKEN_FIELDS}
    learnt = [name for name in export.without_dropped(others) if others[name].dtype != "text" and name != "source"]
    if lost := list(dict.fromkeys(map(export.owner_of, learnt))):
        effect = ", so prompts would be learnt" if "loss_mask" in lost else ""
        raise WdsprepError(
            f"{format} holds only ids, and the rows of {place} also have {', '.join(lost)}{effect}. Use --format "
            f"parquet; or if the ids alone are meant, add {' '.join(f'--drop {name}' for name in lost)}."
        )


def _stored_type(dataset: Dataset) -> np.dtype:
    return np.dtype(dataset.codec.stored["input_ids"])


def _stream(dataset: Dataset, chunks: Iterator[Columns]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    assert dataset.manifest.sequence is not None
    return map(DocumentStream(dataset.manifest.sequence).take, chunks)


def _noting_edges(
    stream: Iterator[tuple[np.ndarray, np.ndarray]], edges: IO[bytes], dtype: np.dtype, dataset: Dataset
) -> Iterator[np.ndarray]:
    """The ids' bytes. `edges` gets the token at which each document starts, and the last one ends."""
    tokens = 0
    for ids, starts in stream:
        if (highest := ids.max(initial=0)) > _LARGEST_INT32:
            raise WdsprepError(f"{dataset.store} has the id {highest:,}, and megatron's are int32. Use --format flat.")
        edges.write((tokens + starts).astype("<i8").tobytes())
        tokens += len(ids)
        yield ids.astype(dtype).view(np.uint8)
    edges.write(struct.pack("<q", tokens))


def _megatron_index(edges: IO[bytes], dtype: np.dtype, dataset: Dataset) -> Iterator[bytes]:
    """Each sequence's length, then each one's offset in bytes, and then each document's first sequence."""
    documents = edges.tell() // 8 - 1

    def edges_of_documents() -> Iterator[np.ndarray]:
        for first in range(0, documents, _ENTRIES_AT_ONCE):
            edges.seek(8 * first)
            yield np.frombuffer(edges.read(8 * (_ENTRIES_AT_ONCE + 1)), "<i8")

    yield _MEGATRON_HEADER.pack(
        _MEGATRON_MAGIC, _MEGATRON_VERSION, _MEGATRON_CODES[dtype.name], documents, documents + 1
    )
    for lengths in map(np.diff, edges_of_documents()):
        if lengths.max() > _LARGEST_INT32:
            raise WdsprepError(
                f"{dataset.store} has a document of {lengths.max():,} tokens, more than megatron can index. "
                "Write its token file in several parts, or use --format flat."
            )
        yield lengths.astype("<i4").tobytes()
    for some in edges_of_documents():
        yield (some[:-1] * dtype.itemsize).astype("<i8").tobytes()
    for first in range(0, documents + 1, _ENTRIES_AT_ONCE):
        yield np.arange(first, min(first + _ENTRIES_AT_ONCE, documents + 1), dtype="<i8").tobytes()
