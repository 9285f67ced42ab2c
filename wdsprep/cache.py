"""The user's cache folder, which holds resolved tokenizers and the scratch files of remote outputs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "wdsprep"
    return Path(os.environ.get("WDSPREP_CACHE") or default).expanduser().absolute()
