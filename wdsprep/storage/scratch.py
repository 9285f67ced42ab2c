"""Where a write keeps its unfinished work."""

import os
import shutil
from collections.abc import Mapping

from train_io.format.checksums import json_checksum
from train_io.format.manifest import PRIVATE_FOLDER
from wdsprep import __version__
from wdsprep.cache import cache_folder
from wdsprep.console import size_text, warn
from wdsprep.execution import exchange
from wdsprep.shaping.shape import Shape
from wdsprep.sources.types import Inputs
from wdsprep.storage.folder import PARTIAL_FOLDER, Folder
from wdsprep.storage.lease import CLAIMS_FOLDER

_DISTRUST = "gigatoken-failed"
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".parquet")
_TEXT_BYTES_A_TOKEN = 3.3


class Scratch:
    """The work of each fingerprint has a folder of its own, and all go when one write succeeds."""

    def __init__(self, output: Folder, chosen: str | None, is_shared: bool) -> None:
        self._output = output
        if chosen is None and (output.local or is_shared):
            self._parent, self._name = output, f"{PRIVATE_FOLDER}/scratch"
            return
        url = chosen or cache_folder() / "scratch"
        same_store = str(url).partition("://")[0] == output.url.partition("://")[0]
        self._parent = Folder(url, output.options if same_store else None)
        self._name = f"wdsprep-{json_checksum(str(output))[:16]}"

    def folder(self, fingerprint: str, fast: bool) -> Folder:
        return self._parent.sub(f"{self._name}/{json_checksum([fingerprint, fast, __version__])}")

    def distrusts_fast_path(self, fingerprint: str) -> bool:
        return _DISTRUST in self.folder(fingerprint, True).listing()

    def distrust_fast_path(self, fingerprint: str) -> None:
        """Recorded, so that a rerun does not take up the fast tokenizer's work again."""
        self.folder(fingerprint, True).write(_DISTRUST, b"1")

    def clear(self) -> None:
        self._parent.remove_tree(self._name)
        self._output.remove_tree(PARTIAL_FOLDER)

    def tidy(self) -> None:
        self._output.remove_if_empty(PARTIAL_FOLDER, CLAIMS_FOLDER, PRIVATE_FOLDER)

    def warn_if_small(self, shape: Shape, inputs: Mapping[str, Inputs]) -> None:
        if not self._parent.local or shape.recipe.limit:
            return
        spilled = 0.0
        for name, found in inputs.items():
            stored = sum(file.size * (3 if file.url.lower().endswith(_COMPRESSED) else 1) for file in found.files)
            id_bytes = shape.spill_dtype().itemsize
            spilled += stored * id_bytes / (2 if shape.recipe.sources[name].tokens else _TEXT_BYTES_A_TOKEN)
        needed, reach = 2 * spilled, exchange.MAX_BUCKET_BYTES * 64
        while spilled > reach:  # Each merge level is another copy.
            needed, reach = needed + spilled, reach * 64
        folder = self._parent.url
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if needed > (free := shutil.disk_usage(folder).free):
            warn(
                f"the scratch files may take about {size_text(needed)}, and {self._parent} has {size_text(free)} free. "
                "Point --scratch at a larger disk or a bucket."
            )
