"""The tars that a pattern names."""

import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

from braceexpand import braceexpand

from train_io.errors import DatasetError, NotFoundError
from train_io.storage import filesystem, is_local, local_path, retrying

Pattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def expand(pattern: Pattern, options: Mapping[str, Any] | None = None) -> list[str]:
    """The URLs that braces and globs stand for, each once. Local ones are absolute paths."""
    patterns = [os.fspath(each) for each in ([pattern] if isinstance(pattern, str | os.PathLike) else pattern)]
    try:
        names = [name for each in patterns for name in ([each] if os.path.exists(each) else braceexpand(each))]
    except ValueError as error:
        raise DatasetError(f"{error}. Write a range of shards as in shard-{{000..127}}.tar.") from error
    if not names:
        raise NotFoundError("the list of shards is empty.")
    return list(dict.fromkeys(url for name in names for url in _matches(name, options)))


def _matches(name: str, options: Mapping[str, Any] | None) -> list[str]:
    local = is_local(name)
    name = local_path(name) if local else name
    if not glob.has_magic(name) or name.startswith(("http://", "https://")) or os.path.exists(name):
        return [name]

    def search() -> list[str]:
        fs, path = filesystem(name, options)
        return [each if local else fs.unstrip_protocol(each) for each in sorted(fs.glob(path))]

    if not (urls := retrying(search, f"list {name}")):
        raise NotFoundError(f"no file matches {name}.")
    return urls
