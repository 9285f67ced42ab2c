"""Turn text and media into WebDataset tar shards. Each verb of the command line is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

from wdsprep.errors import RecipeError, WdsprepError

if TYPE_CHECKING:
    from wdsprep.commands.export import export
    from wdsprep.commands.index import index
    from wdsprep.commands.info import info
    from wdsprep.commands.preview import preview
    from wdsprep.commands.report import report
    from wdsprep.commands.show import show
    from wdsprep.commands.verify import verify
    from wdsprep.commands.write import write

__version__ = "0.3.0"
__all__ = ["RecipeError", "WdsprepError", "export", "index", "info", "preview", "report", "show", "verify", "write"]


def __getattr__(name: str) -> Any:
    """Import a verb when it is first used, so that `--help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'wdsprep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wdsprep.commands.{name}"), name)
