"""The files that a pattern names, for tars and for the writer's sources: braces first, and then wildcards.

The longest start of a local pattern that exists means itself, whatever brackets or braces it has.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from train_io.errors import DatasetError, NotFoundError
from train_io.store.client import Client
from train_io.store.filesystems import is_local, is_web, local_path

Pattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{-?(\d{1,99})\.\.-?(\d{1,99})")


def as_list(pattern: Pattern) -> list[str]:
    return [os.fspath(each) for each in ([pattern] if isinstance(pattern, str | os.PathLike) else pattern)]


def expand(pattern: Pattern, options: Mapping[str, Any] | None = None, patience: float | None = None) -> list[str]:
    """The URLs that braces and globs stand for, each once. Local ones are absolute paths."""
    try:
        names = [name for each in as_list(pattern) for name in expand_braces(each)]
    except ValueError as error:
        raise DatasetError(f"{error}. Write a range of shards as in shard-{{000..127}}.tar.") from error
    if not names:
        raise NotFoundError("the list of shards is empty.")
    return list(dict.fromkeys(url for name in names for url in _matching_urls(Client(name, options, patience), name)))


def expand_braces(pattern: str, *, most_names: int | None = None, literal: bool = False) -> list[str]:
    """The names that braces make, in their order: "a{08..10}" gives a08, a09 and a10.

    With `literal`, backslashes and unbalanced braces are part of a name. Otherwise the first escape, and the second
    raise ValueError, as more than `most_names` do.
    """
    if not is_local(pattern):
        return _brace_names(pattern, most_names, literal)
    start, rest = existing_start(local_path(pattern))
    return [os.path.normpath(os.path.join(start, name)) for name in _brace_names(rest, most_names, literal)]


def _brace_names(pattern: str, most_names: int | None, literal: bool) -> list[str]:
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


def _matching_urls(client: Client, name: str) -> list[str]:
    if not WILDCARD.search(name) or is_web(name) or os.path.exists(name):
        return [name]
    if is_local(name):
        urls = local_matches(*existing_start(name), like_a_shell=False)
    else:
        urls = list(remote_matches(client, name))
    if not urls:
        raise NotFoundError(f"no file matches {name}.")
    return sorted(urls)


def remote_matches(client: Client, pattern: str) -> dict[str, dict[str, Any]]:
    """What fsspec knows of each match, by its URL."""

    def search(fs: Any, path: str) -> dict[str, dict[str, Any]]:
        return {fs.unstrip_protocol(name): info for name, info in fs.glob(path, detail=True).items()}

    return client.request(pattern, search, "list")


def existing_start(path: str) -> tuple[str, str]:
    """The longest start of `path` that exists, and the rest."""
    start = path
    while not os.path.lexists(start) and start != os.path.dirname(start):
        start = os.path.dirname(start)
    return start, path[len(start) :].lstrip("/")


def local_matches(folder: str, pattern: str, *, like_a_shell: bool) -> list[str]:
    """The paths in `folder` that match. `like_a_shell` passes over hidden names, and lets ** enter linked folders."""
    if not os.path.isdir(folder):
        return []
    pattern = re.sub(r"(?<![^/])\*\*$", "**/*", pattern)
    before, _, after = (piece.strip("/") for piece in f"/{pattern}/".partition("/**/"))
    names = glob.glob(before, root_dir=folder, include_hidden=not like_a_shell)
    found = [os.path.join(folder, name) for name in names] if before else [folder]
    if not after:
        return found
    folders = [below for top in filter(os.path.isdir, found) for below, _ in _tree(top, like_a_shell)]
    return [path for below in folders for path in local_matches(below, after, like_a_shell=like_a_shell)]


def files_under(path: str) -> list[str]:
    """The files at any depth of a folder, as a shell would find them; or the file itself."""
    return [file for _, files in _tree(path, like_a_shell=True) for file in files] if os.path.isdir(path) else [path]


def _tree(folder: str, like_a_shell: bool, parents: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files. Unlike glob's **, it does not follow links in a circle."""
    real_path = os.path.realpath(folder)
    if real_path in parents:
        return
    entries = [entry for entry in os.scandir(folder) if not (like_a_shell and entry.name.startswith("."))]
    yield folder, [entry.path for entry in entries if not entry.is_dir()]
    for entry in entries:
        if entry.is_dir(follow_symlinks=like_a_shell):
            yield from _tree(entry.path, like_a_shell, (*parents, real_path))
