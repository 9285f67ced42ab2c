"""Which .npy members of another tool's tars can be one tensor in every batch, as their headers tell."""

import functools
import io
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from train_io.format.manifest import Tensor
from train_io.format.members import read_npy_header
from train_io.reading.values import common_tensor, exceeds_int64

Kind = tuple[str, tuple[int, ...]]  # A type and a shape, as `common_tensor` takes them.
Peek = Callable[[int, int], bytes]  # The tar's bytes from one offset up to another.

_UNREADABLE: Kind = ("object", ())  # The loader says what is wrong with it, if anyone asks for that field.
_LENGTH_AT = 8  # After the magic and the version.
_MAX_HEADER_BYTES = 1 << 16


class ArrayScan:
    """The arrays of one tar, by suffix."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.kinds: dict[str, set[Kind]] = {}
        self._mixed: set[str] = set()  # No later member can change these, so their headers are not parsed.

    def add(self, suffix: str, peek: Peek, start: int, size: int) -> None:
        self.counts[suffix] += 1
        if suffix in self._mixed:
            return
        kind, kinds = _kind_of(peek, start, start + size), self.kinds.setdefault(suffix, set())
        if kind not in kinds:
            kinds.add(kind)
            if common_tensor(kinds) is None:
                self._mixed.add(suffix)


def tensors_of(scans: Sequence[ArrayScan], rows: int) -> dict[str, Tensor]:
    """For a split of `rows` samples, given the scans of all its tars."""
    counts = sum((scan.counts for scan in scans), Counter[str]())
    tensors = {}
    for suffix in (suffix for suffix, count in counts.items() if count == rows):
        if tensor := common_tensor({kind for scan in scans for kind in scan.kinds.get(suffix, ())}):
            tensors[suffix] = tensor
    return tensors


def _kind_of(peek: Peek, start: int, end: int) -> Kind:
    head = peek(start, min(end, start + _LENGTH_AT + 4))
    length_end = _LENGTH_AT + (2 if head.startswith(b"\x93NUMPY\x01") else 4)
    header_bytes = length_end + int.from_bytes(head[_LENGTH_AT:length_end], "little")
    values_start = min(end, start + min(header_bytes, _MAX_HEADER_BYTES))
    kind, dtype = _parse_header(peek(start, values_start))
    if kind[0] == "uint64":  # The one type whose values decide what holds them.
        data = peek(values_start, end)
        if not exceeds_int64(np.frombuffer(data, dtype, len(data) // dtype.itemsize)):
            return "uint32", kind[1]  # Like it, they fit both int64 and uint64.
    return kind


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[Kind, np.dtype]:
    try:
        shape, _, dtype = read_npy_header(io.BytesIO(header))
    except ValueError:
        return _UNREADABLE, np.dtype(object)
    is_sound = dtype.kind in "biufc" and all(type(size) is int and 0 <= size < 1 << 62 for size in shape)
    return (dtype.name, shape) if is_sound else _UNREADABLE, dtype
