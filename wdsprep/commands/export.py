"""`wdsprep export`: a dataset in the files that another trainer reads."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from train_io.format.checksums import json_checksum
from train_io.format.manifest import PRIVATE_FOLDER, read_manifest
from train_io.store import DEFAULT_PATIENCE
from train_io.store.files import Store
from train_io.store.pointers import options_for
from wdsprep import __version__
from wdsprep.console import note
from wdsprep.errors import RecipeError
from wdsprep.exports.ids import plan_flat, plan_megatron
from wdsprep.exports.output import FINGERPRINT_START, ExportFolder, require_fit_for_tars
from wdsprep.exports.parquet import plan_parquet
from wdsprep.exports.plan import Export, PlannedFiles
from wdsprep.exports.tars import write_tars
from wdsprep.layers.base import Base
from wdsprep.storage.folder import PARTIAL_FOLDER, Folder, open_output
from wdsprep.storage.lease import CLAIMS_FOLDER, Lease
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import finish_replacement

# But for `tars`. That makes a dataset, which has its own way to finish.
FORMATS: dict[str, Callable[[Export], PlannedFiles]] = {
    "parquet": plan_parquet,
    "megatron": plan_megatron,
    "flat": plan_flat,
}


def export(
    url: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: Literal["parquet", "megatron", "flat", "tars"] = "parquet",
    *,
    drop: str | Iterable[str] = (),
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    patience: float = DEFAULT_PATIENCE,
) -> dict[str, int]:
    """Write all splits of the dataset at `url` to the folder `output`, and return each file's size by its name.

    `drop` names fields to leave out. `storage_options` go to the dataset's store, or for a local dataset to the
    output's. Calling it again finds nothing to do, and another export in `output` is an error without `overwrite`.
    """
    dropped = sorted({drop} if isinstance(drop, str) else set(drop))
    if format not in (*FORMATS, "tars"):
        raise RecipeError(f"the format is {format!r}, and must be one of {', '.join(FORMATS)} and tars.")
    if format == "tars" and dropped:
        raise RecipeError("the format tars holds every field. Leave out --drop, or export a lower layer.")
    folder = open_output(output, options_for(os.fspath(output), Store(url, storage_options)), patience)
    base = Base(Store(url, storage_options, patience))
    base.require_outside(folder)
    contents = {split: dataset.fingerprint for split, dataset in base.datasets.items()}
    fingerprint = FINGERPRINT_START + json_checksum([__version__, format, dropped, base.manifest.fingerprint, contents])
    request = Export(base, dropped)
    files = None if format == "tars" else FORMATS[format](request)
    with _as_only_writer(folder) as job:
        if files is None:
            return _export_tars(request, job, fingerprint, overwrite)
        return _export_files(files, job, fingerprint, overwrite)


class _Job(NamedTuple):
    output: Folder
    lease: Lease


@contextlib.contextmanager
def _as_only_writer(folder: Folder) -> Iterator[_Job]:
    lease = Lease(folder)
    try:
        with lease.held():
            yield _Job(lease.output(), lease)
    finally:
        folder.remove_if_empty(PARTIAL_FOLDER, CLAIMS_FOLDER, PRIVATE_FOLDER)


def _export_files(files: PlannedFiles, job: _Job, fingerprint: str, overwrite: bool) -> dict[str, int]:
    folder = ExportFolder(job.lease)
    if not overwrite and (sizes := folder.finished(fingerprint)):
        _note_nothing_to_do(job.output)
        return sizes
    return folder.fill(fingerprint, files)


def _export_tars(request: Export, job: _Job, fingerprint: str, overwrite: bool) -> dict[str, int]:
    finish_replacement(job.output)
    require_fit_for_tars(job.output)
    if not overwrite and OutputFolder(job.output).finished(fingerprint):
        _note_nothing_to_do(job.output)
    else:
        write_tars(request, job, fingerprint)
    return {shard.url: shard.filesize for shard in read_manifest(job.output).all_shards}


def _note_nothing_to_do(output: Folder) -> None:
    note(f"Nothing to do: {output} already holds this export, complete.")
