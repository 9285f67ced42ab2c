"""Hub files in the Hugging Face cache. huggingface_hub brings them there, and we check them against the Hub's hash."""

import hashlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from train_io.errors import printable
from train_io.store.retries import PassingFault
from wdsprep.console import note, size_text
from wdsprep.errors import WdsprepError
from wdsprep.sources.find.hub.client import Client
from wdsprep.sources.find.hub.notes import recall, remember
from wdsprep.sources.find.stamps import local_file
from wdsprep.sources.types import InputFile

AT_ONCE = 3
_SHA256_DIGITS = 64


@dataclass(frozen=True)
class HubFile:
    label: str  # For messages.
    remote: InputFile  # At a URL that names the commit.
    digest: str  # SHA-256 for a large file, and git's SHA-1 for a small one.
    cache_path: Path
    checked_note: Path  # Holds the stamp that the cached copy had when its hash was right.
    client: Client
    download_call: Callable[..., Any]  # hf_hub_download, with the arguments that name the file.

    def cached(self) -> InputFile | None:
        """The file in the cache, if it is whole. It is hashed again only when its size or times have changed."""
        try:
            local = local_file(str(self.cache_path), self.cache_path.stat())
        except OSError:
            return None
        if recall(self.checked_note) != local.stamp:
            if local.size != self.remote.size or self._cached_digest() != self.digest:
                return None
            remember(self.checked_note, local.stamp)
        return replace(local, delimiter=self.remote.delimiter)

    def _cached_digest(self) -> str:
        git_header = b"blob %d\0" % self.remote.size
        digest = hashlib.sha256() if len(self.digest) == _SHA256_DIGITS else hashlib.sha1(git_header)
        with self.cache_path.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: digest).hexdigest()

    def download(self, stop: threading.Event | None = None) -> None:
        """Leave a whole copy in the cache, replacing a damaged one."""

        def attempt() -> None:
            is_damaged = self.cache_path.exists()  # Asked first, as another process may bring it at any moment.
            if self.cached():
                return
            again = " again, as the cached copy is damaged" if is_damaged else ""
            note(f"downloading {self.label} ({size_text(self.remote.size)}){again}")
            self.download_call(force_download=is_damaged, tqdm_class=_progress_line(self.label, stop))
            if not self.cached():
                self.cache_path.resolve().unlink(missing_ok=True)  # Other tools would trust it.
                raise PassingFault("the download does not have the Hub's checksum")

        try:
            self.client.ask(attempt, self.label, stop=stop)
        except OSError as error:
            fix = "Make room, or set HF_HOME" if error.errno else "Try again"
            raise WdsprepError(f"cannot store {self.label} in the cache: {error}. {fix}") from error


def download_all(files: Iterable[HubFile]) -> None:
    """The first failure stops the other downloads."""
    stop = threading.Event()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        try:
            for done in as_completed([pool.submit(file.download, stop) for file in files]):
                done.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def _progress_line(label: str, stop: threading.Event | None) -> type[tqdm]:
    """A class of progress bar for huggingface_hub. Its updates are also the only place to stop a download from."""

    class ProgressLine(tqdm):
        def __init__(self, total: int | None, **_: Any) -> None:
            description = printable(label)[-60:]
            super().__init__(desc=description, total=total, unit="B", unit_scale=True, leave=False, disable=None)

        def update(self, n: float | None = 1) -> bool | None:
            if stop and stop.is_set():
                raise InterruptedError
            return super().update(n)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without this and its twin below, a download through Xet would draw a second line."""

        set_transfer_postfix_str = update_transfer

    return ProgressLine
