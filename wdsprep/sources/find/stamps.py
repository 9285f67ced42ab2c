"""A file's stamp, which changes when the file does."""

import os

from train_io.store.filesystems import Stamp
from wdsprep.sources.types import InputFile


def local_file(path: str, status: os.stat_result) -> InputFile:
    return InputFile(path, status.st_size, local_stamp(status))


def local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def remote_file(url: str, stamp: Stamp) -> InputFile:
    return InputFile(url, stamp.size, f"{stamp.size}-{stamp.version}")
