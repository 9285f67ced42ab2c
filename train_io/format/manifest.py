"""manifest.json: what a dataset holds, and the only sign that it is complete."""

import contextlib
import json
import math
import os
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from train_io.arithmetic import ceil_div
from train_io.errors import DamagedError, DatasetError, NotFoundError
from train_io.format.bfloat16 import numpy_type
from train_io.format.checksums import json_checksum
from train_io.store.files import Store

FORMAT_VERSION = 4
MANIFEST_NAME = "manifest.json"
PRIVATE_FOLDER = ".wdsprep"
COMPANIONS_OF_TOKENS = ("attention_mask", "loss_mask", "labels")  # A kept sequence has its own of each.
MAX_MANIFEST_BYTES = 512 << 20
MAX_AXES = 8  # Of an array, so that its shape fits a .npy header of 128 bytes.

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Positive = Annotated[int, Meta(ge=1, lt=1 << 62)]
Checksum = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
NumberType = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "float32", "float64"]
ArrayType = Literal[NumberType, "bool"]
Dtype = Literal[ArrayType, "bfloat16", "text", "image", "images", "bytes"]
TensorType = Literal["bool", "int64", "uint64", "float16", "float32", "float64", "complex64", "complex128"]
ARRAY_TYPES = frozenset(get_args(ArrayType))


def kept_member(name: str, main_name: str) -> str:
    """The kept sequence's field for one of the main sequence's: NAME for input_ids, and NAME_labels for labels."""
    return name if main_name == "input_ids" else f"{name}_{main_name}"


class Field(Struct, frozen=True):
    """One stored field. `shape` is that of one row: () for a number, and None for an axis along which rows differ."""

    name: str
    dtype: Dtype
    shape: tuple[Positive | None, ...] = ()
    has_stock_name: bool = False  # Its member is KEY.NAME, in the form that stock webdataset decodes under that suffix.

    @property
    def is_array(self) -> bool:
        return self.dtype in ARRAY_TYPES or self.dtype == "bfloat16"

    @property
    def is_decimal(self) -> bool:
        """Whether it is a number that is stored as its digits."""
        return self.has_stock_name and self.name == "cls" and self.is_array

    @property
    def has_one_shape(self) -> bool:
        return self.is_array and None not in self.shape

    @property
    def is_fixed(self) -> bool:
        """Whether all its members have one size."""
        return self.has_one_shape and not self.is_decimal

    @property
    def can_be_grouped(self) -> bool:
        return self.is_fixed or self.dtype == "text"

    @property
    def row_bytes(self) -> int:
        """The size of a row's values; of one value, where rows differ in length."""
        return numpy_type(self.dtype).itemsize * math.prod(size or 1 for size in self.shape)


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
    """What became of one source's rows: read + repeats = documents + the sum of dropped."""

    read: Count = 0
    documents: Count = 0
    tokens: Count = 0
    truncated_documents: Count = 0
    truncated_tokens: Count = 0
    dropped: dict[str, Count] = {}
    # "file:line: what is wrong", for the first of them. Like `dropped_examples`, it is stored empty.
    bad_rows: list[str] = []
    lengths: dict[int, Count] = {}  # Documents by tokens before truncation; a key is the top of its bin.
    repeats: Count = 0  # Those of its documents that `repeat` added.


class Histogram(Struct):
    edges: list[float]  # One more than there are counts.
    counts: list[Count]


class Summary(Struct, omit_defaults=True):
    """What the rows of all splits hold in one field."""

    classes: dict[str, Count] = {}  # Their rows. A stored number is a place in this order.
    values: dict[int, Count] = {}  # For a few whole numbers without names.
    histogram: Histogram | None = None
    truncated_rows: Count = 0  # Of a kept sequence.


class DroppedExample(Struct, omit_defaults=True):
    reason: str
    place: str  # As in "file:line", or "web, in train" for one that matched another.
    text: str  # Its start, or the part that matched.
    thumbnail: bytes = b""  # A JPEG of the row's image.
    score: float | None = None
    matched_place: str = ""  # Of the document that it was dropped for, or the URL of the dataset that holds that.
    matched_text: str = ""


class Hashes(Struct):
    """What `dedup.against` reads of a dataset: the checksums of its files of each kind, which are also their names."""

    digests: list[Checksum]
    signatures: list[Checksum]
    version: Positive = 1  # From 2 on, signatures leave out what a recipe adds to all rows, and labels count.
    labels: str = ""  # A checksum of the labels' names and classes, if the rows have any.


class Tensor(Struct, frozen=True):
    """A .npy member that all samples have in one shape, and the type that holds all its values in a batch."""

    dtype: TensorType
    shape: tuple[Count, ...]


class IndexedTars(Struct):
    """What `wdsprep index` found in one split."""

    files: Count = 0
    members: list[str] = []  # Their suffixes.
    folder: str = ""  # Where the shards' URLs start from, as `store.pointers` has it.
    tensors: dict[str, Tensor] | None = None  # By suffix. Versions 1 and 2 do not say.


class Choice(Struct, frozen=True, gc=False):
    """The `rows` that one shard keeps, of the `span` rows of the base that start at `first`."""

    first: Count
    span: Positive
    rows: Positive
    checksum: Checksum | None  # Of the file that says which, and also its name. None where all are kept.


class BaseSplit(Struct):
    fingerprint: Checksum
    choices: list[Choice]  # Rising. If the dataset has fields of its own, each belongs to one of its shards.


class Base(Struct):
    """The dataset that this one is built on."""

    folder: str  # As `store.pointers` has it.
    splits: dict[str, BaseSplit]
    shapes: dict[str, tuple[Positive, ...]] = {}  # Of the base's arrays that vary there, and not in the rows kept.


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    wids_version: int = 1  # Or 0, which wids refuses, if it would look for `shardlist` in the wrong folder.
    writer: str = ""
    fingerprint: str = ""  # Of the recipe, tokenizer, models, map functions and inputs.
    # Another tool wrote the tars, so their members are whatever it chose, and `fields` is empty.
    foreign: bool = False
    base: Base | None = None  # With one, `fields`, `models` and the shards are only what this dataset adds.
    fields: list[Field] = []
    group: Positive = 1
    sequence: Sequence | None = None
    kept_sequences: dict[str, Sequence] = {}  # By the name of their field.
    tokenizer: dict[str, Any] | None = None  # name, revision, fingerprint, backend, files, ...
    models: dict[str, dict[str, Any]] = {}  # For each embedding: model, revision, pooling, normalize, ...
    inputs: dict[str, dict[str, Any]] = {}  # For each source: fingerprint, files, bytes, revision. See also `tars`.
    recipe: dict[str, Any] = {}
    splits: dict[str, Split]
    source_names: list[str] = []  # The stored field `source` counts in this list.
    sources: dict[str, SourceCounts] = {}
    dropped_tokens: dict[str, Count] = {}  # Parts of kept documents, such as the packed stream's tail.
    summaries: dict[str, Summary] = {}  # By a field's name, and under "filter.similarity" for the scores.
    dropped_examples: list[DroppedExample] = []
    hashes: Hashes | None = None
    # wids has no splits, so the list that it reads holds only one: train, where there is one.
    shardlist: list[Shard]
    other_shards: list[Shard] = []

    @property
    def all_shards(self) -> list[Shard]:
        return self.shardlist + self.other_shards

    @property
    def choices(self) -> list[Choice]:
        """Of all splits."""
        return [choice for split in self.base.splits.values() for choice in split.choices] if self.base else []

    def shards(self, split: str) -> list[Shard]:
        return [shard for shard in self.all_shards if shard.split == split]

    def tars(self, split: str) -> IndexedTars:
        """A `foreign` dataset has one in `inputs` for each split."""
        return msgspec.convert(self.inputs.get(split, {}), IndexedTars) if self.foreign else IndexedTars()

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
    if fault := _fault_in_fields(manifest) or _fault_in_shards(manifest) or _fault_in_base(manifest):
        raise damaged(fault)
    return manifest


def _fault_in_fields(manifest: Manifest) -> str | None:
    """Readers size their arrays by the fields, so these must agree with each other before any shard is read."""
    if manifest.foreign:
        for split in manifest.inputs:
            try:
                manifest.tars(split)
            except ValueError as error:
                return f"the tars of the split {split!r} are described wrongly ({error})"
        return "shards of another tool cannot have fields or groups" if manifest.fields or manifest.group > 1 else None
    fields = {field.name: field for field in manifest.fields}
    if not (fields or manifest.base) or len(fields) != len(manifest.fields):
        return "it must name at least one field, and each only once"
    shapes = _token_shapes(manifest)
    for field in manifest.fields:
        expected = shapes.get(field.name)
        if len(field.shape) > MAX_AXES or (field.is_decimal and field.shape):
            return f"the field {field.name!r} cannot have the shape {field.shape}"
        if expected is not None and (field.shape != expected or not field.dtype.startswith("uint")):
            return f"the field {field.name!r} must hold unsigned integers of shape {expected}"
        if manifest.group > 1 and not field.can_be_grouped:
            return f"the field {field.name!r} cannot be in groups"
    needed = [*(["input_ids"] if manifest.sequence else []), *manifest.kept_sequences]
    if missing := [name for name in needed if name not in fields]:
        return f"it describes a sequence, but has no field {missing[0]}"
    return None


def ragged_token_fields(manifest: Manifest) -> set[str]:
    """The stored fields that have a value for each token, in rows of different lengths."""
    shapes = _token_shapes(manifest)
    return {field.name for field in manifest.fields if shapes.get(field.name) == (None,)}


def _token_shapes(manifest: Manifest) -> dict[str, tuple[int | None, ...]]:
    """For the fields that the sequences or the sources give a meaning."""

    def shape_of(sequence: Sequence) -> tuple[int | None]:
        return (None,) if sequence.mode == "ragged" else (sequence.length + sequence.targets,)

    shapes: dict[str, tuple[int | None, ...]] = {}
    for name, kept in manifest.kept_sequences.items():
        shapes |= {kept_member(name, each): shape_of(kept) for each in ("input_ids", "attention_mask", "loss_mask")}
    if sequence := manifest.sequence:
        shapes |= dict.fromkeys(per_token_names(manifest), shape_of(sequence))
        shapes["document_starts"] = (ceil_div(sequence.length + sequence.targets, 8),)
    if manifest.source_names:
        shapes["source"] = ()
    return shapes


def per_token_names(manifest: Manifest) -> list[str]:
    """Stored fields of these names have a value for each token of the main sequence."""
    names = ["input_ids", "attention_mask", "loss_mask"]
    return names if manifest.format_version == 1 else [*names, "token_type_ids"]  # It was free for any kept text.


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
    if not manifest.base and rows != {name: split.samples for name, split in manifest.splits.items()}:
        return "its shards do not add up to its splits"
    if sum(shard.filesize for shard in manifest.all_shards) >= 1 << 62:
        return "its shards are impossibly large"
    return None


def _fault_in_base(manifest: Manifest) -> str | None:
    if (base := manifest.base) is None:
        return None
    if manifest.foreign or manifest.group > 1 or not all(field.is_array for field in manifest.fields):
        return "a dataset with a base can add only arrays, without groups"
    if not base.splits or base.splits.keys() != manifest.splits.keys() | {each.split for each in manifest.all_shards}:
        return "its splits are not those that it takes from its base"
    for name, split in base.splits.items():
        rows, shard_rows = [choice.rows for choice in split.choices], [shard.rows for shard in manifest.shards(name)]
        adds_up = name in manifest.splits and sum(rows) == manifest.splits[name].samples
        is_rising = all(first.first + first.span <= second.first for first, second in pairwise(split.choices))
        has_files = all(choice.checksum or choice.rows == choice.span for choice in split.choices)
        if not (adds_up and is_rising and has_files) or shard_rows != (rows if manifest.fields else []):
            return f"the rows that it keeps of the split {name!r} do not add up"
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
