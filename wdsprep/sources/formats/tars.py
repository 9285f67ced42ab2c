"""WebDataset tars: each sample's text and JSON members, as columns."""

import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any

from wdsprep.errors import WdsprepError
from wdsprep.sources import limits
from wdsprep.sources.column_paths import fold
from wdsprep.sources.formats.encodings import encoding_fault, encoding_of, to_utf8
from wdsprep.sources.formats.json_lines import syntax_fault
from wdsprep.sources.formats.sniffing import Content
from wdsprep.sources.rows import BadRow, Record, Rows

_MEMBER = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>[^/]*)", re.DOTALL)  # The key ends at the name's first dot.
_METADATA = re.compile(r"__[^/]*__(/|$)")
_JSON_SUFFIXES = ("json", "jsn")
_TEXT_SUFFIXES = ("txt", "text", "transcript", "caption", "cls", "cls2", "index", "inx", "id", *_JSON_SUFFIXES)
_SAMPLES_AT_ONCE = 1024  # Images lie between the captions, so even these are far apart.


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def read(content: Content, fields: Sequence[str] | None) -> Iterator[Rows]:
    records: list[Record] = []
    faults: dict[int, str] = {}
    size = 0

    def batch() -> Rows:
        keys = [record["__key__"] for record in records]
        for record in records:
            if "txt" in record:
                record.setdefault("text", record["txt"])
        return Rows(records, len(records), lambda row: f"{content.name}:sample {keys[row]}", size, faults)

    for key, field, data in _members(content, [fold(field) for field in fields or []]):
        if not records or key != records[-1]["__key__"]:
            if len(records) >= _SAMPLES_AT_ONCE or size >= limits.BLOCK_BYTES:
                yield batch()
                records, faults, size = [], {}, 0
            records.append({"__key__": key})
        try:
            if field in records[-1]:
                raise BadRow("it occurs twice")
            records[-1][field] = None if data is None else _decode(content, field, data)
        except BadRow as fault:
            faults.setdefault(len(records) - 1, f"its member {field}: {fault}")
        size += len(data or b"")
    yield batch()


def _members(content: Content, wanted: list[str]) -> Iterator[tuple[str, str, bytes | None]]:
    """Each member's key, field and bytes. Those of images and the like are passed over."""
    with content.open() as stream:
        try:
            mode: Any = "r|" if content.compression else "r:"
            with tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader, encoding="utf-8") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    name = _MEMBER.fullmatch(member.name)
                    if not member.isreg() or not name or _METADATA.match(member.name):
                        continue
                    field = name["field"].lower()
                    is_text = field in wanted or field.rpartition(".")[2] in _TEXT_SUFFIXES
                    data = archive.extractfile(member) if is_text else None
                    yield name["key"], field, data.read(limits.ROW_BYTES + 1) if data else None
            while rest := stream.read(limits.BLOCK_BYTES):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("data follows its end mark")
        except (tarfile.TarError, ValueError) as error:
            raise WdsprepError(
                f"{content.name} is cut short, damaged, or not one tar file ({error}). Copy or download it again"
            ) from error


def _decode(content: Content, field: str, data: bytes) -> Any:
    if len(data) > limits.ROW_BYTES:
        raise BadRow(limits.TOO_LONG)
    encoding, mark = encoding_of(data, content.source.encoding)
    data = b"".join(to_utf8([data[mark:]], encoding, content.name))
    if fault := encoding_fault(data, encoding):
        raise BadRow(fault)
    try:
        return json.loads(data.decode()) if field.rpartition(".")[2] in _JSON_SUFFIXES else data.decode()
    except RecursionError:
        raise BadRow(limits.TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(syntax_fault(error)) from None
