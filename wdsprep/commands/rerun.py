"""What a write takes over from an earlier one, a finished dataset or unfinished work: only what is known to hold."""

import contextlib
import os
from collections.abc import Mapping

from train_io.errors import DamagedError, NotFoundError, redact
from train_io.format.checksums import json_checksum
from train_io.format.manifest import Manifest, read_manifest
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.execution.engine import Engine
from wdsprep.execution.job import Job
from wdsprep.execution.side_file_lists import first_changed
from wdsprep.execution.tasks import Runner, discard_work
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import Inputs
from wdsprep.sources.objects.copies import RowCopies
from wdsprep.sources.render.named_files import folder_of
from wdsprep.sources.user_functions import function_identity
from wdsprep.stages.run import rows_checksums
from wdsprep.storage.folder import Folder
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import finish_replacement


def work_name(fingerprint: str, recipe: Recipe, inputs: Mapping[str, Inputs]) -> str:
    """What unfinished work is filed under. Side files are known by their paths, so where those start counts too."""
    functions = {f"sources.{name}.map": source.map.fn for name, source in recipe.sources.items() if source.map}
    maps = [[str(function), function_identity(function, setting)] for setting, function in functions.items()]
    files = [file for found in inputs.values() for file in found.files] if recipe.blob_templates else []
    folders = sorted({redact(folder_of(file)).partition("?")[0] for file in files})
    # A map's module and the files that it opens may be found from the working folder.
    return json_checksum([fingerprint, maps, folders, os.getcwd() if recipe.has_maps else None])


def copy_as_far_as_before(copies: RowCopies, output: Folder) -> None:
    """Under a limit, a finished dataset's fingerprint is of the rows that its write had to copy."""
    with contextlib.suppress(NotFoundError, DamagedError):
        earlier = read_manifest(output).inputs
        for name in copies.keys() & earlier.keys():
            copies[name].extend_to(earlier[name].get("files", 0))


def discard_stale_work(job: Job, inputs: Mapping[str, Inputs]) -> None:
    if changed := first_changed(job.scratch, job.recipe, inputs):
        note(f"Starting anew, since {changed} has changed.")
        discard_work(job.scratch)


def finished_dataset(job: Job, engine: Engine, inputs: Mapping[str, Inputs], overwrite: bool) -> Manifest | None:
    """The manifest, if the output holds the very dataset that this write would make. Another one is an error."""
    replacement = finish_replacement(job.output)
    if (
        replacement
        and replacement.fingerprint == job.fingerprint
        and not _changed_source(job, engine, inputs, replacement)
    ):
        note("Resumed: the new dataset was complete already, and is now in place.")
        return replacement
    if overwrite or not (manifest := OutputFolder(job.output).finished(job.fingerprint)):
        return None
    if name := _changed_source(job, engine, inputs, manifest):
        raise WdsprepError(
            f"{job.output} holds a finished dataset, and sources.{name} now gives other rows, as after a change to a "
            "file that they name, a map function or what that reads. Add --overwrite to replace it, or choose another "
            "output."
        )
    note(f"Nothing to do: {job.output} already holds this dataset, complete.")
    return manifest


def _changed_source(job: Job, engine: Engine, inputs: Mapping[str, Inputs], manifest: Manifest) -> str | None:
    """A map function can depend on anything, so only running it again shows whether it gives the same rows."""
    names = [name for name, described in manifest.inputs.items() if "rows_checksum" in described]
    if not names:
        return None
    note(f"Reading sources.{' and sources.'.join(names)} again, to compare with the finished dataset.")
    discard_work(job.scratch)
    try:
        checksums = rows_checksums(Runner(job, engine), inputs, names)
    finally:  # They hold dropped rows, and may lie in a folder that is about to be shared.
        discard_work(job.scratch)
    return next((name for name in names if checksums[name] != manifest.inputs[name]["rows_checksum"]), None)
