"""The folder of an export. Its files are made in a hidden one, and move into place only when all are complete."""

import contextlib
from collections.abc import Collection

import msgspec

from train_io.errors import DatasetError, NotFoundError
from train_io.format.manifest import MANIFEST_NAME, PRIVATE_FOLDER
from wdsprep.errors import WdsprepError
from wdsprep.exports.plan import PlannedFiles
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease
from wdsprep.storage.output import refuse_to_replace

STAGING_FOLDER = f"{PRIVATE_FOLDER}/export"
_RECORD_NAME = f"{PRIVATE_FOLDER}/export.json"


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
            raise WdsprepError(f"{self._folder} holds a dataset. Choose another output for the export.")

    def finished(self, fingerprint: str) -> dict[str, int] | None:
        """The files' sizes, if this very export is there already. Another is an error."""
        if not self._record.fingerprint:
            return None
        if self._record.fingerprint != fingerprint:
            raise WdsprepError(
                f"{self._folder} holds another export. Add --overwrite to replace it, or choose another output."
            )
        return self._record.sizes if _sizes_in(self._folder, self._record.sizes) == self._record.sizes else None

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
        refuse_to_replace(self._folder, _sizes_in(self._folder, names).keys() - self._record.sizes.keys())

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
        self._folder.remove_if_empty(*sorted({name.rpartition("/")[0] for name in names} - {""}, reverse=True))

    def _write_record(self, record: _Record) -> None:
        self._folder.publish(_RECORD_NAME, [msgspec.json.encode(record)])


def _sizes_in(folder: Folder, names: Collection[str]) -> dict[str, int]:
    """Of those that exist. Only a listing can match, so no name from a record leads outside the folder."""
    subfolders = {name.rpartition("/")[0] for name in names if ".." not in name.split("/")}
    found = {f"{sub}/{name}".lstrip("/"): stamp for sub in subfolders for name, stamp in folder.listing(sub).items()}
    return {name: found[name].size for name in names if name in found}
