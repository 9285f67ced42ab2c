"""The one reader of tars that other tools wrote. It goes only forwards, and finds samples as stock webdataset does."""

import functools
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from train_io.arithmetic import ceil_div
from train_io.errors import DatasetError
from train_io.format.layout import TAR_BLOCK

MAX_HEADER_BYTES = 64 << 10  # Of a long name, or of a member's PAX records.
_READ_BYTES = 1 << 20
_DAMAGE = (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError)  # What tarfile raises on it.
_METADATA = re.compile(r"__[^/]*__($|/)")
_EXTENDED = (
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
)
# A file or its PAX records, with every number in octal and no prefix to its name. tarfile parses all other headers.
_PLAIN_HEADER = re.compile(
    rb"""
    (?P<name>.{100})  (?:[0-7]{7}\0){3}             # Then the mode, the owner and the group.
    (?P<size>[0-7]{11})\0  [0-7]{11}\0              # Then the time.
    (?P<checksum>[0-7]{6})\0[ ]  (?P<type>[0x])
    .{172}  (?:[0-7]{7}\0|\0{8}){2}  \0.{166}       # Names that we do not use, a device, and the empty prefix.
    """,
    re.DOTALL | re.VERBOSE,
)
_ONLY_TIMES = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+\0*")  # PAX records, as webdataset gives every member.
_TYPE = slice(156, 157)
_CHECKSUM = slice(148, 156)
_BLANK_CHECKSUM = 8 * ord(" ")  # A header is summed with spaces in its checksum's place.


class TarMember(NamedTuple):
    """For v1.5/cat.Depth.png, the key is "v1.5/cat" and the suffix "depth.png"."""

    key: str
    suffix: str
    header: tarfile.TarInfo

    @property
    def is_hidden(self) -> bool:
        """Such as the ._cat.png and .DS_Store that macOS adds."""
        return self.key.endswith("/")


class _CheckedHeader(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        """tarfile believes the sizes in headers: it allocates a huge one, and loops for ever on a negative one."""
        header = cls._plain(buf, encoding, errors) or super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.type in _EXTENDED and header.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header gives the size {header.size:,}")
        return header

    @classmethod
    def _plain(cls, block: bytes, encoding: str, errors: str) -> Self | None:
        """The usual header, with only the fields that we use. Parsing them all costs a tenth of decoding a JPEG."""
        found = _PLAIN_HEADER.fullmatch(block)
        if not found or int(found["checksum"], 8) != _sum_of(block) - sum(block[_CHECKSUM]) + _BLANK_CHECKSUM:
            return None
        header = cls(found["name"].partition(b"\0")[0].decode(encoding, errors))
        header.size, header.type = int(found["size"], 8), found["type"]
        return header

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        """tarfile stops alike at the end mark, a cut and a damaged header. This keeps the reason."""
        file = archive.fileobj
        blocks: list[bytes] = []
        if not archive.pax_headers and (header := cls._plain_file(archive, blocks)):
            return header
        archive.fileobj = _ReadAgain(b"".join(blocks), file)
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as reason:
            archive.stopped_by = reason
            raise
        finally:
            archive.fileobj = file

    @classmethod
    def _plain_file(cls, archive: Any, blocks: list[bytes]) -> Self | None:
        """The next member, if it is a usual file whose PAX records are only times. What is read joins `blocks`."""
        file = archive.fileobj
        blocks.append(file.read(TAR_BLOCK))
        if blocks[0][_TYPE] == tarfile.XHDTYPE and _announces_one_block(blocks[0]):
            blocks.append(file.read(TAR_BLOCK))
            if not _ONLY_TIMES.fullmatch(blocks[1]):
                return None
            blocks.append(file.read(TAR_BLOCK))
        header = cls._plain(blocks[-1], archive.encoding, archive.errors)
        if header is None or header.type != tarfile.REGTYPE:
            return None
        header.offset_data = file.tell()
        header.offset = header.offset_data - len(blocks) * TAR_BLOCK
        archive.offset = header.offset_data + ceil_div(header.size, TAR_BLOCK) * TAR_BLOCK
        return header


def _sum_of(block: bytes) -> int:
    """Adler-32's lower half is 1 plus the sum, modulo 65,521, which a block of ASCII cannot reach. It is far faster."""
    return (zlib.adler32(block) & 0xFFFF) - 1 if block.isascii() else sum(block)


@functools.lru_cache(maxsize=16)  # Within a tar, these headers are nearly all the same.
def _announces_one_block(pax_header: bytes) -> bool:
    header = _CheckedHeader._plain(pax_header, "ascii", "replace")
    return header is not None and 0 < header.size <= TAR_BLOCK


class _ReadAgain:
    """A file with the bytes that were last read from it put back, since a stream cannot seek backwards."""

    def __init__(self, last_read: bytes, file: Any) -> None:
        self._again, self._file = last_read, file

    def tell(self) -> int:
        return self._file.tell() - len(self._again)

    def read(self, count: int) -> bytes:
        data, self._again = self._again[:count], self._again[count:]
        return data if len(data) == count else data + self._file.read(count - len(data))


class TarReader:
    """Raises DatasetError, which names `place`, for whatever is wrong with the tar."""

    def __init__(self, file: Any, place: str, *, seekable: bool = True) -> None:
        self._place = place
        mode: Any = "r:" if seekable else "r|"
        try:
            self._tar: Any = tarfile.open(fileobj=file, mode=mode, tarinfo=_CheckedHeader, encoding="utf-8")  # noqa: SIM115
        except _DAMAGE as error:
            raise self._damaged(error) from error

    @property
    def offset(self) -> int:
        """Where the members so far end."""
        return self._tar.offset

    def members(self) -> Iterator[TarMember]:
        """The files and links that belong to samples. For a whole tar, call `require_end` afterwards."""
        try:
            while header := self._tar.next():
                if header.size < 0 or self.offset <= header.offset:
                    raise tarfile.ReadError(f"{header.name!r} has the size {header.size:,}")
                self._tar.members.clear()  # It would grow with the tar.
                folder, slash, name = header.name.rpartition("/")
                stem, dot, suffix = name.partition(".")
                is_file = header.isreg() or header.islnk() or header.issym()
                if is_file and dot and (stem or slash) and not _METADATA.match(header.name):
                    yield TarMember(folder + slash + stem, suffix.lower(), header)
        except _DAMAGE as error:
            raise self._damaged(error) from error

    def read(self, member: TarMember, most_bytes: int) -> bytes:
        """The content of the latest member, which is a file."""
        header, file = member.header, self._tar.fileobj
        wanted = min(header.size, most_bytes)
        try:
            if header.issparse():
                return self._tar.extractfile(header).read(wanted)
            file.seek(header.offset_data)
            if len(data := file.read(wanted)) < wanted:
                raise tarfile.ReadError("unexpected end of data")
            return data
        except _DAMAGE as error:
            raise self._damaged(error) from error

    def require_end(self) -> None:
        """Check that the members ended at the end mark, and that only zeros follow it."""
        reason = self._tar.stopped_by
        if isinstance(reason, tarfile.InvalidHeaderError):  # type: ignore[attr-defined]
            raise DatasetError(f"{self._place} has a damaged header at byte {self.offset:,}. Copy it again.")
        if not isinstance(reason, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
            raise cut_short(self._place)
        while rest := self._tar.fileobj.read(_READ_BYTES):
            if rest.strip(b"\0"):
                raise DatasetError(
                    f"{self._place} is not one tar: it is damaged at byte {self.offset:,}, or has a second tar joined "
                    "on there. Copy it again, or join tars with `tar --concatenate`."
                )

    def _damaged(self, error: Exception) -> DatasetError:
        return DatasetError(f"{self._place} is cut short, damaged, or not a tar: {error}. Copy it again.")


def cut_short(place: str) -> DatasetError:
    return DatasetError(f"{place} is cut short: it lacks the zeros that end a tar. Copy it again.")
