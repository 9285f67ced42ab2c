"""The format `parquet`: files that `datasets.load_dataset` opens, and the tokenizer beside them."""

import functools
import io
import json
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from train_io.format.manifest import Manifest
from train_io.reading.columns import Columns
from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.exports.columns import Chunk, Column, columns_of, schema_of
from wdsprep.exports.plan import Export, PlannedFiles, Stretch, stretches_of
from wdsprep.storage.data_card import CARD_NAME, parquet_card
from wdsprep.storage.folder import Folder
from wdsprep.storage.tokenizer_files import read_tokenizer
from wdsprep.tokenizing.saved_files import PIPELINE_FILE, Files, with_generic_class, with_settings

TOKENIZER_FOLDER = "tokenizer"


def plan_parquet(export: Export) -> PlannedFiles:
    """The card comes first. It names every file, so `load_dataset` fails while one is missing."""
    columns = _chosen_columns(export)
    schema, needed = schema_of(columns), {field for column in columns for field in column.needs}
    by_split = {dataset.split: stretches_of(dataset) for dataset in export.base.filled}
    stretches = [stretch for own in by_split.values() for stretch in own]
    tokenizer = {f"{TOKENIZER_FOLDER}/{name}": data for name, data in _tokenizer_files(export).items()}
    card = parquet_card({split: list(map(_name_of, own)) for split, own in by_split.items()}, bool(tokenizer))
    side_files = {CARD_NAME: card.encode(), **tokenizer}

    def write_file(folder: Folder, stretch: Stretch, stored: Iterator[Columns]) -> None:
        chunks = (Chunk(stretch.dataset, each) for each in stored)
        tables = (pa.table([column.values(chunk) for column in columns], schema=schema) for chunk in chunks)
        folder.publish(_name_of(stretch), _encoded(tables, schema))

    def write(folder: Folder) -> None:
        for name, data in side_files.items():
            folder.publish(name, [data])
        export.for_each(stretches, needed, functools.partial(write_file, folder))

    return PlannedFiles([*side_files, *map(_name_of, stretches)], write)


def _name_of(stretch: Stretch) -> str:
    return f"{stretch.dataset.split}-{stretch.number:05d}.parquet"


def _chosen_columns(export: Export) -> Sequence[Column]:
    every_column = columns_of(export.base.filled)
    names = [column.name for column in every_column]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise WdsprepError(f"{export.base.store} keeps a field {repeated[0]}, which trainers take for ours. Rename it.")
    if not (kept := export.without_dropped(names)):
        raise RecipeError("every column is dropped. Keep one.")
    _require_aligned(export.base.manifest, kept)
    return [column for column in every_column if column.name in kept]


def _require_aligned(manifest: Manifest, names: Sequence[str]) -> None:
    """A function's outputs stay as they are stored, so only padding that comes last may go from beside them."""
    padded = [each for each in (manifest.sequence, *manifest.kept_sequences.values()) if each and each.mode == "pad"]
    lengths = [each.length for each in padded if each.padding_side == "left" or each.prompt_length]
    per_slot = {(slots,) for length in lengths for slots in (length, length - 1)}  # Or for each next token.
    for field in manifest.fields:
        is_computed = manifest.models.get(field.name, {}).get("kind") == "function"
        if is_computed and field.name in names and field.shape[:1] in per_slot:
            raise WdsprepError(
                f"{field.name} has a value for each of a row's {field.shape[0]:,} slots, which would not match the "
                f"tokens once the padding before them is gone. Use --format tars, or add --drop {field.name}."
            )


def _tokenizer_files(export: Export) -> Files:
    lowest, sequence = export.base.chain[-1], export.base.manifest.sequence
    stored = read_tokenizer(*lowest)
    if stored.files or not lowest.manifest.tokenizer:
        return dict(stored.files)
    # Before 0.3.0, a dataset kept only its pipeline.
    note(f"{lowest.store} keeps no chat template, and of its named tokens only pad and eos. Write it again for those.")
    if not stored.decoder or lowest.manifest.tokenizer.get("backend") == "transformers":  # That one only decodes.
        return {}
    added = {token["id"]: token["content"] for token in json.loads(stored.decoder)["added_tokens"]}
    named = {"pad_token": added.get(sequence.pad_id), "eos_token": added.get(sequence.eos_id)} if sequence else {}
    side = sequence.padding_side if sequence else "right"
    return with_generic_class(with_settings({PIPELINE_FILE: stored.decoder}, **named, padding_side=side))


def _encoded(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[bytes]:
    """A file's bytes, one row group at a time."""
    sink = _Sink()
    # Ids are smaller and sooner written with zstd alone than with a dictionary.
    with ParquetWriter(sink, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
        for table in tables:
            writer.write_table(table)
            yield sink.take()
    yield sink.take()


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self._written: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        taken, self._written = self._written, []
        return b"".join(taken)
