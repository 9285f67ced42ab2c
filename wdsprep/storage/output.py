"""The output folder: what is in it, which of that we wrote, and filling it so that no manifest is ever wrong."""

import json
from collections.abc import Collection, Mapping

import msgspec

from train_io.errors import DamagedError, DatasetError, NotFoundError, UnreachableError
from train_io.format.choices import choice_name
from train_io.format.index import INDEX_FOLDER, index_name
from train_io.format.manifest import (
    MANIFEST_NAME,
    PRIVATE_FOLDER,
    Choice,
    Hashes,
    Manifest,
    Shard,
    read_manifest,
)
from train_io.store.filesystems import Stamp
from wdsprep import __version__
from wdsprep.errors import WdsprepError
from wdsprep.storage.data_card import CARD_NAME, data_card
from wdsprep.storage.folder import Folder
from wdsprep.storage.hashes import HASHES_FOLDER, hash_files
from wdsprep.storage.tokenizer_files import StoredTokenizer, read_tokenizer, store_tokenizer

# The names of our files at the top of the folder. It is written before they are, so it also covers a killed run's.
_LEDGER_NAME = f"{PRIVATE_FOLDER}/files.json"
_SIZES_NAME = "sizes.json"  # Each shard's samples, from which open_clip knows how long an epoch is.
_TOP_FILES = {MANIFEST_NAME, CARD_NAME, _SIZES_NAME}


def read_ledger(folder: Folder) -> set[str]:
    try:
        return msgspec.json.decode(folder.read(_LEDGER_NAME), type=set[str])
    except (NotFoundError, ValueError):
        return set()


def index_files(manifest: Manifest) -> dict[str, str]:
    """The checksum of each of its indexes and choices, by the file's name."""
    files = {index_name(shard.index): shard.index for shard in manifest.all_shards}
    return files | {choice_name(choice.checksum): choice.checksum for choice in manifest.choices if choice.checksum}


def refuse_to_replace(folder: Folder, others_files: Collection[str]) -> None:
    if others_files:
        raise WdsprepError(
            f"{folder.url_of(min(others_files))} exists, and wdsprep did not write it and will not replace it. "
            "Move it away, or choose another output."
        )


class OutputFolder:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files = folder.listing()
        self._ours = read_ledger(folder)
        self._manifest: Manifest | None = None
        self._damage: DatasetError | None = None
        if MANIFEST_NAME in self._files:
            try:
                self._manifest = read_manifest(folder)
            except UnreachableError:
                raise
            except DatasetError as error:
                self._damage = error
        if self._manifest:
            self._ours.add(MANIFEST_NAME)
            if not self._manifest.foreign:
                self._ours |= {CARD_NAME, *(shard.url for shard in self._manifest.all_shards)}
                self._ours |= {_SIZES_NAME} if self._manifest.format_version >= 3 else set()

    @property
    def has_dataset(self) -> bool:
        return self._manifest is not None

    def finished(self, fingerprint: str) -> Manifest | None:
        """The manifest if this very dataset is there already. Another is an error."""
        if MANIFEST_NAME not in self._files or MANIFEST_NAME not in self._ours:
            return None
        if self._manifest is None:
            raise WdsprepError(f"{self._damage} Or add --overwrite to write it anew.")
        if self._manifest.writer != f"wdsprep {__version__}":
            raise WdsprepError(
                f"{self._folder} holds a finished dataset from {self._manifest.writer}, and {__version__} "
                "may store other rows for the same recipe. Add --overwrite to replace it, or choose another output."
            )
        if self._manifest.fingerprint != fingerprint:
            raise WdsprepError(
                f"{self._folder} holds a finished dataset from another recipe, tokenizer or input. "
                "Add --overwrite to replace it, or choose another output."
            )
        indexes = self._listed(INDEX_FOLDER)
        for shard in self._manifest.all_shards:
            found = self._files.get(shard.url)
            if not found or found.size != shard.filesize or index_name(shard.index) not in indexes:
                raise WdsprepError(
                    f"{self._folder} holds this dataset, but {shard.url} or its index is missing or cut short. "
                    "Add --overwrite to write it anew."
                )
        side_files = index_files(self._manifest) | hash_files(self._manifest.hashes)
        if missing := side_files.keys() - indexes - self._listed(HASHES_FOLDER):
            raise WdsprepError(
                f"{self._folder} holds this dataset, but a file of {min(missing).rpartition('/')[0]} is missing. "
                "Add --overwrite to write it anew."
            )
        try:
            read_tokenizer(self._folder, self._manifest)
        except DamagedError as error:
            raise WdsprepError(str(error)) from error
        return self._manifest

    def _listed(self, subfolder: str) -> set[str]:
        return {f"{subfolder}/{name}" for name in self._folder.listing(subfolder)}

    def require_free(self, shard_names: Collection[str]) -> None:
        refuse_to_replace(self._folder, {*_TOP_FILES, *shard_names} & self._files.keys() - self._ours)

    def clear_for(self, shard_names: Collection[str]) -> None:
        """Withdraw the manifest, and remove those of our files that the new dataset will not replace."""
        self._files = self._folder.listing()
        self.require_free(shard_names)
        wanted = {*_TOP_FILES, *shard_names}
        self._write_ledger(self._ours | wanted)
        self._folder.remove({MANIFEST_NAME} & self._files.keys())
        if MANIFEST_NAME in self._files and MANIFEST_NAME in self._folder.listing():
            raise WdsprepError(f"cannot delete {self._folder.url_of(MANIFEST_NAME)}. Check your permissions.")
        self._folder.sync()
        self._folder.remove(self._ours & self._files.keys() - wanted)
        if self._ours - wanted:
            self._write_ledger(wanted)
        if self._ours:
            self._folder.abort_uploads(self._ours)
        self._ours = wanted
        self._indexes, self._hashes = self._listed(INDEX_FOLDER), self._listed(HASHES_FOLDER)

    def _write_ledger(self, names: set[str]) -> None:
        self._folder.publish(_LEDGER_NAME, [json.dumps(sorted(names)).encode()])

    def holds(self, shard: Shard, stamp: Stamp) -> bool:
        """Whether a shard is still as it was when its upload was confirmed."""
        return self._files.get(shard.url) == stamp and index_name(shard.index) in self._indexes

    def holds_choice(self, choice: Choice) -> bool:
        return choice.checksum is None or choice_name(choice.checksum) in self._indexes

    def holds_hashes(self, hashes: Hashes) -> bool:
        return hash_files(hashes).keys() <= self._hashes

    def complete(self, manifest: Manifest, stamps: Mapping[Shard, Stamp], tokenizer: StoredTokenizer) -> None:
        """Write all but the manifest, and check the shards once more."""
        self._files, self._indexes = self._folder.listing(), self._listed(INDEX_FOLDER)
        self._hashes, wanted_hashes = self._listed(HASHES_FOLDER), set(hash_files(manifest.hashes))
        changed = [shard.url for shard, stamp in stamps.items() if not self.holds(shard, stamp)]
        changed += sorted(wanted_hashes - self._hashes) + sorted(index_files(manifest).keys() - self._indexes)
        if changed:
            raise WdsprepError(
                f"{self._folder.url_of(changed[0])} changed or vanished after it was written. "
                "Run the same command again to write it anew."
            )
        self._folder.remove(self._indexes - index_files(manifest).keys())
        self._folder.remove(self._hashes - wanted_hashes)
        self._folder.remove_if_empty(HASHES_FOLDER)
        store_tokenizer(self._folder, tokenizer)
        sizes = {shard.url: shard.nsamples for shard in manifest.all_shards}
        self._folder.publish(_SIZES_NAME, [json.dumps(sizes, indent=1).encode()])
        self._folder.publish(CARD_NAME, [data_card(manifest, self._files.keys() - self._ours).encode()])
        for name in (INDEX_FOLDER, HASHES_FOLDER, PRIVATE_FOLDER, ""):
            self._folder.sync(name)
