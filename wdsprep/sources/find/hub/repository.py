"""One commit of a Hub dataset: its files, and their places in the Hugging Face cache."""

import json
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import xxhash

from wdsprep.console import note
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.hub import settings
from wdsprep.sources.find.hub.layout import Layout, find_layout, is_inside
from wdsprep.sources.find.web import ATTEMPTS, Client, Refused, Unreachable
from wdsprep.sources.types import BY_CONTENT, InputFile

_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_COMMIT, _DIGEST = re.compile("[0-9a-f]{40}"), re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_RENAMED = {
    "wikitext": "Salesforce/wikitext",
    "mt_eng_vietnamese": "IWSLT/mt_eng_vietnamese",
    "ag_news": "fancyzhx/ag_news",
    "imdb": "stanfordnlp/imdb",
    "rotten_tomatoes": "cornell-movie-review-data/rotten_tomatoes",
    "cnn_dailymail": "abisee/cnn_dailymail",
    "yelp_review_full": "Yelp/yelp_review_full",
}


@dataclass(frozen=True)
class HubFile:
    label: str
    remote: InputFile  # At a URL that names the commit.
    digest: str  # SHA-256 for a large file, and git's SHA-1 for a small one.
    blob: Path
    link: Path  # To the blob, under the file's own name.


def notes_folder(repository: Path) -> Path:
    """For what we remember. It lies in the repository's cache folder, and so is deleted with it."""
    return repository / ".wdsprep"


def recall(path: Path) -> Any:
    """None if it was never noted, or has been damaged since."""
    with suppress(OSError):
        checksum, _, text = path.read_bytes().partition(b"\n")
        if checksum == xxhash.xxh3_64_hexdigest(text).encode():
            return json.loads(text)
    return None


def remember(path: Path, value: Any) -> None:
    text = json.dumps(value).encode()
    with suppress(OSError):  # A read-only cache is still of use.
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
        os.replace(draft, path)


class Repository:
    def __init__(self, name: str, source: Source, dataset: str) -> None:
        self.dataset, self._setting, self._client = dataset, f"sources.{name}", Client(source)
        if not _NAME.fullmatch(dataset):
            example = _RENAMED.get(dataset)
            fix = f"Write {example}" if example else "Write it as on its Hub page, as in Salesforce/wikitext"
            raise RecipeError(f"{self._setting}.hf: {dataset} is no folder, and a Hub name is namespace/name. {fix}")
        self._revision = source.revision or "main"
        self._api = f"{settings.endpoint()}/api/datasets/{dataset}"
        self._folder = settings.cache() / f"datasets--{dataset.replace('/', '--')}"
        self.commit = self._revision if _COMMIT.fullmatch(self._revision) else self._resolve()
        self._files: dict[str, tuple[int, str]] = self._once("files", self._list)

    def layout(self, name: str, config: str | None) -> Layout:
        def find() -> dict[str, Any]:
            readme = self._once("card", self._card) if "README.md" in self._files else ""
            return asdict(find_layout(self.dataset, f"sources.{name}", self._files, readme, config))

        return Layout(**self._once(f"layout-{quote(config or '', safe='')}", find))

    def file(self, path: str, delimiter: str | None) -> HubFile:
        size, digest = self._files[path]
        remote = InputFile(self._url(path), size, BY_CONTENT + digest, delimiter)
        link = self._folder / "snapshots" / self.commit / path
        return HubFile(f"{self.dataset}/{path}", remote, digest, self._folder / "blobs" / digest, link)

    def _url(self, path: str) -> str:
        return f"{settings.endpoint()}/datasets/{self.dataset}/resolve/{self.commit}/{quote(path)}"

    def _once(self, what: str, find: Callable[[], Any]) -> Any:
        """A commit never changes, so neither does anything learnt about it."""
        path = notes_folder(self._folder) / f"{self.commit}-{what}"
        if (value := recall(path)) is None:
            remember(path, value := find())
        return value

    def _resolve(self) -> str:
        revision = quote(self._revision, safe="")
        last = recall(path := notes_folder(self._folder) / f"revision-{revision}")
        if last and settings.is_offline():
            return last
        try:
            # With a cached copy to fall back on, a machine with no network need not wait.
            answer = self._get(f"{self._api}/revision/{revision}?expand=sha", 2 if last else ATTEMPTS)
        except Unreachable:
            if not last:
                raise
            note(f"{self.dataset}: the Hub is out of reach; using the cached commit {last}")
            return last
        try:
            if not _COMMIT.fullmatch(commit := answer.json()["sha"]):
                raise ValueError(commit)
        except (ValueError, KeyError, TypeError):
            raise self._not_the_hub() from None
        remember(path, commit)
        return commit

    def _list(self) -> dict[str, tuple[int, str]]:
        files, url = {}, f"{self._api}/tree/{self.commit}?recursive=true"
        while url:
            answer = self._get(url)
            try:
                for entry in answer.json():
                    if entry["type"] == "file" and is_inside(entry["path"]):
                        files[entry["path"]] = (int(entry["size"]), (entry.get("lfs") or entry)["oid"])
            except (ValueError, KeyError, TypeError):
                raise self._not_the_hub() from None
            url = answer.links.get("next", {}).get("url", "")
        if not all(_DIGEST.fullmatch(digest) for _, digest in files.values()):  # It hides those of gated files.
            raise self._explain(Refused(self._api, 403, "GatedRepo"))
        return files

    def _card(self) -> str:
        return self._get(self._url("README.md")).content.decode(errors="replace")

    def _get(self, url: str, attempts: int = ATTEMPTS) -> Any:
        if settings.is_offline():
            raise not_cached(f"{self.dataset} at {self._revision}")
        try:
            return self._client.get(url, attempts)
        except Refused as refusal:
            raise self._explain(refusal) from None

    def _explain(self, refusal: Refused) -> WdsprepError:
        if refusal.code == "RevisionNotFound":
            return WdsprepError(
                f"{self._setting}.revision: {self.dataset} has no revision {self._revision}. Correct it"
            )
        problem = f"{self._setting}.hf: the Hub answers {refusal.status} for {self.dataset}"
        token = "set HF_TOKEN, in the environment or in .env, to a token that may read it"
        if refusal.code == "GatedRepo":
            return WdsprepError(f"{problem}, which is gated. Accept its terms on its Hub page, and {token}")
        return WdsprepError(f"{problem}. Check the name; if it is private, {token}")

    def _not_the_hub(self) -> WdsprepError:
        return WdsprepError(f"{self._api} does not answer like the Hub. Check HF_ENDPOINT and any proxy")


def not_cached(what: str) -> WdsprepError:
    return WdsprepError(
        f"{what} is not in the cache, or is damaged there, and HF_HUB_OFFLINE or HF_DATASETS_OFFLINE is set. "
        "Run once online, without a limit; or give hf: a folder that holds the dataset"
    )
