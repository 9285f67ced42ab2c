"""One commit of a Hub dataset, and its files."""

import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import httpx

from train_io.store.hub import endpoint
from train_io.store.web import connection_fault
from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find import web
from wdsprep.sources.find.hub import settings
from wdsprep.sources.find.hub.client import Client
from wdsprep.sources.find.hub.configs import CARD, DatasetConfig, find_config, is_inside
from wdsprep.sources.find.hub.downloads import HubFile
from wdsprep.sources.find.hub.notes import recall, remember
from wdsprep.sources.types import BY_CONTENT, InputFile

Listing = dict[str, tuple[int, str]]  # Each path's size and digest.
_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_COMMIT, _DIGEST = re.compile("[0-9a-f]{40}"), re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_MALFORMED = (ValueError, KeyError, TypeError)
# These were once known without their namespaces.
_RENAMED = (
    *("Salesforce/wikitext", "IWSLT/mt_eng_vietnamese", "fancyzhx/ag_news", "stanfordnlp/imdb"),
    *("cornell-movie-review-data/rotten_tomatoes", "abisee/cnn_dailymail", "Yelp/yelp_review_full"),
)


class Repository:
    def __init__(self, name: str, source: Source, dataset: str) -> None:
        if not _NAME.fullmatch(dataset):
            renamed = [full_name for full_name in _RENAMED if full_name.endswith(f"/{dataset}")]
            fix = f"Write {renamed[0]}" if renamed else "Write it as on its Hub page, as in Salesforce/wikitext"
            raise RecipeError(f"sources.{name}.hf: {dataset} is no folder, and a Hub name is namespace/name. {fix}")
        self.dataset, self._client = dataset, Client(name, source, dataset)
        self._cache_folder = settings.cache() / f"datasets--{dataset.replace('/', '--')}"
        self._notes = self._cache_folder / ".wdsprep"
        revision = source.revision or "main"
        try:
            self.commit = revision if _COMMIT.fullmatch(revision) else self._resolve(revision)
            self._listing: Listing = self._once("files", lambda: self._downloaded_listing(self.commit) or self._list())
        except _MALFORMED as error:
            problem = f"{endpoint()} does not answer like the Hub for {dataset} ({error})"
            raise WdsprepError(f"{problem}. Check the name, HF_ENDPOINT and any proxy") from None

    def config(self, name: str, wanted: str | None) -> DatasetConfig:
        """The config that the source `name` asks for."""

        def find() -> dict[str, Any]:
            card = self.file(CARD) if CARD in self._listing else None
            if card and not card.cached():
                card.download()
            card_path = card.cache_path if card else None
            return asdict(find_config(self.dataset, f"sources.{name}", self._listing, card_path, wanted))

        # Noted, as finding it imports datasets, which takes seconds. Caches exist with the note under this name.
        return DatasetConfig(**self._once(f"layout-{quote(wanted or '', safe='')}", find))

    def file(self, path: str, delimiter: str | None = None) -> HubFile:
        size, digest = self._listing[path]
        place: dict[str, Any] = {"filename": path, "repo_type": "dataset", "revision": self.commit}
        url = hf_hub_url(self.dataset, endpoint=endpoint(), **place)
        download = self._client.api.hf_hub_download
        return HubFile(
            label=f"{self.dataset}/{path}",
            remote=InputFile(url, size, BY_CONTENT + digest, delimiter),
            digest=digest,
            cache_path=self._cache_folder / "snapshots" / self.commit / path,
            checked_note=self._notes / f"checked-{digest}",
            client=self._client,
            download_call=functools.partial(download, self.dataset, cache_dir=settings.cache(), **place),
        )

    def _once(self, what: str, find: Callable[[], Any]) -> Any:
        """A commit never changes, so neither does anything learnt about it."""
        path = self._notes / f"{self.commit}-{what}"
        if (value := recall(path)) is None:
            value = find()
            remember(path, value)
        return value

    def _resolve(self, revision: str) -> str:
        def ask_hub() -> str | None:
            try:
                return self._client.api.dataset_info(self.dataset, revision=revision, expand=["sha"]).sha
            except httpx.TransportError as error:  # The library does not retry this call.
                raise connection_fault(error, endpoint()) from None

        cached = self._cached_commit(revision)
        if cached and settings.is_offline():
            return cached
        try:
            # With a cached copy to fall back on, a machine with no network need not wait.
            commit = self._client.ask(ask_hub, self.dataset, attempts=2 if cached else web.ATTEMPTS)
        except web.Unreachable:
            if not cached:
                raise
            note(f"{self.dataset}: the Hub is out of reach; using the cached commit {cached}")
            return cached
        if not commit or not _COMMIT.fullmatch(commit):
            raise ValueError(f"the commit is {commit!r}")
        remember(self._revision_note(revision), commit)
        return commit

    def _revision_note(self, revision: str) -> Path:
        return self._notes / f"revision-{quote(revision, safe='')}"

    def _cached_commit(self, revision: str) -> str | None:
        """The commit that `revision` last stood for: to us, or to `hf download` if that ran later."""
        our_note, reference = self._revision_note(revision), self._cache_folder / "refs" / revision
        ours = recall(our_note)
        with suppress(OSError, ValueError):
            theirs = reference.read_text()
            is_later = not ours or reference.stat().st_mtime > our_note.stat().st_mtime
            if is_later and _COMMIT.fullmatch(theirs) and self._downloaded_listing(theirs):
                return theirs
        return ours

    def _downloaded_listing(self, commit: str) -> Listing | None:
        """The listing that `hf download` left. The library's get_cached_repo_tree reads it without the SHA-256s."""
        with suppress(OSError, *_MALFORMED):
            entries = json.loads((self._cache_folder / "trees" / f"{commit}.json").read_bytes())["files"]
            listing = {path: (file["size"], file.get("lfs_sha256", file["blob_id"])) for path, file in entries.items()}
            if all(is_inside(path) and _DIGEST.fullmatch(digest) for path, (_, digest) in listing.items()):
                return listing
        return None

    def _list(self) -> Listing:
        def ask_hub() -> list[Any]:
            api = self._client.api
            return list(api.list_repo_tree(self.dataset, recursive=True, revision=self.commit, repo_type="dataset"))

        listing = {}
        for file in self._client.ask(ask_hub, self.dataset):
            if isinstance(file, RepoFile) and is_inside(file.path):
                listing[file.path] = (file.size, file.lfs.sha256 if file.lfs else file.blob_id)
        if not all(_DIGEST.fullmatch(digest) for _, digest in listing.values()):
            raise WdsprepError(f"the Hub hides the hashes of {self.dataset}, which is gated. {settings.ACCESS_FIX}")
        return listing
