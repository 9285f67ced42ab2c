"""Keep a forked child from breaking its parent's connections. Importing this module arms it.

fsspec drops its file systems in a child, and s3fs then closes their sockets through the poller that parent and child
share. The parent's next requests would stall until they time out. So the child keeps them, unused, for its life.
"""

import os
import sys
import weakref
from typing import Any

_inherited: list[Any] = []
_forking: list[Any] = []
_uncached: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By id: equal ones must all stay.


def guard(fs: Any) -> None:
    """For a file system that is to leave fsspec's cache. Until it is collected, a child would inherit it too."""
    _uncached[id(fs)] = fs


def _hold() -> None:
    _forking.extend(reference() for reference in _uncached.valuerefs())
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
