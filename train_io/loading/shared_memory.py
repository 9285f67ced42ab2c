"""Pass an object from a worker to the training process, through shared memory where there is room.

A pipe would stall both sides while a batch is copied through it. Each message gets a nameless file, whose memory is
freed with the last array that uses it, even if a process is killed.
"""

import errno
import io
import mmap
import os
import pickle
import socket
import tempfile
import warnings
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np
import torch

from train_io.arithmetic import ceil_div

SHARED_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
SMALL_BYTES = 32 << 10  # A pipe takes this much without waiting for its reader.
_ALIGNMENT = 64
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # One call is cheaper than a fault for each page.


def send(connection: Connection, item: Any, folder: str) -> None:
    parts = _serialized(item)
    if sum(map(len, parts)) <= SMALL_BYTES:
        connection.send(("pipe", [bytearray(part) for part in parts], None))
        return
    try:
        file, spans = _stored(parts, folder)
    except OSError as error:
        connection.send(("pipe", [bytearray(part) for part in parts], f"{folder} ({error.strerror})"))
        return
    with file:
        connection.send(("file", spans, None))
        with _socket_of(connection) as channel:  # multiprocessing's send_handle may wait for the receiver.
            socket.send_fds(channel, [b"f"], [file.fileno()])


def receive(connection: Connection) -> Any:
    way, parts, full_folder = connection.recv()
    if full_folder:
        warnings.warn(
            f"the loader's workers have no room for their batches in {full_folder}, and use slower pipes. Enlarge it, "
            "as with `docker run --shm-size=8g`, or lower num_workers.",
            stacklevel=1,
        )
    if way == "file":
        with open(_receive_descriptor(connection), "r+b", buffering=0) as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, _MAP_FLAGS))
        parts = [memory[start:stop] for start, stop in parts]
    return pickle.loads(parts[0], buffers=parts[1:])


def _socket_of(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _receive_descriptor(connection: Connection) -> int:
    with _socket_of(connection) as channel:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not message:
        raise EOFError
    if not descriptors:
        raise OSError(errno.EMFILE, "no descriptor is free for a worker's batch. Raise `ulimit -n`")
    return descriptors[0]


def _stored(parts: list[memoryview], folder: str) -> tuple[IO[bytes], list[tuple[int, int]]]:
    """Written and not mapped, since a full folder is then an error, and not a bus error."""
    file, spans, start = tempfile.TemporaryFile(dir=folder, buffering=0), [], 0  # noqa: SIM115
    try:
        for part in parts:
            written = 0
            while written < len(part):
                written += os.pwrite(file.fileno(), part[written:], start + written)
            spans.append((start, start + written))
            start += ceil_div(written, _ALIGNMENT) * _ALIGNMENT
    except OSError:
        file.close()
        raise
    return file, spans


def _serialized(item: Any) -> list[memoryview]:
    """The pickle, and then the memory of each array in it."""
    frame = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(frame, 5, buffer_callback=buffers.append).dump(item)
    return [frame.getbuffer(), *(buffer.raw() for buffer in buffers)]


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """torch would copy a tensor into the pickle, with all of the tensor that it is a view of."""
        if isinstance(item, np.ndarray) and not (item.flags.c_contiguous or item.flags.f_contiguous):
            return np.asarray, (item.copy(),)
        if type(item) is not torch.Tensor or item.layout != torch.strided or not item.is_cpu or not item.numel():
            return NotImplemented
        flat = item.detach().contiguous().as_strided([item.numel()], [1])
        return _tensor_from, (flat.view(torch.uint8).numpy(), item.dtype, tuple(item.shape))


def _tensor_from(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).reshape(shape)
