"""From paths, folders, globs and braces to files."""

import os
import re
import stat
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from train_io.errors import NotFoundError
from train_io.store.client import Client, concurrently
from train_io.store.filesystems import filesystem, hub_endpoint, is_hub_repository, is_local, is_web, real_url, stamp_of
from train_io.store.patterns import WILDCARD, existing_start, expand_braces, files_under, local_matches, remote_matches
from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError, closest
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.source import Source
from wdsprep.recipe.values import TRAIN
from wdsprep.sources import limits
from wdsprep.sources.find.access import explaining_stores, local_file, remote_file
from wdsprep.sources.formats.registry import FORMAT_OF_SUFFIX, MARKDOWN_SUFFIXES
from wdsprep.sources.formats.sniffing import document_of, suffix_of
from wdsprep.sources.types import BY_CONTENT, InputFile

_HIDDEN = re.compile(r"(^|/)(\.|~\$|(__MACOSX|__pycache__|_temporary|_delta_log)/)")
_SIDE_FILE = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff))?"
    r"|_SUCCESS|_(common_)?metadata|thumbs\.db|desktop\.ini|(dataset_(info|infos|dict)|manifest|sizes)\.json"
)
_DATASETS_CACHE = re.compile(r"/cache-[0-9a-f]{16}[^/]*\.arrow$")  # What `Dataset.map` leaves beside saved data.
_SUFFIXES = {"shards": (".tar", ".tgz"), "tokens": (".npy", ".bin")}  # Other sources take those of the formats.
_HELD_OUT = r"(?:dev)?test(?:ing|s)?|eval(?:uation)?|val(?:id|idation)?|dev|h[eo]ld[-_]?out"
_SPLIT_NAME = re.compile(rf"(?<![a-z])(?:(?P<held_out>{_HELD_OUT})|train(?:ing)?)(?:set|data)?(?![a-z])")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# A file, and what it shares only with links to the same file: its inode, or else its URL.
FoundFile = tuple[InputFile, object]


def list_files(name: str, source: Source, patterns: list[str], own_output: Collection[str] = ()) -> list[InputFile]:
    """The files that a source's `patterns` match: in the order given, each pattern's sorted, and each once.

    `own_output` has the real paths or URLs of this write's earlier output, which may lie inside the input folder.
    """
    kind = next(kind for kind in ("files", "hf", "shards", "tokens") if getattr(source, kind) is not None)
    lister = _Lister(source, kind, f"sources.{name}.{kind}")
    files: dict[object, InputFile] = {}
    linked = []
    for pattern in patterns:
        for file, identity in lister.expand(pattern):
            identity = file.url if source.format == "file" else identity  # There a link's own name is data.
            if files.setdefault(identity, file).url != file.url:
                linked.append(f"{file.url} is {files[identity].url}")
    if linked:
        note(f"sources.{name}: read {len(linked):,} linked file(s) only once. For one, {linked[0]}.")
    return _without_own_output(name, list(files.values()), own_output)


def _without_own_output(name: str, files: list[InputFile], own_output: Collection[str]) -> list[InputFile]:
    if not own_output:
        return files
    others = [file for file in files if real_url(file.url) not in own_output]
    if 0 < len(others) < len(files):
        note(f"sources.{name}: leaving out {len(files) - len(others):,} file(s) of this write's own output")
    return others or files  # Alone, they are what was meant.


class _Lister:
    """Lists for one source. `kind` is the key that names its data, and `setting` that key's place in the recipe."""

    def __init__(self, source: Source, kind: str, setting: str) -> None:
        self._source, self._kind, self._setting = source, kind, setting
        self._commits: dict[str, str] = {}  # By the URL of a Hub repository's revision.

    def expand(self, pattern: str) -> Iterator[FoundFile]:
        if not is_local(pattern):
            urls = [self._at_commit(url) if is_hub_repository(url) else url for url in self._braces(pattern)]
            for found in concurrently(self._elsewhere, urls, threads=16):
                yield from found
            return
        try:
            for name in self._braces(pattern):
                yield from self._local(*existing_start(name))
        except OSError as error:
            raise WdsprepError(f"{self._setting}: cannot read {error.filename}: {error.strerror}") from error

    def _braces(self, pattern: str) -> list[str]:
        try:
            return expand_braces(pattern, most_names=limits.PATTERN_NAMES, literal=True)
        except ValueError as error:
            raise RecipeError(f"{self._setting}: {error}. Use * instead") from None

    @explaining_stores()
    def _at_commit(self, url: str) -> str:
        """An hf:// URL with a commit in place of its branch, which could move while the files are read."""
        from huggingface_hub import HfApi, parse_hf_uri

        from train_io.store.web import ANSWER_SECONDS

        def pinned() -> str:
            file, options = parse_hf_uri(url), self._source.storage_options
            root = replace(file, path_in_repo="").to_uri()
            if root not in self._commits:
                api = HfApi(hub_endpoint(options), token=options.get("token"), headers=options.get("headers"))
                info = api.repo_info(file.id, repo_type=file.type, revision=file.revision, timeout=ANSWER_SECONDS)
                self._commits[root] = str(info.sha)
            return replace(file, revision=self._commits[root]).to_uri()

        return self._source.client(url).retrying(pinned, f"list {url}")

    def _local(self, path: str, pattern: str) -> list[FoundFile]:
        """`path` exists, and `pattern` is what follows it, if anything."""
        if pattern:
            shown, found = (
                os.path.join(path, pattern),
                local_matches(path, _any_case_suffix(pattern), like_a_shell=True),
            )
            if not found:
                raise self._nothing(shown, _similar_name(path, pattern))
            named = [] if pattern.endswith("*") else found
            names = self._data_files([name for match in found for name in files_under(match)], path, shown, named)
        else:
            names = self._data_files(files_under(path), path, path, []) if os.path.isdir(path) else [path]
        files: list[FoundFile] = []
        for name in names:
            status = os.stat(name)
            if not stat.S_ISREG(status.st_mode):
                raise WdsprepError(f"{self._setting}: {name} is a pipe or a device. Save its data in a file")
            files.append((local_file(name, status), (status.st_dev, status.st_ino or name)))
        return files

    @explaining_stores()
    def _elsewhere(self, url: str, cancelled: threading.Event) -> list[FoundFile]:
        client = self._source.client(url).until(cancelled)
        if not is_web(url):
            return self._remote(client, url)
        from train_io.store import web

        stamp, ranges, digest = web.describe(client, url, identify=True)
        if stamp.version:
            return [(remote_file(url, stamp, ranges), url)]
        return [(InputFile(url, stamp.size, BY_CONTENT + digest, ranges=ranges), url)]

    def _remote(self, client: Client, url: str) -> list[FoundFile]:
        try:
            fs, path = filesystem(url, self._source.storage_options)
        except (ImportError, ValueError, TypeError) as error:
            raise RecipeError(f"{self._setting}: cannot open {url}: {error}") from error

        def files_in(folder: str) -> Any:
            return client.request(url, lambda fs, _: fs.find(folder, detail=True), "list")

        # A name that exists means itself here too.
        info = {} if "*" in path else _unless_missing(client.request, url, lambda fs, _: fs.info(path), "list")
        if info and info["type"] == "file":
            return [(remote_file(url, stamp_of(info)), url)]
        root = fs.unstrip_protocol(path)
        matched = {root: info} if info else {}
        if not matched and WILDCARD.search(path):
            root = WILDCARD.split(root)[0].rpartition("/")[0]
            matched = _unless_missing(remote_matches, client, _any_case_suffix(url))
        if not matched:
            raise self._nothing(url, " Check the bucket's name and the path.")
        found = dict(matched)
        for folder in [info["name"] for info in matched.values() if info["type"] == "directory"]:
            below = _unless_missing(files_in, folder)
            found |= {fs.unstrip_protocol(name): info for name, info in below.items()}
        # Some tools mark a folder by an empty object.
        names = [name for name, info in found.items() if info["type"] != "directory" and not name.endswith("/")]
        names = self._data_files(names, root, url, [] if path.endswith("*") else list(matched))
        _, chained, archive = url.partition("::")  # As in zip://*.csv::s3://bucket/tables.zip
        files = [remote_file(name + chained + archive, stamp_of(found[name])) for name in names]
        return [(file, file.url) for file in files]

    def _data_files(self, paths: list[str], root: str, pattern: str, named: list[str]) -> list[str]:
        """The `paths` under `root` that hold data, sorted. Those that the pattern `named` may have any suffix."""
        visible = {path for path in paths if not _HIDDEN.search(path[len(root) :])}
        suffixes = {path: suffix_of(path) for path in visible if not _SIDE_FILE.fullmatch(path.rpartition("/")[2])}
        wanted = self._data_suffixes(set(suffixes.values()))
        data = {path for path, suffix in suffixes.items() if suffix in wanted} | (suffixes.keys() & named)
        self._refuse_saved_dataset(data, visible)
        data = {path for path in data if not _DATASETS_CACHE.search(path)} or data  # Alone, they are what was meant.
        others = [path[len(root) :].lstrip("/") for path in sorted(visible - data)]
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
        if not data:
            fix = (
                f"It has {listed}: match them by extension, or set format, as in format: file"
                if others
                else "It has no files to read"
            )
            raise WdsprepError(f"{self._setting}: {pattern} has no data files. {fix}")
        if others:
            note(f"{self._setting}: leaving out {listed}: not data")
        self._check_held_out_names(sorted(data), pattern)
        return sorted(data)

    def _check_held_out_names(self, paths: list[str], pattern: str) -> None:
        """A pattern that matches nothing but such files means them."""
        held_out = _held_out_files(self._source, paths) if self._source.into == TRAIN else []
        if 0 < len(held_out) < len(paths):
            more = f" and {len(held_out) - 1:,} more like it" if len(held_out) > 1 else ""
            problem = (
                f"{self._setting}: {pattern} puts {held_out[0]}{more} into train. Narrow the pattern, and give "
                "held-out files a source of their own, with into: validation or into: test."
            )
            stop_unless_allowed(self._source.allow, ("held_out_files", problem))

    def _refuse_saved_dataset(self, data: set[str], visible: set[str]) -> None:
        for path in sorted(data):
            folder, _, name = path.rpartition("/")
            if name == "state.json" and f"{folder}/dataset_info.json" in visible:
                raise RecipeError(
                    f"{self._setting}: save_to_disk wrote {folder}. Write hf: for {self._kind}:, with the saved "
                    "dataset's folder, which reads just its data and keeps its splits apart"
                )

    def _data_suffixes(self, present: set[str]) -> set[str]:
        known = present.intersection(_SUFFIXES.get(self._kind, FORMAT_OF_SUFFIX))
        known = known - set(MARKDOWN_SUFFIXES) or known  # Beside data, Markdown describes it.
        if not self._source.format:
            return known
        format = "jsonl" if self._source.format == "json" else self._source.format
        return {suffix for suffix in known if FORMAT_OF_SUFFIX.get(suffix) == format} or present

    def _nothing(self, pattern: str, fix: str) -> WdsprepError:
        problem = f"no file matches {pattern}" if WILDCARD.search(pattern) else f"{pattern} does not exist"
        return WdsprepError(f"{self._setting}: {problem}.{fix}")


def _unless_missing(search: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return search(*arguments)
    except NotFoundError:
        return {}


def _any_case_suffix(pattern: str) -> str:
    """So that *.csv also finds DATA.CSV."""

    def either_case(suffix: re.Match[str]) -> str:
        return "".join(f"[{char.lower()}{char.upper()}]" if char.isalpha() else char for char in suffix[0])

    return re.sub(r"(?<=\*)(\.[A-Za-z0-9]+)+(?=$|::)", either_case, pattern, count=1)


def _similar_name(folder: str, rest: str) -> str:
    first, slash, tail = rest.partition("/")
    guess = closest(first, os.listdir(folder)[:2000]) if os.path.isdir(folder) and not WILDCARD.search(first) else None
    return f" Did you mean {os.path.join(folder, guess)}{slash}{tail}?" if guess else ""


def _held_out_files(source: Source, paths: list[str]) -> list[str]:
    """The last split's name in a path decides, as in sem-eval/train.jsonl. Folders that all share say nothing."""
    steps = [path.split("/") for path in paths]
    folders_by_depth = zip(*(each[:-1] for each in steps), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, folders_by_depth)))
    return [
        path for path, each in zip(paths, steps, strict=True) if _is_held_out(source, path, "/".join(each[shared:]))
    ]


def _is_held_out(source: Source, path: str, own_part: str) -> bool:
    folder, _, name = _WORD_START.sub("_", own_part).lower().rpartition("/")
    if document_of(source, path) == "file" and not _SPLIT_NAME.fullmatch(name.partition(".")[0]):
        name = ""  # It tells what the document is about, as blood-test.md does.
    found = list(_SPLIT_NAME.finditer(f"{folder}/{name}"))
    return bool(found and found[-1]["held_out"])
