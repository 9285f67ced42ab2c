"""What Lightning means when it asks a Loader for an iterator.

It tells a dataset nothing, so this looks at the frames that are calling, as wrappers.py does.
"""

import inspect
import traceback
from typing import Any


class LightningLoop:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def repeats_its_batches(self) -> bool:
        """As validation does, on any split."""
        return not self._trainer.training or bool(self._trainer.overfit_batches)

    @property
    def is_limited(self) -> bool:
        """Whether its epochs are shorter than the loader's. A limit of 1.0 is all batches, and one of 1 is one."""
        limit = self._trainer.limit_train_batches
        return isinstance(limit, int) or limit < 1

    def restore(self, loader: Any) -> None:
        """Lightning saves a state at an epoch's end, but does not load it. Nor does it tell a new loader the epoch."""
        fit_loop = self._trainer.fit_loop
        stateful = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
        unloaded = fit_loop._combined_loader_states_to_load
        if unloaded and loader in stateful and unloaded[number := stateful.index(loader)]:
            loader.load_state_dict(unloaded[number])
            unloaded[number] = None
        elif (loader.epoch, loader.state_dict()["rows"]) == (0, 0):
            loader.set_epoch(self._trainer.current_epoch)


def calling_loop() -> LightningLoop | None:
    """None too where a user's hook, which Lightning has called, iterates over a loader by itself."""
    is_for_lightning = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(("lightning.pytorch.", "pytorch_lightning.")):
            if ".loops." in module and (trainer := getattr(frame.f_locals.get("self"), "trainer", None)):
                return LightningLoop(trainer) if is_for_lightning else None
            is_for_lightning |= module.endswith(".combined_loader")
    return None
