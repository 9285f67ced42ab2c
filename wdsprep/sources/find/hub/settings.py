"""The Hub's environment variables. huggingface_hub reads them on import, which may precede the loading of `.env`."""

import os
from pathlib import Path

from huggingface_hub import constants

ACCESS_FIX = "Accept any terms on its Hub page, and set HF_TOKEN, in the environment or .env, to a token that reads it"


def is_offline() -> bool:
    values = (os.environ.get(name, "").upper() for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"))
    return constants.is_offline_mode() or any(value in ("1", "ON", "YES", "TRUE") for value in values)


def cache() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()
