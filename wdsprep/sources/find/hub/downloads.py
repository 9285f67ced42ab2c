"""Bringing Hub files into the cache, checked against the Hub's own hashes."""

import hashlib
import os
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from train_io.errors import printable
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.access import local_file
from wdsprep.sources.find.hub.repository import HubFile, notes_folder, recall, remember
from wdsprep.sources.find.web import Client, Passing
from wdsprep.sources.types import InputFile

AT_ONCE = 3


class _Progress(tqdm):
    monitor_interval = 0  # No thread may be left when the workers are forked.


def cached(file: HubFile) -> InputFile | None:
    """The file in the cache, if it is whole. It is hashed again only when its size or times have changed."""
    try:
        local = local_file(str(file.link), file.link.stat())
    except OSError:
        return None
    if recall(_record(file)) != local.stamp:
        if not _is_sound(file, file.link):
            return None
        remember(_record(file), local.stamp)
    return replace(local, delimiter=file.remote.delimiter)


def download_all(files: Iterable[tuple[Source, HubFile]]) -> None:
    stop = threading.Event()
    lines: queue.SimpleQueue[int] = queue.SimpleQueue()
    for line in range(AT_ONCE):
        lines.put(line)

    def download(source: Source, file: HubFile) -> None:
        line = lines.get()
        try:
            with _locked(file, stop):
                _download(Client(source, stop), file, line, stop)
        except OSError as error:
            raise WdsprepError(
                f"cannot store {file.label} in {file.blob.parent}: {error.strerror}. Make room, or set HF_HOME"
            ) from error
        finally:
            lines.put(line)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        try:
            for done in as_completed([pool.submit(download, *file) for file in files]):
                done.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def _record(file: HubFile) -> Path:
    return notes_folder(file.blob.parent.parent) / f"checked-{file.digest}"


def _is_sound(file: HubFile, path: Path) -> bool:
    if not path.exists() or path.stat().st_size != file.remote.size:
        return False
    digest = hashlib.sha256() if len(file.digest) == 64 else hashlib.sha1(b"blob %d\0" % file.remote.size)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == file.digest


@contextmanager
def _locked(file: HubFile, stop: threading.Event) -> Iterator[None]:
    """The lock that huggingface_hub takes for the same file."""
    repository = file.blob.parent.parent
    path = repository.parent / ".locks" / repository.name / f"{file.digest}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    while not stop.is_set():
        try:
            with FileLock(path, timeout=0.5):
                yield
                return
        except Timeout:
            continue
    raise InterruptedError


def _download(client: Client, file: HubFile, line: int, stop: threading.Event) -> None:
    draft, size = file.blob.with_suffix(".incomplete"), file.remote.size
    label = printable(file.label)

    def attempt() -> None:
        with draft.open("ab") as stream:  # What an interrupted run left is kept.
            start = stream.tell()
            options = {"unit": "B", "unit_scale": True, "leave": False, "position": line, "disable": None}
            with _Progress(desc=label[-60:], total=size, initial=start, **options) as progress:  # type: ignore[call-overload]
                for chunk in client.chunks(file.remote, start, size):
                    if stop.is_set():
                        raise InterruptedError
                    progress.update(stream.write(chunk))
        if not _is_sound(file, draft):
            draft.unlink()
            raise Passing("the download does not have the Hub's checksum")

    if not _is_sound(file, file.blob):  # Another commit, or another process, may have brought it.
        again = " again, as the cached copy is damaged" if file.blob.exists() else ""
        _Progress.write(f"downloading {label} ({tqdm.format_sizeof(size, 'B')}){again}", file=sys.stderr)
        file.blob.parent.mkdir(parents=True, exist_ok=True)
        client.retrying(attempt, file.remote.url)
        os.replace(draft, file.blob)
    if not (file.link.exists() and file.link.samefile(file.blob)):
        file.link.parent.mkdir(parents=True, exist_ok=True)
        file.link.unlink(missing_ok=True)
        file.link.symlink_to(os.path.relpath(file.blob, file.link.parent))
    remember(_record(file), local_file(str(file.link), file.link.stat()).stamp)
