"""Stream WebDataset shards into training jobs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train_io.errors import DatasetError
    from train_io.interleaved import Interleaved
    from train_io.loader import Loader
    from train_io.loading.mix import Mix
    from train_io.samples import pipeline

__all__ = ["DatasetError", "Interleaved", "Loader", "Mix", "pipeline"]
_MODULES = {
    "DatasetError": "errors",
    "Interleaved": "interleaved",
    "Loader": "loader",
    "Mix": "loading.mix",
    "pipeline": "samples",
}


def __getattr__(name: str) -> Any:
    # Lazily, since the writer imports the format from here and must not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
