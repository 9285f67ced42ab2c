"""The models that a device's process keeps loaded, and the thread that runs them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from train_io.ragged import Ragged
from wdsprep.fields.embedding import Embedding

if TYPE_CHECKING:
    from wdsprep.embedding.embedders import Embedder

_embedders: dict[tuple[object, str], "Embedder"] = {}  # Fields with equal models share one.
_loading = threading.Lock()
_model_thread: ThreadPoolExecutor


def _new_model_thread() -> None:
    global _model_thread
    _model_thread = ThreadPoolExecutor(1, "wdsprep-model")


_new_model_thread()
os.register_at_fork(after_in_child=_new_model_thread)  # A fork has none of its parent's threads.


def in_model_thread(step: Callable[..., Any], *arguments: Any) -> Any:
    return _model_thread.submit(step, *arguments).result()


def embedder_for(field: Embedding, device: str) -> "Embedder":
    with _loading:
        if (field.model, device) not in _embedders:
            _embedders[field.model, device] = _run_on(device, field.load, device)
        return _embedders[field.model, device]


def vectors_of(field: Embedding, inputs: Ragged, device: str) -> np.ndarray:
    return _run_on(device, embedder_for(field, device).embed, inputs, field.settings.normalize, field.settings.dtype)


def _run_on(device: str, step: Callable[..., Any], *arguments: Any) -> Any:
    """Each thread that computes on the CPU gets OpenMP threads of its own, and more of those than cores are slow."""
    return in_model_thread(step, *arguments) if device == "cpu" else step(*arguments)
