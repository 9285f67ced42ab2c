"""How long a store may fail before a job does. It is apart from the client so that `wdsprep --help` imports little."""

import numbers
from typing import Any

DEFAULT_PATIENCE = 900.0


def checked_patience(patience: Any) -> float:
    if isinstance(patience, bool) or not isinstance(patience, numbers.Real) or not float(patience) >= 0:
        raise ValueError(f"patience is {patience!r}. Give a number of seconds, at least 0.")
    return float(patience)
