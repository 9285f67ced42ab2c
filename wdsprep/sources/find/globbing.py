"""Wildcards on the local disk. fsspec would be slow to import, match hidden files, and pass over linked folders."""

import glob
import os
import re
from collections.abc import Iterator

from wdsprep.errors import closest

WILDCARD = re.compile(r"[*?\[]")


def existing_start(path: str) -> tuple[str, str]:
    """The longest start of `path` that exists, and the rest."""
    start = path
    while not os.path.lexists(start) and start != os.path.dirname(start):
        start = os.path.dirname(start)
    return start, path[len(start) :].lstrip("/")


def any_case_suffix(pattern: str) -> str:
    """So that *.csv also finds DATA.CSV."""
    found = re.search(r"(?<=\*)(\.[A-Za-z0-9]+)+$", pattern)
    if not found:
        return pattern
    return pattern[: found.start()] + re.sub("[A-Za-z]", lambda c: f"[{c[0].lower()}{c[0].upper()}]", found[0])


def _tree(folder: str, parents: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder that is not hidden, with its files. Unlike glob's **, it does not follow links in a circle."""
    if (real := os.path.realpath(folder)) not in parents:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
        yield folder, [entry.path for entry in entries if not entry.is_dir()]
        for entry in filter(os.DirEntry.is_dir, entries):
            yield from _tree(entry.path, (*parents, real))


def walk(path: str) -> list[str]:
    """The files under a folder, or the file itself."""
    return [file for _, files in _tree(path) for file in files] if os.path.isdir(path) else [path]


def matches(folder: str, pattern: str) -> list[str]:
    if not os.path.isdir(folder):
        return []
    before, _, after = (piece.strip("/") for piece in f"/{pattern}/".partition("/**/"))
    found = [os.path.join(folder, name) for name in glob.glob(before, root_dir=folder)] if before else [folder]
    if not after:
        return found
    return [path for top in filter(os.path.isdir, found) for below, _ in _tree(top) for path in matches(below, after)]


def similar_name(folder: str, rest: str) -> str:
    first, slash, tail = rest.partition("/")
    guess = closest(first, os.listdir(folder)[:2000]) if os.path.isdir(folder) and not WILDCARD.search(first) else None
    return f" Did you mean {os.path.join(folder, guess)}{slash}{tail}?" if guess else ""
