"""Files of token ids: .npy, or raw .bin with a `dtype`."""

import io
import math
import struct
from dataclasses import dataclass

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.members import read_npy_header
from train_io.store.filesystems import is_local
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.source import Source
from wdsprep.sources.find.access import open_stored
from wdsprep.sources.formats.compression import SUFFIXES, compression_of
from wdsprep.sources.formats.sniffing import refuse_strangers, suffix_of
from wdsprep.sources.types import InputFile, Part

_HEAD_BYTES = 1 << 16
_LARGEST_VOCABULARY = 1 << 24
_LLM_C_MAGIC, _LLM_C_HEADER_BYTES = (20240520, 20240801), 1024


@dataclass(frozen=True)
class TokenLayout:
    dtype: np.dtype
    offset: int  # Of the first id.


def declared_dtype(source: Source) -> np.dtype | None:
    if source.dtype is None:
        return None
    try:
        dtype = np.dtype(source.dtype)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise RecipeError(
            f'dtype is {source.dtype!r}, which is no integer type. Try uint16, uint32, or ">u2" for big-endian'
        )
    return dtype


def token_layout(source: Source, file: InputFile) -> TokenLayout:
    declared = declared_dtype(source)
    with open_stored(source, file) as stream:
        head = stream.read(_HEAD_BYTES)
    if not head:
        return TokenLayout(np.dtype(np.uint32), 0)
    if head.startswith(b"\x93NUMPY"):
        return _npy_layout(file, head, declared)
    if file.url.lower().endswith(SUFFIXES) and compression_of(head):
        raise WdsprepError(f"{file.url} is compressed, and token files are read in place. Unpack it")
    is_raw = suffix_of(file.url) not in (".npy", ".npz", ".pt", ".pkl", ".pickle")
    # Raw ids can begin like anything that has only two bytes of magic.
    if not is_raw or not head.startswith(b"\x80") or head[2:3] == b"\x95":
        refuse_strangers(head, file.url)
    if declared is None:
        raise RecipeError(f"{file.url} has no NumPy header. If it holds raw ids, give their type, as in dtype: uint16")
    return _raw_layout(file, head, declared)


def _npy_layout(file: InputFile, head: bytes, declared: np.dtype | None) -> TokenLayout:
    header = io.BytesIO(head)
    try:
        shape, by_columns, dtype = read_npy_header(header)
    except ValueError as error:
        raise WdsprepError(f"{file.url} has a damaged NumPy header ({str(error)[:200]}). Copy it again") from error
    count = math.prod(shape)
    if dtype.kind not in "iu" and count:
        what = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} values"
        raise WdsprepError(f"{file.url} holds {what}. Save the token ids as one flat array of integers")
    if declared is not None and count and (declared.kind, declared.itemsize) != (dtype.kind, dtype.itemsize):
        raise RecipeError(f"dtype is {declared}, but {file.url} holds {dtype}. Remove dtype: a .npy file names its own")
    if by_columns and max(shape, default=0) < count:
        raise WdsprepError(f"{file.url} is stored column by column (Fortran order). Save array.reshape(-1) instead")
    if file.size != (expected := header.tell() + count * dtype.itemsize):
        fix = "It is cut short; copy it again" if file.size < expected else "Save one array a file"
        raise WdsprepError(f"{file.url} has {file.size:,} bytes, but its header says {expected:,}. {fix}")
    return TokenLayout(dtype if count else np.dtype(np.uint32), header.tell())


def _raw_layout(file: InputFile, head: bytes, dtype: np.dtype) -> TokenLayout:
    def wrong(evidence: str) -> RecipeError:
        return RecipeError(f"{file.url} does not hold {dtype} ids: {evidence}. Correct its source's dtype")

    offset = 0
    if len(head) >= _LLM_C_HEADER_BYTES and (header := struct.unpack_from("<3i", head))[0] in _LLM_C_MAGIC:
        offset = _LLM_C_HEADER_BYTES
        if file.size != offset + header[2] * dtype.itemsize:
            raise wrong(f"its header counts {header[2]:,} ids in {file.size - offset:,} bytes, unless it is cut short")
    if file.size % dtype.itemsize:
        raise wrong(f"its {file.size:,} bytes are no multiple of {dtype.itemsize}, unless it is cut short")
    ids = np.frombuffer(head, dtype, offset=offset)
    if len(ids) and int(ids.max()) >= _LARGEST_VOCABULARY:
        raise wrong(f"one would be {ids.max():,}, as when the true type is narrower or has the other byte order")
    # The upper half of a wider id is 0, or a little more in a large vocabulary.
    if len(ids) >= 16 and dtype.itemsize < 8:
        lower, upper = sorted([int(ids[0::2].max()), int(ids[1::2].max())], reverse=True)
        if 0 <= upper < lower and (upper == 0 or (upper < 16 and lower >= 1 << 15)):
            raise wrong("every second one would be about 0, as when the true type is wider")
    return TokenLayout(dtype, offset)


def read_tokens(source: Source, part: Part) -> np.ndarray:
    """The ids of a part, as uint32."""
    layout = token_layout(source, part.file)
    width = layout.dtype.itemsize
    first, last = (max(ceil_div(offset - layout.offset, width), 0) for offset in (part.start, part.end))
    if first >= last:
        return np.zeros(0, np.uint32)
    start = layout.offset + first * width
    with open_stored(source, part.file, part.end) as stream:
        if is_local(part.file.url):
            ids = np.asarray(np.memmap(stream, layout.dtype, "r", start, last - first))
        else:
            stream.seek(start)
            ids = np.frombuffer(stream.read((last - first) * width), layout.dtype)
        if (layout.dtype.kind == "i" and ids.min() < 0) or (width == 8 and ids.max() >= 1 << 32):
            index = int(np.argmax((ids < 0) | (ids.astype(np.uint64) >= 1 << 32)))
            raise WdsprepError(
                f"{part.file.url}: the id at index {first + index:,} is {ids[index]}, but ids run from 0 to 2**32 - 1. "
                "Check that the file holds input ids, not labels, and that it has the right dtype"
            )
        return ids.astype(np.uint32, copy=False)
