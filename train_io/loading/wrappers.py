"""Refuse a DataLoader that would batch, shard or copy a Loader's batches again.

A dataset is told nothing about the DataLoader around it, so this looks at the frames that are calling it.
"""

import inspect
import traceback
from typing import Any

from torch.utils.data import get_worker_info

_TRAINER_FIX = "With a Hugging Face trainer, add train_io.trainers.LoaderMixin: `class Mine(LoaderMixin, Trainer)`."
_PREPARED = (
    "accelerate has prepared a DataLoader around this Loader. It would split by rank what is split already, and read "
    f"ahead of the state. Leave the loader out of `prepare`, and use it as it is. {_TRAINER_FIX}"
)
_BATCHED = (
    "a DataLoader would batch this Loader's batches again. Use the loader as it is, or give the DataLoader "
    f"batch_size=None. {_TRAINER_FIX}"
)
_IN_WORKERS = (
    "a DataLoader has copied this Loader into its workers, where its order and state would be lost. Give num_workers "
    f"to the Loader, and none to the DataLoader. {_TRAINER_FIX}"
)


def refuse_harmful_wrappers(loader: Any) -> None:
    worker = get_worker_info()
    if worker is not None and worker.dataset is loader:
        raise ValueError(_IN_WORKERS)
    fault = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__")
        if module == "accelerate.data_loader" and _holds(frame.f_locals.get("self"), loader):
            raise ValueError(_PREPARED)
        if module == "torch.utils.data._utils.fetch":
            names = frame.f_locals
            if names.get("dataset") is loader and names.get("auto_collation"):
                fault = _BATCHED  # Unless accelerate is further out, which needs another fix.
    if fault:
        raise ValueError(fault)


def _holds(wrapper: Any, loader: Any) -> bool:
    return getattr(wrapper, "dataset", None) is loader
