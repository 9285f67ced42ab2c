"""From paths, folders, globs and braces to files."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from train_io.patterns import expand_braces
from train_io.storage import filesystem, is_local, is_web, local_path
from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources import limits
from wdsprep.sources.find.access import on_store
from wdsprep.sources.find.globbing import WILDCARD, any_case_suffix, existing_start, matches, similar_name, walk
from wdsprep.sources.find.stamps import local_file, remote_file
from wdsprep.sources.formats.registry import FORMAT_OF_SUFFIX
from wdsprep.sources.formats.sniffing import suffix_of
from wdsprep.sources.types import InputFile

_HIDDEN = re.compile(r"(^|/)(\.|~\$|(__MACOSX|__pycache__|_temporary|_delta_log)/)")
_SIDE_FILE = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff))?"
    r"|_SUCCESS|_(common_)?metadata|thumbs\.db|desktop\.ini|(dataset_(info|infos|dict)|manifest)\.json"
)
_SUFFIXES = {"files": tuple(FORMAT_OF_SUFFIX), "shards": (".tar", ".tgz"), "tokens": (".npy", ".bin")}
Found = list[tuple[InputFile, object]]  # Each file, with what it shares only with other names for the same file.


def list_files(name: str, source: Source, patterns: list[str]) -> list[InputFile]:
    """The files that a source's `patterns` match: in the order given, each pattern's sorted, and each once."""
    kind = next((kind for kind in _SUFFIXES if getattr(source, kind)), "hf")
    lister = _Lister(source, kind, f"sources.{name}.{kind}")
    files: dict[object, InputFile] = {}
    linked = []
    for pattern in patterns:
        for file, identity in lister.expand(pattern):
            if files.setdefault(identity, file).url != file.url:
                linked.append(f"{file.url} is {files[identity].url}")
    if linked:
        note(f"sources.{name}: read {len(linked):,} linked file(s) only once. For one, {linked[0]}.")
    return list(files.values())


class _Lister:
    def __init__(self, source: Source, kind: str, setting: str) -> None:
        self._source, self._kind, self._setting = source, kind, setting

    def expand(self, pattern: str) -> Iterator[tuple[InputFile, object]]:
        if not is_local(pattern):
            names = self._braces(pattern)
            find = self._web if is_web(pattern) else self._remote
            with ThreadPoolExecutor(16) as pool:
                for found in pool.map(find, names):
                    yield from found
            return
        try:
            # A name that exists means itself, whatever brackets or braces it has.
            folder, rest = existing_start(local_path(pattern))
            for name in self._braces(rest):
                yield from self._local(*existing_start(os.path.join(folder, name) if name else folder))
        except OSError as error:
            raise WdsprepError(f"{self._setting}: cannot read {error.filename}: {error.strerror}") from error

    def _braces(self, pattern: str) -> list[str]:
        try:
            return expand_braces(pattern, most_names=limits.PATTERN_NAMES, literal=True)
        except ValueError as error:
            raise RecipeError(f"{self._setting}: {error}. Use * instead") from None

    def _local(self, path: str, pattern: str) -> Found:
        shown = os.path.join(path, pattern) if pattern else path
        if pattern:
            if not (found := matches(path, any_case_suffix(pattern))):
                raise self._nothing(shown, similar_name(path, pattern))
            names = [name for one in found for name in walk(one)]
            names = self._data_files(names, path, shown, named=set() if pattern.endswith("*") else set(found))
        else:
            names = self._data_files(walk(path), path, shown, named=set()) if os.path.isdir(path) else [path]
        files: Found = []
        for name in names:
            if not stat.S_ISREG((status := os.stat(name)).st_mode):
                raise WdsprepError(f"{self._setting}: {name} is a pipe or a device. Save its data in a file")
            files.append((local_file(name, status), (status.st_dev, status.st_ino or name)))
        return files

    def _web(self, url: str) -> Found:
        from wdsprep.sources.find.web import web_file

        return [(web_file(self._source, url), url)]

    def _remote(self, url: str) -> Found:
        try:
            fs, path = filesystem(url, self._source.storage_options)
        except (ImportError, ValueError, TypeError) as error:
            raise RecipeError(f"{self._setting}: cannot open {url}: {error}") from error

        def entries(search: Callable[..., dict[str, dict]], path: str) -> dict[str, dict]:
            """fsspec's info by path, without the empty objects that mark folders."""
            found = on_store(lambda: search(path, detail=True), f"list {url}", missing_ok=True) or {}
            return {name: info for name, info in found.items() if not name.endswith("/")}

        # A name that exists means itself here too.
        info = None if "*" in path else on_store(lambda: fs.info(path), f"list {url}", missing_ok=True)
        if info and info["type"] == "file":
            return [(remote_file(url, info), url)]
        found = {path: info} if info else {}
        if not found and WILDCARD.search(path):
            found = entries(fs.glob, any_case_suffix(path))
        if not found:
            raise self._nothing(url, " Check the bucket's name and the path.")
        named = set() if path.endswith("*") else set(found)
        for folder in [name for name, info in found.items() if info["type"] == "directory"]:
            del found[folder]
            found |= entries(fs.find, folder)
        root = WILDCARD.split(path)[0].rpartition("/")[0] if WILDCARD.search(path) else path
        _, chained, inner = url.partition("::")  # As in zip://*.csv::s3://bucket/tables.zip
        urls = {
            name: fs.unstrip_protocol(name) + chained + inner
            for name in self._data_files(list(found), root, url, named)
        }
        return [(remote_file(url, found[name]), url) for name, url in urls.items()]

    def _data_files(self, paths: list[str], root: str, pattern: str, named: set[str]) -> list[str]:
        """Leave out what is not data. `named` files were matched with their extensions, so any will do."""
        visible = [path for path in sorted(set(paths)) if not _HIDDEN.search(path[len(root) :])]
        paths = [path for path in visible if not _SIDE_FILE.fullmatch(path.rpartition("/")[2])]
        suffixes = {path: suffix_of(path) for path in paths}
        known = set(_SUFFIXES.get(self._kind, FORMAT_OF_SUFFIX))
        if (known - {".md"}) & set(suffixes.values()):  # Beside data, Markdown describes it.
            known.discard(".md")
        if format := self._source.format:
            own = {
                suffix for suffix in known if FORMAT_OF_SUFFIX.get(suffix) == ("jsonl" if format == "json" else format)
            }
            known = own if own & set(suffixes.values()) else set(suffixes.values())
        data = [path for path in paths if path in named or suffixes[path] in known]
        others = [path[len(root) :].lstrip("/") for path in sorted(set(visible) - set(data))]
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
        if not data:
            fix = f"It has {listed}: match them by extension, or set format" if others else "It has no files to read"
            raise WdsprepError(f"{self._setting}: {pattern} has no data files. {fix}")
        if others:
            note(f"{self._setting}: leaving out {listed}: not data, by name")
        return data

    def _nothing(self, pattern: str, fix: str) -> WdsprepError:
        problem = f"no file matches {pattern}" if WILDCARD.search(pattern) else f"{pattern} does not exist"
        return WdsprepError(f"{self._setting}: {problem}.{fix}")
