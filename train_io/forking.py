"""Keep a forked child from breaking its parent's connections. Importing this module arms it.

fsspec drops its file systems in a child, and s3fs then closes their sockets through the poller that parent and child
share. The parent's next requests would stall until they time out. So the child keeps them, unused, for its life.
"""

import os
import sys
from typing import Any

_inherited: list[Any] = []
_forking: list[Any] = []


def _hold() -> None:
    spec = sys.modules.get("fsspec.spec")
    classes = [spec.AbstractFileSystem] if spec else []
    while classes:
        kind = classes.pop()
        classes += kind.__subclasses__()
        _forking.extend(list(kind._cache.values()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold, after_in_parent=_forking.clear, after_in_child=lambda: _inherited.extend(_forking)
    )
