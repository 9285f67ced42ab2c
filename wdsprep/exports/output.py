"""The folder of an export. Its files are made in a hidden one, and move into place only when all are complete."""

import contextlib
from collections.abc import Collection

import msgspec

from train_io.errors import DamagedError, DatasetError, NotFoundError
from train_io.format.manifest import MANIFEST_NAME, PRIVATE_FOLDER, Manifest, read_manifest
from wdsprep.errors import WdsprepError
from wdsprep.exports.plan import PlannedFiles
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease
from wdsprep.storage.output import refuse_to_replace

STAGING_FOLDER = f"{PRIVATE_FOLDER}/export"
_RECORD_NAME = f"{PRIVATE_FOLDER}/export.json"
FINGERPRINT_START = "export-"  # It tells the format `tars` from a dataset that was written.


def is_export(manifest: Manifest) -> bool:
    return manifest.fingerprint.startswith(FINGERPRINT_START)


def require_fit_for_tars(folder: Folder) -> None:
    """They may replace only their like."""
    if _RECORD_NAME.rpartition("/")[2] in folder.listing(PRIVATE_FOLDER):
        raise WdsprepError(f"{folder} holds an export in another format. Choose another output for the tars.")
    with contextlib.suppress(NotFoundError, DamagedError):
        if not is_export(read_manifest(folder)):
            raise WdsprepError(f"{folder} holds a dataset that is no export. Choose another output.")


class _Record(msgspec.Struct):
    """It is written before the files move, so it also covers those of a killed export."""

    sizes: dict[str, int] = {}  # Of our files, by their names.
    fingerprint: str = ""  # Once all are in place.


class ExportFolder:
    """The caller holds `lease`."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._folder = lease, lease.output()
        try:
            self._record = msgspec.json.decode(self._folder.read(_RECORD_NAME), type=_Record)
        except (NotFoundError, ValueError):
            self._record = _Record()
        if MANIFEST_NAME in self._folder.listing():
            raise WdsprepError(f"{self._folder} holds a dataset of tars. Choose another output for this format.")

    def finished(self, fingerprint: str) -> dict[str, int] | None:
        """The files' sizes, if this very export is there already. Another is an error."""
        if not self._record.fingerprint:
            return None
        if self._record.fingerprint != fingerprint:
            raise WdsprepError(
                f"{self._folder} holds another export. Add --overwrite to replace it, or choose another output."
            )
        if changed := self._record.sizes.items() - _sizes_in(self._folder, self._record.sizes).items():
            raise WdsprepError(
                f"{self._folder} holds this export, but {min(changed)[0]} is missing or has changed. "
                "Add --overwrite to write all its files anew."
            )
        return self._record.sizes

    def fill(self, fingerprint: str, files: PlannedFiles) -> dict[str, int]:
        """Returns their sizes."""
        self._require_free(files.names)
        staging = self._folder.sub(STAGING_FOLDER)
        self._folder.remove_tree(STAGING_FOLDER)
        try:
            files.write(staging)
            sizes = _sizes_in(staging, files.names)
            self._put_in_place(staging, files.names, _Record(sizes, fingerprint))
        finally:
            with contextlib.suppress(DatasetError, WdsprepError):  # The next export clears it away.
                self._folder.remove_tree(STAGING_FOLDER)
        return sizes

    def _require_free(self, names: list[str]) -> None:
        """Any other file in the tokenizer's folder would become a part of it."""
        beside = {
            f"{subfolder}/{name}" for subfolder in _subfolders_of(names) for name in self._folder.listing(subfolder)
        }
        refuse_to_replace(self._folder, (_sizes_in(self._folder, names).keys() | beside) - self._record.sizes.keys())

    def _put_in_place(self, staging: Folder, names: list[str], record: _Record) -> None:
        folder, earlier = self._folder, _sizes_in(self._folder, self._record.sizes)
        self._require_free(names)
        self._lease.check()
        self._write_record(_Record(earlier | record.sizes))
        try:
            self._remove(list(earlier))
            folder.move_from(staging, names[:1])
            folder.move_from(staging, names[1:])
            folder.sync()
            self._write_record(record)
        except BaseException:
            with contextlib.suppress(DatasetError, WdsprepError):
                self._remove(names)
            raise

    def _remove(self, names: list[str]) -> None:
        """The first goes last."""
        self._folder.remove(names[1:])
        self._folder.remove(names[:1])
        self._folder.remove_if_empty(*sorted(_subfolders_of(names), reverse=True))

    def _write_record(self, record: _Record) -> None:
        self._folder.publish(_RECORD_NAME, [msgspec.json.encode(record)])


def _subfolders_of(names: Collection[str]) -> set[str]:
    return {name.rpartition("/")[0] for name in names} - {""}


def _sizes_in(folder: Folder, names: Collection[str]) -> dict[str, int]:
    """Of those that exist. Only a listing can match, so no name from a record leads outside the folder."""
    subfolders = {name.rpartition("/")[0] for name in names if ".." not in name.split("/")}
    found = {f"{sub}/{name}".lstrip("/"): stamp for sub in subfolders for name, stamp in folder.listing(sub).items()}
    return {name: found[name].size for name in names if name in found}
