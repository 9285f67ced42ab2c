"""Run the reading stages in worker processes."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from webdataset import DataPipeline

from train_io.errors import DatasetError


@dataclass
class InWorkers:
    """A source that gives the items of `pipeline`, each worker running one ahead."""

    pipeline: DataPipeline
    workers: int

    def __call__(self) -> Iterator[Any]:
        loader = DataLoader(
            self.pipeline.compose(_send),
            batch_size=None,
            num_workers=self.workers,
            prefetch_factor=1,
            generator=torch.Generator(),  # Otherwise it draws from the model's random numbers.
        )
        items = iter(loader)
        try:
            yield from map(_receive, items)
        except (ConnectionError, EOFError, FileNotFoundError) as error:  # It died while handing a window over.
            raise RuntimeError("a loader worker exited unexpectedly. If memory ran out, lower num_workers.") from error
        finally:
            items._shutdown_workers()  # type: ignore[attr-defined]  # A traceback can keep `items` alive.


def _send(items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from map(_to_shared_memory, items)
    except DatasetError as error:
        yield error  # Raised here, it would arrive wrapped in the worker's traceback.


def _to_shared_memory(item: Any) -> list[torch.Tensor]:
    """Through the DataLoader's pipe, a window would stall the training loop while it is copied."""
    buffers: list[pickle.PickleBuffer] = []
    frame = pickle.dumps(item, 5, buffer_callback=buffers.append)
    parts = [np.frombuffer(part, np.uint8) for part in (memoryview(frame), *(buffer.raw() for buffer in buffers))]
    tensors = [torch.empty(len(part), dtype=torch.uint8).share_memory_() for part in parts]
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.numpy()[:] = part
    return tensors


def _receive(message: list[torch.Tensor] | DatasetError) -> Any:
    if isinstance(message, DatasetError):
        raise message
    frame, *buffers = (tensor.numpy().data for tensor in message)
    return pickle.loads(frame, buffers=buffers)
