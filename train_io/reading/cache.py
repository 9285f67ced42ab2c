"""A disk cache of shard bytes that every rank and worker of a node can share.

It is one file, used as a ring: datasets lie on it end to end, in the order they were first seen, so each byte has one
address. The size is bounded without any eviction. Readers verify every block, so a race, a kill or an overwritten
range is only a miss, and nothing needs a lock.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from train_io.errors import DatasetError

DEFAULT_CACHE_BYTES = 20 * 10**9
_ENTRY = re.compile(rb"<([0-9a-f]{32}) (\d{1,19})>")


class Cache:
    def __init__(self, folder: str | os.PathLike[str], size: int) -> None:
        self.size = size
        self._folder = Path(folder).expanduser().absolute()
        self._ring = self._folder / "train_io-cache.blocks"
        self._offsets_log = self._folder / "train_io-cache.places"
        with self._explaining():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._ring.touch()
            if self._ring.stat().st_size > size:
                os.truncate(self._ring, size)

    def offset_of(self, fingerprint: str, size: int) -> int:
        """The address of the dataset with this content. The first entry for it counts, so racing processes agree."""
        with self._explaining(), open(self._offsets_log, "a+b", buffering=0) as log:
            while True:
                log.seek(0)
                sizes = dict(_ENTRY.findall(log.read()))
                if fingerprint.encode() in sizes:
                    return sum(map(int, list(sizes.values())[: list(sizes).index(fingerprint.encode())]))
                log.write(f"<{fingerprint} {size}>\n".encode())

    def read_into(self, address: int, buffer: memoryview) -> None:
        """Fill `buffer` with whatever lies at `address`. The caller must verify it."""
        np.frombuffer(buffer, np.uint8).fill(0)  # Past the file's end, what recycled memory held could pass for a hit.
        with contextlib.suppress(OSError), open(self._ring, "rb", buffering=0) as ring:
            for offset, part in self._wrapped(address, buffer):
                os.preadv(ring.fileno(), [part], offset)

    def write(self, address: int, data: memoryview) -> None:
        try:
            with open(self._ring, "r+b", buffering=0) as ring:
                for offset, part in self._wrapped(address, data):
                    os.pwrite(ring.fileno(), part, offset)
        except OSError as error:  # A full disk should slow a training job down, not end it.
            warnings.warn(f"cannot write to the cache in {self._folder}: {error.strerror}", stacklevel=1)

    def _wrapped(self, address: int, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        offset, data = address % self.size, data[: self.size]
        yield offset, data[: self.size - offset]
        if len(data) > self.size - offset:
            yield 0, data[self.size - offset :]

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatasetError(
                f"cannot use cache_dir={self._folder}: {error.strerror}. Give a folder that this job may write to."
            ) from error
