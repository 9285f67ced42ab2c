"""A dataset's folder in the Hugging Face cache: its files, checked against the Hub's hashes, and our notes on it."""

import hashlib
import json
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import xxhash

from wdsprep.sources.find.access import local_file
from wdsprep.sources.find.hub.configs import is_inside
from wdsprep.sources.types import BY_CONTENT, InputFile

Listing = dict[str, tuple[int, str]]  # Each path's size and digest: SHA-256 for a large file, else git's SHA-1.
COMMIT, DIGEST = re.compile("[0-9a-f]{40}"), re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_SHA256_DIGITS = 64


def cache_root() -> Path:
    """huggingface_hub reads these variables on import, which may precede the loading of `.env`."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


class CachedDataset:
    """The notes lie in the dataset's folder, and so are deleted with it."""

    def __init__(self, dataset: str) -> None:
        self._folder = cache_root() / f"datasets--{dataset.replace('/', '--')}"

    def path_of(self, commit: str, path: str) -> Path:
        return self._folder / "snapshots" / commit / path

    def whole_copy(self, commit: str, path: str, remote: InputFile) -> InputFile | None:
        """None if the copy of `remote` is missing or damaged. It is hashed again only when its stamp has changed."""
        copy, digest = self.path_of(commit, path), remote.stamp.removeprefix(BY_CONTENT)
        try:
            local = local_file(str(copy), copy.stat())
        except OSError:
            return None
        if self.recall(f"checked-{digest}") != local.stamp:
            if local.size != remote.size or not _has_digest(copy, digest):
                return None
            self.remember(f"checked-{digest}", local.stamp)
        return local

    def last_commit(self, revision: str) -> str | None:
        """The commit that `revision` last stood for: to us, or to `hf download` if that ran later."""
        note, reference = f"revision-{revision}", self._folder / "refs" / revision
        ours = self.recall(note)
        with suppress(OSError, ValueError):
            theirs = reference.read_text()
            is_later = not ours or reference.stat().st_mtime > self._note_path(note).stat().st_mtime
            if is_later and COMMIT.fullmatch(theirs) and self.downloaded_listing(theirs):
                return theirs
        return ours

    def downloaded_listing(self, commit: str) -> Listing | None:
        """The listing that `hf download` left.

        The library's get_cached_repo_tree gives it without the SHA-256s, which are all that can check a large file.
        """
        with suppress(OSError, ValueError, KeyError, TypeError):
            tree = json.loads((self._folder / "trees" / f"{commit}.json").read_bytes())
            if tree["format_version"] != 1:
                return None
            entries = tree["files"]
            listing = {path: (file["size"], file.get("lfs_sha256", file["blob_id"])) for path, file in entries.items()}
            if all(is_inside(path) and DIGEST.fullmatch(digest) for path, (_, digest) in listing.items()):
                return listing
        return None

    def recall(self, name: str) -> Any:
        """None if it was never noted, or has been damaged since."""
        with suppress(OSError):
            checksum, _, text = self._note_path(name).read_bytes().partition(b"\n")
            if checksum == xxhash.xxh3_64_hexdigest(text).encode():
                return json.loads(text)
        return None

    def remember(self, name: str, value: Any) -> None:
        path, text = self._note_path(name), json.dumps(value).encode()
        with suppress(OSError):  # A read-only cache is still of use.
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(uuid.uuid4().hex)
            draft.write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
            os.replace(draft, path)

    def _note_path(self, name: str) -> Path:
        return self._folder / ".wdsprep" / quote(name, safe="")


def _has_digest(path: Path, digest: str) -> bool:
    git_header = b"blob %d\0" % path.stat().st_size
    hasher = hashlib.sha256() if len(digest) == _SHA256_DIGITS else hashlib.sha1(git_header)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hasher).hexdigest() == digest
