"""The input bytes that this process and its forks have read, so that progress shows within one huge file too."""

import ctypes
import io
import mmap
from typing import Any

_count = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))  # Without a lock: a lost update only slows a progress bar.


def bytes_read() -> int:
    return _count.value


def count_read(size: int) -> int:
    _count.value += size
    return size


class MeteredFile(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        return count_read(super().readinto(buffer) or 0)
