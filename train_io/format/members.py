"""The bytes of a member: its tar header, and its content for an array, a class, a text or a list of images.

Headers are written here and not by NumPy or tarfile alone, whose bytes have changed between versions.
"""

import functools
import io
import re
import tarfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from train_io.format.bfloat16 import BFLOAT16
from train_io.format.layout import NPY_HEADER, TAR_BLOCK, TAR_END, member_size
from train_io.format.manifest import Field
from train_io.format.tars import TarReader

_NPY_START = b"\x93NUMPY\x01\x00" + (NPY_HEADER - 10).to_bytes(2, "little")
_NPY_SHAPE = re.compile(rb"'shape': \(([\d, ]*)\)")
_DEVICE_NUMBERS = slice(329, 345)  # Some versions of Python spell them out.
_CHECKSUM = slice(148, 156)
_USTAR_NAME_CHARS = 100


def tar_header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    header = bytearray(member.tobuf(tarfile.USTAR_FORMAT))
    header[_DEVICE_NUMBERS] = bytes(16)
    header[_CHECKSUM] = b" " * 8
    header[_CHECKSUM] = b"%06o\0 " % sum(header)
    return bytes(header)


def encoded_sample(key: str, members: Mapping[str, bytes]) -> bytes:
    """Of any key, with the members by their suffixes. A name that USTAR cannot hold gets a PAX header."""
    parts = []
    for suffix, content in members.items():
        parts += [_any_header(f"{key}.{suffix}", len(content)), content, bytes(-len(content) % TAR_BLOCK)]
    return b"".join(parts)


def _any_header(name: str, size: int) -> bytes:
    if name.isascii() and len(name) <= _USTAR_NAME_CHARS:
        return tar_header(name, size)
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


@functools.lru_cache(maxsize=4096)
def npy_header(dtype: str | np.dtype, shape: tuple[int, ...] | str) -> bytes:
    text = f"{{'descr': '{np.dtype(dtype).newbyteorder('<').str}', 'fortran_order': False, 'shape': {shape}, }}"
    return (_NPY_START + text.encode()).ljust(NPY_HEADER - 1) + b"\n"


def npy_file(array: np.ndarray) -> bytes:
    array = array["bfloat16"] if array.dtype == BFLOAT16 else array
    return npy_header(array.dtype, array.shape) + array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def array_in(npy: bytes | memoryview, dtype: str | np.dtype) -> np.ndarray:
    """A view of the array in what `npy_file` gave. Anything else is a ValueError."""
    if not (found := _NPY_SHAPE.search(npy[:NPY_HEADER])):
        raise ValueError("it has no shape")
    shape = tuple(map(int, re.findall(rb"\d+", found[1])))
    return np.frombuffer(npy, np.dtype(dtype).newbyteorder("<"), offset=NPY_HEADER).reshape(shape)


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Of anyone's .npy file: its shape, whether it is stored column by column, and its type; or a ValueError."""
    npy = np.lib.format
    try:
        return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways.
        raise ValueError(str(error)) from error


def images_tar(images: Sequence[bytes]) -> bytes:
    """A tar of 0.jpg, 1.jpg and so on.

    As members of their own they would be lost to `datasets`, which knows only the members of the first five samples.
    """
    samples = [encoded_sample(str(number), {"jpg": image}) for number, image in enumerate(images)]
    return b"".join([*samples, bytes(TAR_END)])


def images_tar_size(image_sizes: Sequence[int]) -> int:
    return sum(map(member_size, image_sizes)) + TAR_END


def is_images_tar(data: bytes) -> bool:
    return data.startswith(b"0.jpg\0") or data == images_tar([])


def images_in(tar: bytes | memoryview, place: str) -> list[bytes]:
    reader = TarReader(io.BytesIO(tar), place)
    images = [reader.read(member, len(tar)) for member in reader.members()]
    reader.require_end()
    return images


def member_content(field: Field, value: Any) -> bytes:
    """For one row's value as the loader holds it, in a shard without groups."""
    if field.is_decimal:
        return b"%d" % int(value)
    if field.is_array:
        return npy_file(value)
    if field.dtype == "images":
        return images_tar(value)
    return value.encode() if field.dtype == "text" else value
