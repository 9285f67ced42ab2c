"""One commit of a Hub dataset, through huggingface_hub's public calls and under the source's patience."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import asdict
from http import HTTPStatus
from itertools import islice
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, hf_hub_url, is_offline_mode
from huggingface_hub.errors import FileMetadataError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import httpx, tqdm

from train_io.errors import DatasetError, UnreachableError, printable
from train_io.store import web
from train_io.store.client import Client
from train_io.store.faults import Fault, PassingError, fault_of, fault_of_status
from train_io.store.filesystems import hub_endpoint
from train_io.threads import BackgroundThread
from wdsprep import __version__
from wdsprep.console import note, size_text
from wdsprep.errors import RecipeError, WdsprepError, first_line
from wdsprep.recipe.source import Source
from wdsprep.sources.find.hub.cache import COMMIT, DIGEST, CachedDataset, Listing, cache_root
from wdsprep.sources.find.hub.configs import CARD, DatasetConfig, find_config, is_inside
from wdsprep.sources.types import BY_CONTENT, InputFile

T = TypeVar("T")
SECONDS_BEFORE_THE_CACHE = 1.0  # The patience for a revision that is cached: a machine with no network need not wait.
_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_ENTRIES_A_PAGE = 1000
_ACCESS_FIX = "Accept any terms on its Hub page, and set HF_TOKEN, in the environment or .env, to a token that reads it"


def is_offline() -> bool:
    """huggingface_hub reads its variable on import, which may precede the loading of `.env`."""
    values = (os.environ.get(name, "").upper() for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"))
    return is_offline_mode() or any(value in ("1", "ON", "YES", "TRUE") for value in values)


class Repository:
    """`name` is the source's. The Hub is asked for the revision's commit, and for what the cache lacks."""

    def __init__(self, name: str, source: Source, dataset: str) -> None:
        if not _NAME.fullmatch(dataset):
            fix = "Write it as on its Hub page, as in Salesforce/wikitext"
            raise RecipeError(f"sources.{name}.hf: {dataset} is no folder, and a Hub name is namespace/name. {fix}")
        self.dataset, self._revision, self._setting = dataset, source.revision or "main", f"sources.{name}"
        headers = source.storage_options.get("headers")
        self._api = HfApi(hub_endpoint(), library_name="wdsprep", library_version=__version__, headers=headers)
        self._url = f"{hub_endpoint()}/datasets/{dataset}"
        self._client, self._cache = source.client(self._url), CachedDataset(dataset)
        self.commit = self._revision if COMMIT.fullmatch(self._revision) else self._resolve()
        self._listing: Listing = self._once("files", self._list)

    def config(self, name: str, wanted: str | None) -> DatasetConfig:
        """The config that the source `name` asks for."""

        def find() -> dict[str, Any]:
            card = None
            if CARD in self._listing:
                self.download(CARD)
                card = self._cache.path_of(self.commit, CARD)
            return asdict(find_config(self.dataset, f"sources.{name}", self._listing, card, wanted))

        # Noted, as finding it imports datasets, which takes seconds.
        return DatasetConfig(**self._once(f"layout-{wanted or ''}", find))

    def remote(self, path: str) -> InputFile:
        """The file on the Hub, at a URL that names the commit."""
        size, digest = self._listing[path]
        url = hf_hub_url(self.dataset, path, repo_type="dataset", revision=self.commit, endpoint=hub_endpoint())
        return InputFile(url, size, BY_CONTENT + digest)

    def cached(self, path: str) -> InputFile | None:
        return self._cache.whole_copy(self.commit, path, self.remote(path))

    def check_access(self, path: str) -> None:
        """Before a file is streamed. From then on, a refused token is waited for, as one that is being renewed."""
        self._ask(lambda: self._api.get_hf_file_metadata(url=self.remote(path).url), f"{self.dataset}/{path}")

    def download(self, path: str, cancelled: threading.Event | None = None) -> None:
        """Leave a whole copy in the cache, replacing a damaged one."""
        label, copy = f"{self.dataset}/{path}", self._cache.path_of(self.commit, path)

        def attempt() -> None:
            is_damaged = copy.exists()  # Asked first, as another process may bring it at any moment.
            if self.cached(path):
                return
            again = " again, as the cached copy is damaged" if is_damaged else ""
            note(f"downloading {label} ({size_text(self.remote(path).size)}){again}")
            self._api.hf_hub_download(
                self.dataset,
                path,
                repo_type="dataset",
                revision=self.commit,
                cache_dir=cache_root(),
                force_download=is_damaged,
                tqdm_class=_progress_bar(label, cancelled),
            )
            if not self.cached(path):
                copy.resolve().unlink(missing_ok=True)  # Other tools would trust it.
                raise PassingError("the download does not have the Hub's checksum", Fault.UNCLEAR)

        if not self.cached(path):
            self._ask(attempt, label, self._client.until(cancelled))

    def _once(self, what: str, find: Callable[[], Any]) -> Any:
        """A commit never changes, so neither does anything learnt about it."""
        value = self._cache.recall(f"{self.commit}-{what}")
        if value is None:
            value = find()
            self._cache.remember(f"{self.commit}-{what}", value)
        return value

    def _resolve(self) -> str:
        def ask_hub() -> str:
            info = self._api.dataset_info(
                self.dataset, revision=self._revision, expand=["sha"], timeout=web.ANSWER_SECONDS
            )
            if not info.sha or not COMMIT.fullmatch(info.sha):
                raise ValueError(f"the commit is {info.sha!r}")
            return info.sha

        def wait_if_limited() -> str:
            """A Hub that limits our rate is in reach, and may have a newer commit than the cache."""
            try:
                return ask_hub()
            except HfHubHTTPError as error:
                if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
            return self._ask(ask_hub, self.dataset)

        cached = self._cache.last_commit(self._revision)
        if cached and is_offline():
            return cached
        client = Client(self._url, self._client.options, SECONDS_BEFORE_THE_CACHE) if cached else self._client
        try:
            commit = self._ask(wait_if_limited if cached else ask_hub, self.dataset, client)
        except UnreachableError:
            if not cached:
                raise
            note(f"{self.dataset}: the Hub is out of reach; using the cached commit {cached}")
            return cached
        self._cache.remember(f"revision-{self._revision}", commit)
        return commit

    def _list(self) -> Listing:
        listing = self._cache.downloaded_listing(self.commit) or self._ask(self._list_on_hub, self.dataset)
        if not all(DIGEST.fullmatch(digest) for _, digest in listing.values()):
            raise WdsprepError(f"the Hub hides the hashes of {self.dataset}, which is gated. {_ACCESS_FIX}")
        return listing

    def _list_on_hub(self) -> Listing:
        """In a thread, as the library's listing has no timeout."""
        tree = iter(self._api.list_repo_tree(self.dataset, recursive=True, revision=self.commit, repo_type="dataset"))
        entries, thread = [], BackgroundThread("wdsprep-hub")
        try:
            while page := thread.submit(lambda: list(islice(tree, _ENTRIES_A_PAGE))).result(web.ANSWER_SECONDS):
                entries += page
        finally:
            thread.close(0)
        files = [entry for entry in entries if isinstance(entry, RepoFile) and is_inside(entry.path)]
        return {file.path: (file.size, file.lfs.sha256 if file.lfs else file.blob_id) for file in files}

    def _ask(self, call: Callable[[], T], what: str, client: Client | None = None) -> T:
        """The result of a call to the library. `what` names the dataset or the file for messages."""
        if is_offline():
            raise WdsprepError(
                f"{what} is not in the cache, or is damaged there, and HF_HUB_OFFLINE or the like is set. Run once "
                "online, without a limit; or fetch the dataset with hf download; or give hf: a folder that holds it"
            )

        def attempt() -> T:
            try:
                return call()
            except Exception as error:
                raise self._explain(error, what) from None

        return (client or self._client).retrying(attempt, f"read {what}")

    def _explain(self, error: BaseException, what: str) -> BaseException:
        """The library's error as one that `Client` can judge."""
        if isinstance(error, LocalEntryNotFoundError | ValueError):  # A download wraps its first request's error.
            error = error.__cause__ or error
        if isinstance(error, HfHubHTTPError):
            return self._explain_answer(error.response, what)
        if isinstance(error, httpx.RequestError | TimeoutError):
            return web.connection_error(error, what)
        if isinstance(error, RuntimeError):
            error = _explain_xet(error)
        if isinstance(error, FileMetadataError | ValueError | KeyError | TypeError):
            problem = f"{hub_endpoint()} does not answer like the Hub for {what} ({error})"
            return DatasetError(f"{problem}. Check the name, HF_ENDPOINT and any proxy")
        if isinstance(error, OSError) and error.errno:
            return DatasetError(f"cannot store {what} in the cache: {error}. Make room, or set HF_HOME")
        return error

    def _explain_answer(self, answer: httpx.Response, what: str) -> Exception:
        code, status = answer.headers.get("X-Error-Code"), answer.status_code
        if fault_of_status(status) is Fault.BUSY:
            return web.busy_error(status, answer.headers)
        if code == "RevisionNotFound":
            problem = f"{self.dataset} has no revision {self._revision}"
            return DatasetError(f"{self._setting}.revision: {problem}. Correct it")
        cause = ", which is gated" if code == "GatedRepo" else ". Check the name"
        return DatasetError(f"{self._setting}.hf: the Hub answers {status} for {what}{cause}. {_ACCESS_FIX}")


def _explain_xet(error: RuntimeError) -> OSError | PassingError:
    """hf_xet, which downloads large files, gives a cause only in words. Its refusals may be of a link that expired."""
    if number := re.search(r"\(os error (\d+)\)", str(error)):
        os_error = OSError(int(number[1]), os.strerror(int(number[1])))
        if fault_of(os_error) is Fault.PERMANENT:  # Such as a full disk.
            return os_error
    is_refusal = re.search(r"client error \(4(?!08|29)", str(error))
    problem = f"its download through Xet failed: {first_line(error)}. To download without Xet, set HF_HUB_DISABLE_XET=1"
    return PassingError(problem, Fault.UNCLEAR if is_refusal else Fault.SILENT)


def _progress_bar(label: str, cancelled: threading.Event | None) -> type[tqdm]:
    """The library's progress bar, whose updates are the only place to stop a download from."""

    class StoppableBar(tqdm):
        def __init__(self, **options: Any) -> None:
            options["desc"] = printable(label)  # The library's own may be the end of a signed link.
            super().__init__(**options)

        def update(self, n: float | None = 1) -> bool | None:
            if cancelled and cancelled.is_set():
                raise CancelledError
            return super().update(n)

    return StoppableBar
