"""WebDataset tars: each sample's text and JSON members, and the images that the recipe uses, as columns."""

import functools
import gzip
import io
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from train_io.errors import DatasetError
from train_io.format.tars import TarMember, TarReader
from wdsprep.errors import WdsprepError
from wdsprep.images.found import LocatedBytes
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.sources import limits
from wdsprep.sources.column_paths import folded, look_up, match_column, row_dicts
from wdsprep.sources.find.access import location_in
from wdsprep.sources.formats.json_lines import parse_json
from wdsprep.sources.formats.sniffed import SniffedFile, as_utf8, encoding_fault, encoding_of
from wdsprep.sources.rows import BadRow, FoundRow, Row, RowBatch, in_batches
from wdsprep.sources.types import Part

_JSON_EXTENSIONS = ("json", "jsn")
_TEXT_EXTENSIONS = ("txt", "text", "transcript", "caption", "cls", "cls2", "index", "inx", "id", *_JSON_EXTENSIONS)
_IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp")
_ANY_IMAGE = "image"
_LEAST_SAMPLE_BYTES = 256  # Images lie between the captions, so a batch must not wait for its fill of text.


class _Wanted(NamedTuple):
    paths: tuple[str, ...] | None  # None for a map function, which may use any.
    image_templates: tuple[str, ...]


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    batch_bytes = limits.BATCH_BYTES if sniffed.source.image_templates else None  # Or a batch would have few rows.
    return in_batches(_samples(sniffed, paths), sniffed.name, batch_bytes)


def _samples(sniffed: SniffedFile, paths: Sequence[str] | None) -> Iterator[FoundRow]:
    used_before: dict[str, frozenset[str]] = {}  # For each key, the members that the recipe has had from it.
    wanted = _Wanted(None if paths is None else tuple(paths), sniffed.source.image_templates)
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
        suffix = member.suffix
        if suffix in row or suffix == "__key__":
            raise BadRow(f"its member {suffix}: it occurs twice")
        row[suffix] = None
        if _is_image(suffix, wanted.image_templates, wanted.paths is None):
            row[suffix] = _image_bytes(sniffed, tar, member)
            nbytes += member.header.size
            continue
        if not _is_read(suffix, wanted.paths):
            continue
        try:
            data = tar.read(member, limits.ROW_BYTES + 1)
            text = _text(sniffed, _unzipped(data) if suffix.endswith(".gz") else data)
            row[suffix] = parse_json(text) if _extension(suffix) in _JSON_EXTENSIONS else text
        except BadRow as fault:
            if wanted.paths is None and suffix.endswith(".gz"):  # A map function may have no use for it.
                continue
            raise BadRow(f"its member {suffix}: {fault}") from None
        nbytes += member.header.size
    return row, nbytes


@functools.lru_cache(maxsize=256)
def _is_image(suffix: str, image_templates: tuple[str, ...], has_map: bool) -> bool:
    """Whether to read its bytes. A map function gets every image, if the recipe has any."""
    named = {folded(template.strip("{}?")) for template in image_templates}
    if suffix in named:
        return _extension(suffix) not in _TEXT_EXTENSIONS  # That holds a path.
    return suffix.rpartition(".")[2] in _IMAGE_EXTENSIONS and (_ANY_IMAGE in named or (has_map and bool(named)))


def _image_bytes(sniffed: SniffedFile, tar: TarReader, member: TarMember) -> bytes:
    data = LocatedBytes(tar.read(member, limits.ROW_BYTES + 1))
    lies_as_it_is = not sniffed.compression and not member.header.issparse()
    data.location = location_in(sniffed.file, member.header.offset_data) if lies_as_it_is else None
    return data


@functools.lru_cache(maxsize=256)
def _is_read(suffix: str, paths: tuple[str, ...] | None) -> bool:
    """Whatever a template names is read, and so is text. Gzipped text is read only if the recipe may use it."""
    if suffix in map(folded, paths or ()):
        return True
    may_be_used = not suffix.endswith(".gz") or bool(_used_suffixes((suffix,), paths))
    return _extension(suffix) in _TEXT_EXTENSIONS and may_be_used


def _extension(suffix: str) -> str:
    return suffix.removesuffix(".gz").rpartition(".")[2]


def _with_short_names(row: Row) -> Row:
    """A member txt.gz is also txt, txt is also text, and a sample's own image is also image."""
    for suffix in [suffix for suffix in row if suffix.endswith(".gz") and row[suffix] is not None]:
        row.setdefault(suffix.removesuffix(".gz"), row[suffix])
    if "txt" in row:
        row.setdefault("text", row["txt"])
    images = [suffix for suffix, value in row.items() if isinstance(value, LocatedBytes)]
    own_images = [suffix for suffix in images if suffix in _IMAGE_EXTENSIONS] or images  # Not depth.png beside jpg.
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


def unread_members(rows: RowBatch, paths: Collection[str]) -> dict[int, list[str]]:
    """Before a map function: for each sample, the members that a template names and that were not read."""
    suffixes = {path: folded(path) for path in paths}
    return {
        number: [path for path, suffix in suffixes.items() if row.get(suffix, "") is None]
        for number, row in enumerate(row_dicts(rows))
    }


def refuse_passed_on(mapped: RowBatch, unread: dict[int, list[str]]) -> None:
    """After it: such a member that is still None would be stored as an empty text."""
    rows = row_dicts(mapped)
    for number, paths in unread.items():
        for path in paths:
            if look_up(rows[number], path) is None:
                problem = f"{{{path}}} is a member that is not text, so the map function got None for it"
                mapped.faults.setdefault(number, f"{problem}. Remove it from the recipe's templates")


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
