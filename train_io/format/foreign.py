"""Samples in tars that another tool wrote, found by the rules of stock webdataset."""

import io
import re
import tarfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from train_io.errors import DatasetError

MAX_HEADER_BYTES = 64 << 10  # Of a long name, or of a member's PAX records.
_METADATA = re.compile(r"__[^/]*__($|/)")
_EXTENDED = (
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
)


class _BoundedInfo(tarfile.TarInfo):
    """tarfile believes the sizes in headers: it allocates a huge one, and loops for ever on a negative one."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        info = super().frombuf(buf, encoding, errors)
        if info.size < 0 or (info.type in _EXTENDED and info.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header gives the size {info.size:,}")
        return info


def members(file: Any, place: str) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """The key, lower-case suffix and header of each member that belongs to a sample. It reads only forwards."""
    for info in _headers(file, place):
        folder, slash, base = info.name.rpartition("/")
        stem, dot, suffix = base.partition(".")
        if info.isdir() or not (dot and (stem or slash)) or _METADATA.match(info.name):
            continue
        if info.islnk() or info.issym():
            raise DatasetError(
                f"{place}: {info.name!r} is a link, so its sample has no data. "
                "Make the tar again with `tar --dereference --hard-dereference`."
            )
        if info.issparse():
            raise DatasetError(f"{place}: {info.name!r} is stored sparse. Make the tar again without --sparse.")
        if info.isreg():
            yield folder + slash + stem, suffix.lower(), info


def _headers(file: Any, place: str) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.TarFile(fileobj=file, tarinfo=_BoundedInfo, encoding="utf-8") as tar:
            while info := tar.next():
                if info.size < 0 or tar.offset <= info.offset:
                    raise tarfile.ReadError(f"{info.name!r} has the size {info.size:,}")
                tar.members.clear()  # type: ignore[attr-defined]  # It would grow with the tar.
                yield info
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise DatasetError(f"{place} is cut short, damaged, or not a tar: {error}. Copy it again.") from error


def parse_samples(data: bytes, place: str) -> list[dict[str, Any]]:
    """The samples in a stretch of a tar: each has its `__key__`, and the bytes of its members by suffix."""
    samples: list[dict[str, Any]] = []
    for key, suffix, info in members(io.BytesIO(data), place):
        if not samples or samples[-1]["__key__"] != key:
            samples.append({"__key__": key})
        samples[-1].setdefault(suffix, data[info.offset_data : info.offset_data + info.size])
    return samples


def field_names(suffixes: Collection[str]) -> dict[str, str]:
    """Each suffix under its field's name. KEY.ids.npy is the field ids, as in our own shards, unless that is taken."""
    taken = {"valid", *suffixes}
    return {suffix if (short := suffix.removesuffix(".npy")) in taken else short: suffix for suffix in suffixes}


def decode_member(sample: dict[str, Any], suffix: str) -> np.ndarray | bytes:
    """An array for a .npy member, and the bytes of any other."""
    if suffix != "npy" and not suffix.endswith(".npy"):
        return sample[suffix]
    try:
        return np.lib.format.read_array(io.BytesIO(sample[suffix]), allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways.
        raise DatasetError(
            f"{sample['__key__']}.{suffix} in {sample['__url__']} is not a plain NumPy array: {error}. "
            "Leave it out of `fields`, or store it again without pickling."
        ) from error
