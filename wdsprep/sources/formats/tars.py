"""WebDataset tars: each sample's members as columns. Text and JSON are parsed, and others are bytes."""

import functools
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from types import NoneType
from typing import NamedTuple

from train_io.errors import DatasetError
from train_io.format.tars import TarMember, TarReader
from wdsprep.blobs.blob import LocatedBytes, Location, OversizedMember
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
_UNPARSED = (LocatedBytes, OversizedMember)
_ANY_IMAGE = "image"
_LEAST_SAMPLE_BYTES = 256  # Other members lie between the captions, so a batch must not wait for its fill of text.


class _Forms(NamedTuple):
    """How a member is read."""

    as_text: bool
    as_bytes: bool


def copied_column(suffix: str) -> str:
    """The column with the bytes of a member that is parsed too."""
    return f"{folded(suffix)} as bytes"


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    batch_bytes = limits.BATCH_BYTES if sniffed.source.reads_blobs else None  # Or a batch would have few rows.
    return in_batches(_samples(sniffed, _SampleReader(sniffed, paths)), sniffed.name, batch_bytes)


def _samples(sniffed: SniffedFile, reader: "_SampleReader") -> Iterator[FoundRow]:
    used_before: dict[str, frozenset[str]] = {}  # For each key, the members that the recipe has had from it.
    try:
        with sniffed.open() as stream:
            tar = TarReader(stream, sniffed.name, seekable=not sniffed.compression)
            files = (member for member in tar.members() if member.header.isreg() and not member.is_hidden)
            for key, members in groupby(files, attrgetter("key")):
                try:
                    row, nbytes = reader.read(tar, members)
                    used, short_names = reader.names_in(row)
                    _require_adjacent(sniffed, key, used, used_before)
                except BadRow as fault:
                    yield BadRow(str(fault)), f"sample {key}", _LEAST_SAMPLE_BYTES
                else:
                    row = {"__key__": key} | row | {name: row[suffix] for name, suffix in short_names.items()}
                    yield row, f"sample {key}", max(nbytes, _LEAST_SAMPLE_BYTES)
            tar.require_end()
    except DatasetError as error:
        raise WdsprepError(str(error)) from error


class _SampleReader:
    """For one tar. `paths` is None for a map function, which gets every member."""

    def __init__(self, sniffed: SniffedFile, paths: Sequence[str] | None) -> None:
        self._sniffed, self._paths = sniffed, paths
        self._blob_members = _named_by(sniffed.source.blob_templates)
        self._copied_members = _named_by(sniffed.source.copied_templates)
        self._can_be_read_again = not sniffed.compression and location_in(sniffed.file, 0) is not None
        # Nearly all samples have the same members.
        self._forms_of = functools.lru_cache(256)(self._find_forms)
        self._names_of = functools.lru_cache(256)(self._find_names)

    def read(self, tar: TarReader, members: Iterable[TarMember]) -> tuple[Row, int]:
        """The members that are not read are None."""
        row: Row = {}
        nbytes = 0
        for member in members:
            suffix, size = member.suffix, member.header.size
            if suffix in row or suffix == "__key__":
                raise BadRow(f"its member {suffix}: it occurs twice")
            row[suffix] = None
            as_text, as_bytes = self._forms_of(suffix)
            if as_bytes and nbytes + size > limits.ROW_BYTES:
                row[suffix] = OversizedMember()
            elif as_text or as_bytes:
                data = tar.read(member, limits.ROW_BYTES + 1)
                row[suffix] = self._located(data, member) if as_bytes else None
                nbytes += size
                if as_text:
                    self._add_parsed(row, suffix, data)
        return row, nbytes

    def _find_forms(self, suffix: str) -> _Forms:
        """Without a map function, text is read, and so is whatever a template names."""
        is_text, is_zipped = _extension(suffix) in _TEXT_EXTENSIONS, suffix.endswith(".gz")
        if self._paths is None:  # It may have no use for a zipped text that is damaged.
            return _Forms(as_text=is_text, as_bytes=not is_text or is_zipped)
        is_any_image = _ANY_IMAGE in self._blob_members and has_image_extension(suffix)
        if not is_text and (suffix in self._blob_members or is_any_image):
            return _Forms(as_text=False, as_bytes=True)
        is_copied, is_named = suffix in self._copied_members, suffix in map(folded, self._paths)
        is_read_anyway = not is_zipped and not is_copied  # So that a message can list its keys.
        return _Forms(as_text=is_named or (is_text and (is_read_anyway or self._is_parsed(suffix))), as_bytes=is_copied)

    def _is_parsed(self, suffix: str) -> bool:
        """Whether a template may use it, or a key in it, under any of its names."""
        names = [suffix, *_short_names({suffix: str})]
        return self._paths is None or any(match_column(path, names) for path in self._paths)

    def _located(self, data: bytes, member: TarMember) -> LocatedBytes:
        located, header = LocatedBytes(data), member.header
        lies_as_it_is = self._can_be_read_again and not header.issparse()
        located.location = Location(self._sniffed.file.url, header.offset_data) if lies_as_it_is else None
        return located

    def _add_parsed(self, row: Row, suffix: str, data: bytes) -> None:
        """A member that is wanted as bytes too stays so if it is no text."""
        as_bytes = row[suffix]
        try:
            text = _text(self._sniffed, _unzipped(data) if suffix.endswith(".gz") else data)
            row[suffix] = parse_json(text) if _extension(suffix) in _JSON_EXTENSIONS else text
        except BadRow as fault:
            if as_bytes is None:
                raise BadRow(f"its member {suffix}: {fault}") from None
        if as_bytes is not None and self._paths is not None:
            row[copied_column(suffix)] = as_bytes

    def names_in(self, row: Row) -> tuple[frozenset[str], dict[str, str]]:
        """The sample's members that the recipe may use, and their short names."""
        return self._names_of(tuple(row), tuple(map(type, row.values())))

    def _find_names(self, suffixes: tuple[str, ...], types: tuple[type, ...]) -> tuple[frozenset[str], dict[str, str]]:
        members = dict(zip(suffixes, types, strict=True))
        present = [suffix for suffix in suffixes if members[suffix] is not NoneType]
        used = [suffix for suffix in present if members[suffix] in _UNPARSED or self._is_parsed(suffix)]
        return frozenset(used), _short_names(members)


def _named_by(templates: tuple[str, ...]) -> set[str]:
    return {folded(template.strip("{}?")) for template in templates}


def _extension(suffix: str) -> str:
    return suffix.removesuffix(".gz").rpartition(".")[2]


def _short_names(members: Mapping[str, type]) -> dict[str, str]:
    """Each with its member's suffix: txt.gz is also txt, txt is also text, and a sample's own image is also image.

    `members` has the type of each one's value.
    """
    parsed = [suffix for suffix, kind in members.items() if kind not in (NoneType, *_UNPARSED)]
    names = {suffix.removesuffix(".gz"): suffix for suffix in parsed if suffix.endswith(".gz")}
    if "txt" in members or "txt" in names:
        names["text"] = "txt" if "txt" in members else names["txt"]
    images = [suffix for suffix, kind in members.items() if kind in _UNPARSED and has_image_extension(suffix)]
    own_images = [suffix for suffix in images if suffix in COMMON_EXTENSIONS] or images  # Not depth.png beside jpg.
    if len(own_images) == 1:
        names[_ANY_IMAGE] = own_images[0]
    return {name: suffix for name, suffix in names.items() if name not in members}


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
