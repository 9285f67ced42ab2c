"""Modes: how documents become rows. CONTRIBUTING.md says how to add one."""

from wdsprep.modes.fit import Fit
from wdsprep.modes.mode import Mode
from wdsprep.modes.pack import Pack
from wdsprep.modes.pad import Pad, PadInSlots
from wdsprep.modes.ragged import Unpadded
from wdsprep.recipe.schema import SequenceSection

MODES: dict[str, type[Mode]] = {"pad": Pad, "ragged": Unpadded, "pack": Pack, "fit": Fit}


def mode_class(settings: SequenceSection) -> type[Mode]:
    return PadInSlots if settings.prompt_length else MODES[settings.mode]
