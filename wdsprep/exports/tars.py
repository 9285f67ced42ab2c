"""The format `tars`: a dataset that stands alone, with the rows and all the fields of one that has a base."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from train_io.dataset import Dataset
from train_io.errors import DatasetError
from train_io.format.bfloat16 import without_bfloat16
from train_io.format.index import block_bytes
from train_io.format.layout import TAR_END, member_suffix
from train_io.format.manifest import FORMAT_VERSION, Field, IndexedTars, Manifest, Shard
from train_io.format.members import encoded_sample, member_content, npy_file
from train_io.ragged import Ragged, offsets_of
from train_io.reading.codecs import KEY, SAMPLES
from train_io.reading.columns import Columns, value_at
from train_io.reading.values import common_tensor
from train_io.store.filesystems import Stamp
from wdsprep import __version__
from wdsprep.execution.job import HoldsOutput
from wdsprep.exports.plan import Export, Stretch, stretches_of
from wdsprep.stages.publish import publish
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import REPLACEMENT_FOLDER
from wdsprep.storage.shard_files import IndexBuilder, publish_shard
from wdsprep.storage.tar import TarEncoder
from wdsprep.storage.tokenizer_files import read_tokenizer

Slab = tuple[np.ndarray, np.ndarray, int]  # Some samples' bytes, each one's offset in them, and their rows.


def write_tars(export: Export, job: HoldsOutput, fingerprint: str) -> None:
    """As a replacement, so that no shard lies in the output before all are complete."""
    stretches = [each for dataset in export.base.filled for each in _stretches(dataset)]
    names, folder = list(map(_name_of, stretches)), job.output.sub(REPLACEMENT_FOLDER)
    OutputFolder(job.output).require_free(names)
    target = OutputFolder(folder)
    target.clear_for(names)

    def write_shard(stretch: Stretch, chunks: Iterator[Columns]) -> tuple[Shard, Stamp]:
        dataset = stretch.dataset
        index = IndexBuilder(block_bytes(dataset.size * len(stretch.rows) // len(dataset)), _group(dataset.manifest))
        return publish_shard(folder, _name_of(stretch), dataset.split, _slabs(dataset, chunks, index), index)

    try:
        stamps = dict(export.for_each(stretches, None, write_shard))
    except BaseException:
        with contextlib.suppress(DatasetError):  # The next export clears them away.
            job.output.remove_tree(REPLACEMENT_FOLDER)
        raise
    manifest = replace(_standalone_manifest(export, list(stamps)), fingerprint=fingerprint)
    publish(job, REPLACEMENT_FOLDER, target, manifest, stamps, read_tokenizer(*export.base.chain[-1]))


def _group(whole: Manifest) -> int:
    """The base's, unless a layer adds rows of different shapes, which no group can hold."""
    return whole.group if all(field.can_be_grouped for field in whole.fields) else 1


def _stretches(dataset: Dataset) -> list[Stretch]:
    """Another tool's shards may all have the same keys, and two samples of one key would merge."""
    return stretches_of(dataset, offsets_of(dataset.shard_rows).tolist() if dataset.manifest.foreign else None)


def _name_of(stretch: Stretch) -> str:
    return f"{stretch.dataset.split}-{stretch.number:06d}.tar"


def _slabs(dataset: Dataset, chunks: Iterator[Columns], index: IndexBuilder) -> Iterator[Any]:
    slabs_of = _foreign_slabs if dataset.manifest.foreign else _own_slabs
    for columns in chunks:
        for data, sample_offsets, rows in slabs_of(dataset, columns):
            index.add(data.data, sample_offsets, rows)
            yield data
    yield bytes(TAR_END)


def _own_slabs(dataset: Dataset, columns: Columns) -> Iterator[Slab]:
    """Their keys count the rows anew. A short last group is a slab of its own."""
    manifest, numbers = dataset.manifest, columns["__row__"]
    in_whole_groups = len(numbers) - len(numbers) % _group(manifest)
    for rows in (slice(0, in_whole_groups), slice(in_whole_groups, len(numbers))):
        if count := len(numbers[rows]):
            members = {
                _as_bits(field).name: _for_encoder(field, columns[field.name][rows]) for field in manifest.fields
            }
            encoder = TarEncoder(dataset.split, list(map(_as_bits, manifest.fields)), _group(manifest))
            yield *encoder.encode(members, int(numbers[rows][0]), count), count


def _as_bits(field: Field) -> Field:
    """A field that NumPy can hold, and whose members are the same."""
    return replace(field, name=f"{field.name}.bfloat16", dtype="uint16") if field.dtype == "bfloat16" else field


def _for_encoder(field: Field, column: np.ndarray | Ragged) -> Any:
    if isinstance(column, Ragged):
        return column
    if not field.is_array:
        return Ragged.from_bytes([member_content(field, value) for value in column])
    if column.dtype == object:
        return list(column)
    return column["bfloat16"] if field.dtype == "bfloat16" else column


def _foreign_slabs(dataset: Dataset, columns: Columns) -> Iterator[Slab]:
    """They keep their keys and members."""
    added, encoded = {_foreign_suffix(field): columns[field.name] for field in dataset.manifest.fields}, []
    for row, sample in enumerate(columns[SAMPLES]):
        members = {suffix: content for suffix, content in sample.items() if suffix not in (KEY, "__url__")}
        members |= {suffix: npy_file(without_bfloat16(value_at(column, row))) for suffix, column in added.items()}
        encoded.append(encoded_sample(sample[KEY], members))
    yield np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded))), len(encoded)


def _foreign_type(field: Field) -> Field:
    """The manifest of such tars has no way to say bfloat16."""
    return replace(field, dtype="float32") if field.dtype == "bfloat16" else field


def _foreign_suffix(field: Field) -> str:
    return member_suffix(_foreign_type(field), 1)


def _standalone_manifest(export: Export, shards: list[Shard]) -> Manifest:
    """What its layers dropped and cut stays with them. The recipe is the one that says what the fields are."""
    whole, lowest = export.base.manifest, export.base.chain[-1].manifest
    manifest = replace(whole, format_version=FORMAT_VERSION, wids_version=1, writer=f"wdsprep {__version__}")
    manifest = replace(manifest, base=None, group=_group(whole), hashes=None, recipe=lowest.recipe, dropped_examples=[])
    if whole.base:
        manifest = replace(manifest, sources={}, dropped_tokens={})
    if whole.foreign:
        inputs = {split: _with_added_members(whole, split, shards) for split in whole.splits}
        manifest = replace(manifest, fields=[], inputs=msgspec.to_builtins(inputs))
    return manifest


def _with_added_members(whole: Manifest, split: str, shards: list[Shard]) -> IndexedTars:
    tars, added = whole.tars(split), {_foreign_suffix(field): _foreign_type(field) for field in whole.fields}
    shapes: dict[str, Any] = {suffix: field.shape for suffix, field in added.items() if field.has_one_shape}
    tensors: dict[str, Any] = {
        suffix: common_tensor([(added[suffix].dtype, shape)]) for suffix, shape in shapes.items()
    }
    files = sum(shard.split == split for shard in shards)
    return IndexedTars(files, [*tars.members, *added], "", None if tars.tensors is None else tars.tensors | tensors)
