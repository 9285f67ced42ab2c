"""Where a write keeps its unfinished work."""

import errno
import os
import shutil
import tempfile

from train_io.format.checksums import json_checksum
from train_io.format.manifest import PRIVATE_FOLDER
from wdsprep.cache import cache_folder
from wdsprep.console import size_text, warn
from wdsprep.errors import WdsprepError
from wdsprep.storage.folder import PARTIAL_FOLDER, Folder
from wdsprep.storage.lease import CLAIMS_FOLDER
from wdsprep.storage.replacement import REPLACEMENT_FOLDER


class Scratch:
    """Each job's work has a folder of its own, and all go when one write succeeds."""

    def __init__(self, output: Folder, work_name: str, chosen: str | os.PathLike[str] | None, is_shared: bool) -> None:
        self._output = output
        if not chosen and (output.local or is_shared):
            self._parent, self._name = output, f"{PRIVATE_FOLDER}/scratch"
        else:
            url = chosen or cache_folder() / "scratch"
            same_store = str(url).partition("://")[0] == output.url.partition("://")[0]
            self._parent = Folder(url, output.options if same_store else None, output.client.patience)
            self._name = f"wdsprep-{json_checksum(str(output))[:16]}"
            _make_private(self._parent.sub(self._name))
        self._work = f"{self._name}/{work_name}"

    def folder(self, name: str) -> Folder:
        return self._parent.sub(f"{self._work}-{name}")

    def failed_backends(self) -> list[str]:
        return list(self.folder("failed").listing())

    def note_failure(self, backend_name: str) -> None:
        """So that a rerun does not take up that back end's work again."""
        self.folder("failed").write(backend_name, b"1")

    def clear(self) -> None:
        self._parent.remove_tree(self._name)
        self._output.remove_tree(PARTIAL_FOLDER)
        self._output.remove_tree(REPLACEMENT_FOLDER)  # What an abandoned --overwrite left.

    def tidy(self) -> None:
        self._parent.remove_if_empty(self._name)
        self._output.remove_if_empty(PARTIAL_FOLDER, CLAIMS_FOLDER, PRIVATE_FOLDER)

    def warn_if_smaller_than(self, needed: float) -> None:
        if not self._parent.local:
            return
        folder = self._parent.url
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if needed > (free := shutil.disk_usage(folder).free):
            warn(
                f"the scratch files may take about {size_text(needed)}, and {self._parent} has {size_text(free)} free. "
                "Point --scratch at a larger disk or a bucket."
            )


def _make_private(folder: Folder) -> None:
    """Outside the output, nothing shields it from other users, who could also have made it first."""
    if not folder.local:
        return
    try:
        os.makedirs(folder.url, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.url).close()  # On a cluster, the home folder is often read-only.
        if os.lstat(folder.url).st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "another user owns it")
        os.chmod(folder.url, 0o700)
    except OSError as error:
        raise WdsprepError(
            f"cannot keep scratch files in {folder}: {error.strerror}. Give --scratch a folder that you may write to."
        ) from error
