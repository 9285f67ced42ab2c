"""The hashes that a write with `dedup` keeps of its documents, and the datasets that `dedup.against` names."""

from dataclasses import dataclass

import numpy as np

from train_io.errors import DatasetError, NotFoundError
from train_io.format.checksums import file_checksum
from train_io.format.manifest import PRIVATE_FOLDER, Hashes
from train_io.store.files import Store
from wdsprep.errors import WdsprepError

HASHES_VERSION = 2
HASHES_FOLDER = f"{PRIVATE_FOLDER}/hashes"


def hashes_name(checksum: str) -> str:
    return f"{HASHES_FOLDER}/{checksum}.bin"


def hash_files(hashes: Hashes | None) -> dict[str, str]:
    """The checksum of each of their files, by its name."""
    checksums = hashes.digests + hashes.signatures if hashes else []
    return {hashes_name(checksum): checksum for checksum in checksums}


def read_hashes(store: Store, checksum: str) -> bytes:
    data = store.read(hashes_name(checksum))
    if file_checksum(data) != checksum:
        raise DatasetError(f"{store.url_of(hashes_name(checksum))} does not match its checksum")
    return data


@dataclass(frozen=True)
class EarlierDataset:
    """One that `dedup.against` names, with the checksums of the files that this write compares with."""

    store: Store
    digests: list[str]
    signatures: list[str]
    has_same_labels: bool  # Otherwise only the first half of a digest can be compared, which no label changes.

    def read(self, checksum: str, row_bytes: int) -> np.ndarray:
        """A row of bytes for each document in that file."""
        self.store.client.note_answer()  # It has given the driver its manifest.
        try:
            data = read_hashes(self.store, checksum)
        except NotFoundError as error:
            raise WdsprepError(
                f"dedup.against: {self.store} has no {hashes_name(checksum)}. If it is a copy, take {PRIVATE_FOLDER}/ "
                "along. If it was overwritten just now, run the same command again."
            ) from error
        return np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
