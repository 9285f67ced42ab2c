"""manifest.json: what a dataset holds, and the only sign that it is complete."""

import contextlib
import json
import math
import os
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from train_io.errors import DamagedError, DatasetError, NotFoundError
from train_io.format.checksums import json_checksum
from train_io.storage import Store

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
PRIVATE_FOLDER = ".wdsprep"
TOKENIZER_NAME = f"{PRIVATE_FOLDER}/tokenizer.json"
MAX_MANIFEST_BYTES = 512 << 20

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Positive = Annotated[int, Meta(ge=1, lt=1 << 62)]
Checksum = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
Dtype = Literal["uint8", "uint16", "uint32", "int32", "float16", "float32", "text"]


class Field(Struct, frozen=True):
    """One stored field. `shape` is that of one row: () for a number, and (None,) where rows differ in length."""

    name: str
    dtype: Dtype
    shape: tuple[Positive | None, ...] = ()

    @property
    def is_array(self) -> bool:
        return self.dtype != "text"

    @property
    def is_fixed(self) -> bool:
        return self.is_array and None not in self.shape

    @property
    def row_bytes(self) -> int:
        """The size of a row's values; of one value, where rows differ in length."""
        return np.dtype(self.dtype).itemsize * math.prod(size or 1 for size in self.shape)


class Sequence(Struct, frozen=True):
    """How documents became rows."""

    mode: Literal["pad", "ragged", "pack", "fit"]
    length: Positive
    targets: bool = False  # Rows hold length + 1 tokens.
    prompt_length: Positive | None = None  # The slots before it hold the prompt, and carry no loss.
    pad_id: Count | None = None
    eos_id: Count | None = None
    padding_side: Literal["left", "right"] = "right"


class Shard(Struct, frozen=True, gc=False):
    """One tar. `url`, `nsamples` (keys, not rows) and `filesize` are the names that wids reads."""

    url: str
    nsamples: Count
    filesize: Count
    split: str
    rows: Count
    checksum: Checksum
    index: Checksum  # The checksum of its index, which is also that file's name.


class Split(Struct):
    samples: Count  # Rows.
    tokens: Count = 0  # Without padding.
    padding: Count = 0
    documents: Count = 0


class SourceCounts(Struct):
    """What became of one source's rows: read = documents + the sum of dropped."""

    read: Count = 0
    documents: Count = 0
    tokens: Count = 0
    truncated_documents: Count = 0
    truncated_tokens: Count = 0
    dropped: dict[str, Count] = {}
    bad_rows: list[str] = []  # "file:line: what is wrong", for the first of them.
    lengths: dict[int, Count] = {}  # Documents by tokens before truncation; a key is the top of its bin.


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    wids_version: int = 1
    writer: str = ""
    fingerprint: str = ""  # Of the recipe, tokenizer, models, map functions and inputs.
    # Another tool wrote the tars, so their members are whatever it chose, and `fields` is empty.
    foreign: bool = False
    fields: list[Field] = []
    group: Positive = 1
    sequence: Sequence | None = None
    tokenizer: dict[str, Any] | None = None  # name, revision, fingerprint, backend, ...
    models: dict[str, dict[str, Any]] = {}  # For each embedding: model, revision, pooling, normalize, ...
    inputs: dict[str, dict[str, Any]] = {}  # For each source: fingerprint, files, bytes, revision.
    recipe: dict[str, Any] = {}
    splits: dict[str, Split]
    source_names: list[str] = []  # The stored field `source` counts in this list.
    sources: dict[str, SourceCounts] = {}
    dropped_tokens: dict[str, Count] = {}  # Parts of kept documents, such as the packed stream's tail.
    # wids has no splits, so the list that it reads holds only one: train, where there is one.
    shardlist: list[Shard]
    other_shards: list[Shard] = []

    @property
    def all_shards(self) -> list[Shard]:
        return self.shardlist + self.other_shards

    def shards(self, split: str) -> list[Shard]:
        return [shard for shard in self.all_shards if shard.split == split]

    def to_bytes(self) -> bytes:
        content = json.loads(msgspec.json.encode(self))
        return json.dumps({**content, "checksum": json_checksum(content)}, indent=1).encode() + b"\n"


def parse_manifest(data: bytes, place: str) -> Manifest:
    def damaged(reason: object) -> DatasetError:
        return DamagedError(f"{place} is damaged: {reason}. Copy it again from where the dataset was written.")

    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON ({error})") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise DamagedError(f"{place} is damaged, or is not a wdsprep manifest: it has no valid format_version.")
    if version > FORMAT_VERSION:
        raise DatasetError(
            f"{place} has format version {version}, newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade wdsprep."
        )
    try:
        if content.pop("checksum", None) != json_checksum(content):
            raise damaged("its content does not match its checksum")
        manifest = msgspec.convert(content, Manifest, str_keys=True)
    except (ValueError, RecursionError) as error:
        raise damaged(error) from error
    if fault := _fault_in_fields(manifest) or _fault_in_shards(manifest):
        raise damaged(fault)
    return manifest


def _fault_in_fields(manifest: Manifest) -> str | None:
    """Readers size their arrays by the fields, so these must agree with each other before any shard is read."""
    if manifest.foreign:
        for suffixes in (each.get("members", []) for each in manifest.inputs.values()):
            if not isinstance(suffixes, list) or not all(isinstance(suffix, str) for suffix in suffixes):
                return "the members of its samples must be a list of names"
        return "shards of another tool cannot have fields or groups" if manifest.fields or manifest.group > 1 else None
    fields = {field.name: field for field in manifest.fields}
    if not fields or len(fields) != len(manifest.fields):
        return "it must name at least one field, and each only once"
    ragged = manifest.sequence and manifest.sequence.mode == "ragged" and manifest.group == 1
    for field in manifest.fields:
        if len(field.shape) > 1 or (None in field.shape and not (ragged and field.name in ("input_ids", "loss_mask"))):
            return f"the field {field.name!r} cannot have the shape {field.shape}"
    if sequence := manifest.sequence:
        width = sequence.length + sequence.targets
        shape = (None,) if sequence.mode == "ragged" else (width,)
        shapes = dict.fromkeys(("input_ids", "attention_mask", "loss_mask"), shape)
        for name, expected in (shapes | {"document_starts": (-(-width // 8),), "source": ()}).items():
            if name in fields and (fields[name].shape != expected or not fields[name].dtype.startswith("uint")):
                return f"the field {name!r} must hold unsigned integers of shape {expected}"
        if "input_ids" not in fields:
            return "it describes a sequence, but has no field input_ids"
    return None


def _fault_in_shards(manifest: Manifest) -> str | None:
    row_bytes = max(1, sum(field.row_bytes for field in manifest.fields if field.is_fixed))
    rows = dict.fromkeys(manifest.splits, 0)
    for shard in manifest.all_shards:
        steps = shard.url.replace("\\", "/").split("/")
        if "" in steps or ".." in steps or "::" in shard.url or "\0" in shard.url:
            return f"the shard {shard.url!r} lies outside the dataset"
        if shard.rows * row_bytes > shard.filesize:
            return f"the shard {shard.url!r} cannot hold {shard.rows:,} rows in {shard.filesize:,} bytes"
        rows[shard.split] = rows.get(shard.split, 0) + shard.rows
    if rows != {name: split.samples for name, split in manifest.splits.items()}:
        return "its shards do not add up to its splits"
    if sum(shard.filesize for shard in manifest.all_shards) >= 1 << 62:
        return "its shards are impossibly large"
    return None


def read_manifest(store: Store) -> Manifest:
    place = store.url_of(MANIFEST_NAME)
    if store.local and os.path.isfile(store.url):
        raise _names_a_file(store)
    if not store.local:
        with contextlib.suppress(DamagedError):  # Perhaps only on its way here.
            return parse_manifest(_manifest_bytes(store), place)
    return parse_manifest(_manifest_bytes(store), place)


def _names_a_file(store: Store) -> NotFoundError:
    return NotFoundError(f"{store} names a file, and a dataset is a folder. Try {store.url.rpartition('/')[0]}.")


def _manifest_bytes(store: Store) -> bytes:
    """In one request: asking for a range bounds memory, and spares asking for the size."""
    too_large = DatasetError(
        f"{store.url_of(MANIFEST_NAME)} has more than the {MAX_MANIFEST_BYTES:,} bytes that a manifest may have."
    )
    try:
        size = store.size(MANIFEST_NAME) if store.local else MAX_MANIFEST_BYTES
        if size > MAX_MANIFEST_BYTES:
            raise too_large
        data = store.read(MANIFEST_NAME, None, size + 1)
    except NotFoundError as error:
        if store.url.endswith((".tar", f"/{MANIFEST_NAME}")):
            raise _names_a_file(store) from error
        raise NotFoundError(
            f"{store} has no {MANIFEST_NAME}, so it is not a finished dataset. Check the URL, run `wdsprep write` "
            "again if it was interrupted, or run `wdsprep index` on tars from another tool."
        ) from error
    if len(data) > MAX_MANIFEST_BYTES:
        raise too_large
    return data
