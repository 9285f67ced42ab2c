"""WebDataset tars: each sample's members as columns. Text and JSON are parsed, and others are bytes."""

import functools
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from train_io.errors import DatasetError
from train_io.format.tars import TarMember, TarReader
from wdsprep.blobs.blob import LocatedBytes, OversizedMember
from wdsprep.errors import WdsprepError
from wdsprep.images.opening import COMMON_EXTENSIONS, has_image_extension
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.sources import limits
from wdsprep.sources.column_paths import folded, match_column
from wdsprep.sources.find.access import location_in
from wdsprep.sources.formats.json_lines import parse_json
from wdsprep.sources.formats.sniffed import SniffedFile, as_utf8, encoding_fault, encoding_of
from wdsprep.sources.rows import BadRow, FoundRow, Row, RowBatch, in_batches
from wdsprep.sources.types import Part

_JSON_EXTENSIONS = ("json", "jsn")
_TEXT_EXTENSIONS = ("txt", "text", "transcript", "caption", "cls", "cls2", "index", "inx", "id", *_JSON_EXTENSIONS)
_ANY_IMAGE = "image"
_LEAST_SAMPLE_BYTES = 256  # Other members lie between the captions, so a batch must not wait for its fill of text.


class _Wanted(NamedTuple):
    paths: tuple[str, ...] | None  # None for a map function, which may use any.
    blob_templates: tuple[str, ...]
    copied_templates: tuple[str, ...]


class _Forms(NamedTuple):
    """How a member is read."""

    as_text: bool
    as_bytes: bool


def copied_column(suffix: str) -> str:
    """The column with the bytes of a member that is parsed too."""
    return f"{folded(suffix)} as bytes"


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    batch_bytes = limits.BATCH_BYTES if sniffed.source.reads_blobs else None  # Or a batch would have few rows.
    return in_batches(_samples(sniffed, paths), sniffed.name, batch_bytes)


def _samples(sniffed: SniffedFile, paths: Sequence[str] | None) -> Iterator[FoundRow]:
    used_before: dict[str, frozenset[str]] = {}  # For each key, the members that the recipe has had from it.
    source = sniffed.source
    wanted = _Wanted(None if paths is None else tuple(paths), source.blob_templates, source.copied_templates)
    try:
        with sniffed.open() as stream:
            tar = TarReader(stream, sniffed.name, seekable=not sniffed.compression)
            files = (member for member in tar.members() if member.header.isreg() and not member.is_hidden)
            for key, members in groupby(files, lambda member: member.key):
                try:
                    row, nbytes = _sample(sniffed, tar, members, wanted)
                    _require_adjacent(sniffed, key, _used_members(row, wanted.paths), used_before)
                except BadRow as fault:
                    yield BadRow(str(fault)), f"sample {key}", _LEAST_SAMPLE_BYTES
                else:
                    yield {"__key__": key} | _with_short_names(row), f"sample {key}", max(nbytes, _LEAST_SAMPLE_BYTES)
            tar.require_end()
    except DatasetError as error:
        raise WdsprepError(str(error)) from error


def _sample(sniffed: SniffedFile, tar: TarReader, members: Iterable[TarMember], wanted: _Wanted) -> tuple[Row, int]:
    """The members that are not read are None."""
    row: Row = {}
    nbytes = 0
    for member in members:
        suffix, size = member.suffix, member.header.size
        if suffix in row or suffix == "__key__":
            raise BadRow(f"its member {suffix}: it occurs twice")
        row[suffix] = None
        as_text, as_bytes = _forms_of(suffix, wanted)
        if as_bytes and nbytes + size > limits.ROW_BYTES:
            row[suffix] = OversizedMember()
        elif as_text or as_bytes:
            data = tar.read(member, limits.ROW_BYTES + 1)
            row[suffix] = _located(data, sniffed, member) if as_bytes else None
            nbytes += size
            if as_text:
                _add_parsed(row, suffix, data, sniffed, wanted)
    return row, nbytes


def _located(data: bytes, sniffed: SniffedFile, member: TarMember) -> LocatedBytes:
    located = LocatedBytes(data)
    lies_as_it_is = not sniffed.compression and not member.header.issparse()
    located.location = location_in(sniffed.file, member.header.offset_data) if lies_as_it_is else None
    return located


def _add_parsed(row: Row, suffix: str, data: bytes, sniffed: SniffedFile, wanted: _Wanted) -> None:
    """A member that is wanted as bytes too stays so if it is no text."""
    as_bytes = row[suffix]
    try:
        text = _text(sniffed, _unzipped(data) if suffix.endswith(".gz") else data)
        row[suffix] = parse_json(text) if _extension(suffix) in _JSON_EXTENSIONS else text
    except BadRow as fault:
        if as_bytes is None:
            raise BadRow(f"its member {suffix}: {fault}") from None
    if as_bytes is not None and wanted.paths is not None:
        row[copied_column(suffix)] = as_bytes


@functools.lru_cache(maxsize=256)
def _forms_of(suffix: str, wanted: _Wanted) -> _Forms:
    """A map function gets every member. Without one, text is read, and so is whatever a template names."""
    is_text, is_zipped = _extension(suffix) in _TEXT_EXTENSIONS, suffix.endswith(".gz")
    if wanted.paths is None:  # It may have no use for a zipped text that is damaged.
        return _Forms(as_text=is_text, as_bytes=not is_text or is_zipped)
    named = _named_by(wanted.blob_templates)
    if not is_text and (suffix in named or (_ANY_IMAGE in named and has_image_extension(suffix))):
        return _Forms(as_text=False, as_bytes=True)
    may_be_used = is_text and (not is_zipped or bool(_used_suffixes((suffix,), wanted.paths)))
    as_text = may_be_used or suffix in map(folded, wanted.paths)
    return _Forms(as_text, as_bytes=suffix in _named_by(wanted.copied_templates))


def _named_by(templates: tuple[str, ...]) -> set[str]:
    return {folded(template.strip("{}?")) for template in templates}


def _extension(suffix: str) -> str:
    return suffix.removesuffix(".gz").rpartition(".")[2]


def _with_short_names(row: Row) -> Row:
    """A member txt.gz is also txt, txt is also text, and a sample's own image is also image."""
    as_bytes = [suffix for suffix, value in row.items() if isinstance(value, LocatedBytes | OversizedMember)]
    for suffix in [suffix for suffix in row if suffix.endswith(".gz") and row[suffix] is not None]:
        if suffix not in as_bytes:
            row.setdefault(suffix.removesuffix(".gz"), row[suffix])
    if "txt" in row:
        row.setdefault("text", row["txt"])
    images = [suffix for suffix in as_bytes if has_image_extension(suffix)]
    own_images = [suffix for suffix in images if suffix in COMMON_EXTENSIONS] or images  # Not depth.png beside jpg.
    if len(own_images) == 1:
        row.setdefault(_ANY_IMAGE, row[own_images[0]])
    return row


def _used_members(row: Row, paths: tuple[str, ...] | None) -> frozenset[str]:
    return _used_suffixes(tuple(suffix for suffix in row if row[suffix] is not None), paths)


@functools.lru_cache(maxsize=256)
def _used_suffixes(suffixes: tuple[str, ...], paths: tuple[str, ...] | None) -> frozenset[str]:
    """A map function may use any member that is read."""

    def is_used(suffix: str) -> bool:
        names = list(_with_short_names({suffix: ""}))
        return paths is None or any(match_column(path, names) for path in paths)

    return frozenset(filter(is_used, suffixes))


def _require_adjacent(
    sniffed: SniffedFile, key: str, used: frozenset[str], used_before: dict[str, frozenset[str]]
) -> None:
    """A key that comes back with the same members is another sample, as stock webdataset has it."""
    earlier = used_before.get(key)
    if earlier and used and not earlier & used:
        problem = (
            f"its members are not adjacent, as {key}.{min(used)} comes after other samples. "
            "Make the tar again with `tar --sort=name`"
        )
        # Skipping this half would not undo the first, which has passed for a whole sample.
        stop_unless_allowed(sniffed.source.allow, ("members_apart", f"{sniffed.name}:sample {key}: {problem}."))
        raise BadRow(problem)
    if used:
        used_before[key] = used


def _unzipped(data: bytes) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.ROW_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadRow(f"it is cut short, damaged or not gzip ({error})") from None


def _text(sniffed: SniffedFile, data: bytes) -> str:
    if len(data) > limits.ROW_BYTES:
        raise BadRow(limits.TOO_LONG)
    encoding = encoding_of(data, sniffed.source)
    data = b"".join(as_utf8([data], encoding, sniffed.file.url))
    if fault := encoding_fault(data, encoding):
        raise BadRow(fault)
    return data.decode()
