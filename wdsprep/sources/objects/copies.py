"""Copying a source's `rows` to files, in one pass and only as far as a write needs them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from train_io.errors import DatasetError
from train_io.format.checksums import file_checksum, json_checksum
from train_io.format.manifest import PRIVATE_FOLDER
from train_io.store.files import read_stamp
from wdsprep.console import progress
from wdsprep.recipe.schema import Recipe
from wdsprep.sources.find.access import local_file, remote_file
from wdsprep.sources.formats.pickled_rows import holds_pickles
from wdsprep.sources.objects.batches import batches_of
from wdsprep.sources.types import CopiedRows, InputFile, Inputs
from wdsprep.storage.folder import PARTIAL_FOLDER, Folder

# Files double in size. The first is all that a preview reads.
FIRST_FILE_BYTES = 1 << 20
_DOUBLINGS = 4


class RowCopy:
    """Of the source `name`. `prefix` starts the names of its files in `folder`."""

    def __init__(self, name: str, rows: object, folder: Folder, prefix: str) -> None:
        self._setting, self._folder, self._prefix = f"sources.{name}.rows", folder, prefix
        self._batches, self._all_rows = batches_of(rows, self._setting)
        self._next_batch: pa.RecordBatch | None = None
        self._copied_rows = 0
        self.files: list[InputFile] = []

    @property
    def is_whole(self) -> bool:
        return bool(self.files) and self._next_batch is None

    def inputs(self) -> Inputs:
        """What has been copied so far, which is at least one file."""
        self.extend_to(1)
        fingerprint = json_checksum([self.is_whole, [file.copied and file.copied.checksum for file in self.files]])
        share = self._copied_rows / self._all_rows if self._all_rows else None
        return Inputs(list(self.files), fingerprint, is_whole=self.is_whole, share=1 if self.is_whole else share)

    def extend_to(self, files: int) -> None:
        while len(self.files) < files and not self.is_whole:
            self._copy_one_file()

    def finish(self) -> None:
        if self.is_whole:
            return
        with progress(f"copy {self._setting}", self._all_rows, "row") as bar:
            while not self.is_whole:
                self._copy_one_file()
                bar.update(self._copied_rows - bar.n)

    def _copy_one_file(self) -> None:
        batch = self._next_batch if self.files else next(self._batches)
        assert batch is not None
        schema, sink, first_row = batch.schema, pa.BufferOutputStream(), self._copied_rows
        with pa.ipc.new_file(sink, schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer:
            while batch is not None and sink.tell() < FIRST_FILE_BYTES << min(len(self.files), _DOUBLINGS):
                writer.write_batch(batch)
                self._copied_rows += len(batch)
                batch = next(filter(len, self._batches), None)
        self._next_batch, data = batch, sink.getvalue()
        copied = CopiedRows(self._setting, first_row, file_checksum(data), holds_pickles(schema), os.getcwd())
        self.files.append(replace(self._stored(f"{self._prefix}-{len(self.files)}.arrow", data), copied=copied))

    def _stored(self, name: str, data: pa.Buffer) -> InputFile:
        folder, url = self._folder, self._folder.url_of(name)
        folder.write(name, data)
        return local_file(url, os.stat(url)) if folder.local else remote_file(url, read_stamp(folder.client, url))


RowCopies = Mapping[str, RowCopy]  # By source.
NO_COPIES: RowCopies = {}


@contextlib.contextmanager
def copying_rows(recipe: Recipe, folder: Folder) -> Iterator[RowCopies]:
    """`folder` is for these copies alone, and is removed afterwards."""
    copies = {}
    for number, (name, source) in enumerate(recipe.sources.items()):
        if source.rows:
            source.set_copy_options(folder.options)
            copies[name] = RowCopy(name, source.rows.value, folder, str(number))
    try:
        yield copies
    finally:
        with contextlib.suppress(DatasetError):  # The next write that succeeds clears them away.
            folder.remove([file.url.rpartition("/")[2] for copy in copies.values() for file in copy.files])
        folder.remove_if_empty(PARTIAL_FOLDER, PRIVATE_FOLDER, "")
