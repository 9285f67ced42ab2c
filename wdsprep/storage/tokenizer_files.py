"""The tokenizer that a dataset keeps: a folder for AutoTokenizer. The manifest has the checksums of its files."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from train_io.errors import DamagedError, NotFoundError
from train_io.format.checksums import file_checksum
from train_io.format.manifest import PRIVATE_FOLDER, Manifest
from train_io.store.files import Store
from wdsprep.storage.folder import Folder

TOKENIZER_FOLDER = f"{PRIVATE_FOLDER}/tokenizer"
# For `show`, where the folder has no tokenizer.json. Before 0.3.0, it was all that a dataset kept.
DECODER_NAME = f"{PRIVATE_FOLDER}/tokenizer.json"
_FILE_NAME = re.compile(r"(\w[\w. -]*/)?\w[\w. -]*")


class StoredTokenizer(NamedTuple):
    files: Mapping[str, bytes] = {}  # By their names in the folder.
    decoder: bytes | None = None

    @property
    def checksums(self) -> dict[str, str]:
        return {name: file_checksum(data) for name, data in self.files.items()}

    @property
    def pipeline_json(self) -> str | None:
        """A tokenizer.json that can at least decode."""
        data = self.files.get("tokenizer.json", self.decoder)
        return None if data is None else data.decode()


def listed_files(manifest: Manifest) -> dict[str, str]:
    """The checksum of each, by its name in the folder."""
    return (manifest.tokenizer or {}).get("files", {})


def read_tokenizer(store: Store, manifest: Manifest) -> StoredTokenizer:
    files = {name: _read_checked(store, name, checksum) for name, checksum in listed_files(manifest).items()}
    try:
        needs_decoder = manifest.tokenizer and "tokenizer.json" not in files
        return StoredTokenizer(files, store.read(DECODER_NAME) if needs_decoder else None)
    except NotFoundError:
        return StoredTokenizer(files)


def _read_checked(store: Store, name: str, checksum: str) -> bytes:
    if not _FILE_NAME.fullmatch(name):
        raise DamagedError(f"the manifest of {store} lists the tokenizer's file {name!r}, which is no plain name.")
    path = f"{TOKENIZER_FOLDER}/{name}"
    try:
        data = store.read(path)
    except NotFoundError:
        data = None
    if data is None or file_checksum(data) != checksum:
        fault = "is missing" if data is None else "does not match its checksum"
        raise DamagedError(f"{store.url_of(path)} {fault}. Copy it again, or write with --overwrite.")
    return data


def store_tokenizer(folder: Folder, tokenizer: StoredTokenizer) -> None:
    """In place of any other."""
    folder.remove_tree(TOKENIZER_FOLDER)
    for name, data in tokenizer.files.items():
        folder.publish(f"{TOKENIZER_FOLDER}/{name}", [data])
    folder.sync(TOKENIZER_FOLDER)
    if tokenizer.decoder:
        folder.publish(DECODER_NAME, [tokenizer.decoder])
    else:
        folder.remove([DECODER_NAME])
