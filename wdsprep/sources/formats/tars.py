"""WebDataset tars: each sample's text and JSON members, as columns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from train_io.errors import DatasetError
from train_io.format.tars import Member, TarReader
from wdsprep.errors import WdsprepError
from wdsprep.sources import limits
from wdsprep.sources.column_paths import folded
from wdsprep.sources.formats.encodings import encoding_fault, encoding_of, to_utf8
from wdsprep.sources.formats.json_lines import parse_json
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import BadRow, FoundRow, Row, RowBatch, in_batches
from wdsprep.sources.types import Part

_JSON_EXTENSIONS = ("json", "jsn")
_TEXT_EXTENSIONS = ("txt", "text", "transcript", "caption", "cls", "cls2", "index", "inx", "id", *_JSON_EXTENSIONS)
_LEAST_SAMPLE_BYTES = 256  # Images lie between the captions, so a batch must not wait for its fill of text.


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    return in_batches(_samples(sniffed, {folded(path) for path in paths or []}), sniffed.name)


def _samples(sniffed: SniffedFile, named: set[str]) -> Iterator[FoundRow]:
    """Only text members, and those that a template has `named`, are read."""

    def sample(key: str, members: Iterable[Member]) -> FoundRow:
        row: Row = {"__key__": key}
        nbytes = 0
        for member in members:
            extension = member.suffix.rpartition(".")[2]
            try:
                if member.suffix in row:
                    raise BadRow("it occurs twice")
                row[member.suffix] = None
                if member.suffix in named or extension in _TEXT_EXTENSIONS:
                    text = _text(sniffed, tar.read(member, limits.ROW_BYTES + 1))
                    row[member.suffix] = parse_json(text) if extension in _JSON_EXTENSIONS else text
                    nbytes += member.header.size
            except BadRow as fault:
                return BadRow(f"its member {member.suffix}: {fault}"), f"sample {key}", _LEAST_SAMPLE_BYTES
        if "txt" in row:
            row.setdefault("text", row["txt"])
        return row, f"sample {key}", max(nbytes, _LEAST_SAMPLE_BYTES)

    try:
        with sniffed.open() as stream:
            tar = TarReader(stream, sniffed.name, seekable=not sniffed.compression)
            # Links have no content, and a key that ends with its folder is a hidden file's, such as macOS adds.
            files = (member for member in tar.members() if member.header.isreg() and not member.key.endswith("/"))
            for key, members in groupby(files, lambda member: member.key):
                yield sample(key, members)
            tar.require_end()
    except DatasetError as error:
        raise WdsprepError(str(error)) from error


def _text(sniffed: SniffedFile, data: bytes) -> str:
    if len(data) > limits.ROW_BYTES:
        raise BadRow(limits.TOO_LONG)
    encoding, mark_bytes = encoding_of(data, sniffed.source.encoding)
    data = b"".join(to_utf8([data[mark_bytes:]], encoding, sniffed.name))
    if fault := encoding_fault(data, encoding):
        raise BadRow(fault)
    return data.decode()
