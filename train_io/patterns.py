"""The files that a pattern names: braces first, and then wildcards. The writer's sources use the same steps."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from train_io.errors import DatasetError, NotFoundError
from train_io.storage import filesystem, is_local, is_web, local_path, retrying

Pattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_RANGE = re.compile(r"\{-?(\d{1,99})\.\.-?(\d{1,99})")


def expand(pattern: Pattern, options: Mapping[str, Any] | None = None) -> list[str]:
    """The URLs that braces and globs stand for, each once. Local ones are absolute paths."""
    patterns = [os.fspath(each) for each in ([pattern] if isinstance(pattern, str | os.PathLike) else pattern)]
    try:
        names = [name for each in patterns for name in ([each] if os.path.exists(each) else expand_braces(each))]
    except ValueError as error:
        raise DatasetError(f"{error}. Write a range of shards as in shard-{{000..127}}.tar.") from error
    if not names:
        raise NotFoundError("the list of shards is empty.")
    return list(dict.fromkeys(url for name in names for url in _matching_urls(name, options)))


def expand_braces(pattern: str, *, most_names: int | None = None, literal: bool = False) -> list[str]:
    """The names that braces make, in their order: "a{08..10}" gives a08, a09 and a10.

    With `literal`, backslashes and unbalanced braces are part of a name. Otherwise the first escape, and the second
    raise ValueError, as more than `most_names` do.
    """
    # braceexpand builds each range in full before it yields anything, so a huge one must be refused first.
    longest_range = max((abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern)), default=0)
    if most_names is None or longest_range <= most_names:
        try:
            names = list(islice(braceexpand(pattern, escape=not literal), most_names and most_names + 1))
        except ValueError:
            if literal:
                return [pattern]
            raise
        if most_names is None or len(names) <= most_names:
            return names
    raise ValueError(f"{pattern} makes over {most_names:,} names")


def _matching_urls(name: str, options: Mapping[str, Any] | None) -> list[str]:
    local = is_local(name)
    name = local_path(name) if local else name
    if not glob.has_magic(name) or is_web(name) or os.path.exists(name):
        return [name]

    def search() -> list[str]:
        fs, path = filesystem(name, options)
        return [each if local else fs.unstrip_protocol(each) for each in sorted(fs.glob(path))]

    if not (urls := retrying(search, f"list {name}")):
        raise NotFoundError(f"no file matches {name}.")
    return urls
