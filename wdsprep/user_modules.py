"""The user's own modules, which a map function may import. Each write runs them as they are on the disk then."""

import importlib
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

import train_io
import wdsprep

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
    *site.getsitepackages(),
    *wdsprep.__path__,
    *train_io.__path__,
)


def is_in_a_library(path: str) -> bool:
    return path.startswith(tuple(folder + os.sep for folder in _LIBRARY_FOLDERS)) or "site-packages" in path


def user_module_names() -> set[str]:
    """Of those that are imported, but for packages with compiled parts, which cannot be loaded twice."""
    files = {name: _file_of(module) for name, module in list(sys.modules.items()) if name != "__main__"}
    own = {name: file for name, file in files.items() if os.path.isabs(file) and not is_in_a_library(file)}
    compiled = {_package_of(name) for name, file in own.items() if file.endswith(tuple(EXTENSION_SUFFIXES))}
    return {name for name in own if _package_of(name) not in compiled}


def forget_user_modules() -> None:
    """A worker inherits those that a notebook imported before they were edited."""
    names = user_module_names()
    for name in names:
        parent, _, attribute = name.rpartition(".")
        del sys.modules[name]
        if parent not in names:  # A folder without __init__.py, from which `from` would take the old one.
            getattr(sys.modules.get(parent), "__dict__", {}).pop(attribute, None)
    importlib.invalidate_caches()
    if _SourceFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _SourceFinder)


def _file_of(module: Any) -> str:
    """Without `getattr`, which makes a lazy module import all that it has."""
    file = inspect.getattr_static(module, "__file__", None)
    return file if isinstance(file, str) else ""


def _package_of(name: str) -> str:
    return name.partition(".")[0]


class _SourceLoader(SourceFileLoader):
    """Python's bytecode cache misses an edit that keeps a file's size and is made within the same second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        spec = super().find_spec(fullname, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and not is_in_a_library(spec.origin):
            spec.loader = _SourceLoader(fullname, spec.origin)
        return spec

    @staticmethod
    def find_distributions(*_arguments: Any, **_options: Any) -> Any:
        return iter(())  # PathFinder lists them itself.
