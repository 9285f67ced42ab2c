"""Side files: those that decide a source's rows, and that its recipe does not name.

They are the files that its rows name, and the modules and files that a function of the user's opens. Each process
notes them as it goes, so that a write which resumes can tell whether its finished work still holds.
"""

import ast
import contextlib
import functools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

import xxhash

from wdsprep.user_modules import is_in_a_library

MISSING_STAMP = ""
_MOST_HASHED_BYTES = 1 << 20
_WEIGHTS = (".safetensors", ".onnx", ".gguf")  # Those that Python itself does not open.
_NEVER_INPUT = re.compile(r"^/(proc|sys|dev)/|/\.cache/|/torchinductor_|/\.triton/")
_noted: dict[str, str] = {}  # Each one's stamp, by its path or URL.
# A log decides nothing, though its name stands in the code. So a file that is written and never read does not count.
_written: set[str] = set()
_read: set[str] = set()
_is_watching = False


def note(stamps: Mapping[str, str]) -> None:
    for path, stamp in stamps.items():
        _noted.setdefault(path, stamp)


def take_noted() -> dict[str, str]:
    """Those since the last call."""
    taken = {path: stamp for path, stamp in _noted.items() if path in _read or path not in _written}
    _noted.clear()
    _written.clear()
    _read.clear()
    return taken


def content_stamp(data: bytes | None) -> str:
    return MISSING_STAMP if data is None else xxhash.xxh3_64_hexdigest(data)


def local_stamp(path: str) -> str:
    """Small code and settings count by content, since a job that is started again often gets new copies of them."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return MISSING_STAMP
        if status.st_size <= _MOST_HASHED_BYTES and path.endswith((".py", ".json", ".yaml", ".txt")):
            return content_stamp(Path(path).read_bytes())
    except (OSError, ValueError):
        return MISSING_STAMP
    return f"{status.st_size}-{status.st_mtime_ns}"


def note_local(path: str) -> None:
    if (path := os.path.abspath(path)) not in _noted:
        _noted[path] = MISSING_STAMP  # First, since its stamp may open it again.
        _noted[path] = local_stamp(path)


def note_named(values: Iterable[Any], folder: str = "") -> None:
    """Those that are the path of a file or a saved model, from the working folder or from `folder`.

    A compiled library opens its files unseen, but their names nearly always stand in the code or its arguments.
    """
    for name in {value for value in values if isinstance(value, str) and 0 < len(value) < 1024}:
        for path in (name, os.path.join(folder, name.lstrip("/"))):
            for file in filter(os.path.isfile, [path, *_model_files(path)]):
                note_local(file)


def _model_files(folder: str) -> list[str]:
    """All of a saved model's, and of any other folder the weights."""
    try:
        files = list(Path(folder).iterdir())
    except (OSError, ValueError):
        return []
    is_model = any(file.name == "config.json" for file in files)
    return [str(file) for file in files if is_model or file.suffix in _WEIGHTS]


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Note the files that Python opens for reading meanwhile."""
    global _is_watching
    _install_hook()
    _is_watching = True
    try:
        yield
    finally:
        _is_watching = False


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_watching or event not in ("open", "sqlite3.connect") or isinstance(arguments[0], int):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _written.update([path] if arguments[2] & os.O_WRONLY else [])
    elif not (is_in_a_library(path) or _NEVER_INPUT.search(path)):
        with contextlib.suppress(ValueError):  # It is no module's cache.
            path = source_from_cache(path) if path.endswith(".pyc") else path
        is_new_module = path.endswith(".py") and path not in _noted
        _read.add(path)
        note_local(path)
        if is_new_module:
            note_named(_constants_in(path), os.path.dirname(path))
        elif path.endswith("/config.json") and os.path.exists(path):
            note_named([name for name in _model_files(os.path.dirname(path)) if name.endswith(_WEIGHTS)])


def _constants_in(path: str) -> list[Any]:
    try:
        return [node.value for node in ast.walk(ast.parse(Path(path).read_bytes())) if isinstance(node, ast.Constant)]
    except (OSError, SyntaxError, ValueError):
        return []
