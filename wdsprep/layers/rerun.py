"""What a write on a base takes over from an earlier one: only what the trial shows to hold."""

import threading
from dataclasses import dataclass

import msgspec
import numpy as np

from train_io.errors import NotFoundError
from train_io.format.manifest import MANIFEST_NAME, Manifest
from train_io.reading.bases import Opened
from train_io.reading.layers import Layer
from train_io.reading.reader import Reader
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.execution.tasks import discard_work
from wdsprep.layers.job import LayerJob
from wdsprep.layers.trial import Trial, are_close
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import finish_replacement

_TRIAL_NAME = "trial"  # In scratch: that of the run which began the work there.


def finished_layer(job: LayerJob, trial: Trial, overwrite: bool) -> Manifest | None:
    """The manifest, if the output holds the very dataset that this write would make. Another one is an error."""
    replacement = finish_replacement(job.output)
    if replacement and replacement.fingerprint == job.fingerprint and _gives_the_same(job, trial, replacement):
        note("Resumed: the new dataset was complete already, and is now in place.")
        return _pointing_to_base(job, replacement)
    if overwrite or not (manifest := OutputFolder(job.output).finished(job.fingerprint)):
        return None
    if not _gives_the_same(job, trial, manifest):
        raise WdsprepError(
            f"{job.output} holds a finished dataset, and since then a function under embed has changed, or something "
            "that it imports, loads or reads. Add --overwrite to replace it, or choose another output."
        )
    if manifest.base and manifest.base.folder == job.pointer:
        note(f"Nothing to do: {job.output} already holds this dataset, complete.")
    return _pointing_to_base(job, manifest)


def discard_stale_work(job: LayerJob, trial: Trial) -> None:
    try:
        earlier = msgspec.msgpack.decode(job.scratch.read(_TRIAL_NAME), type=Trial)
    except (NotFoundError, ValueError):
        earlier = None
    if earlier and _has_files(trial, earlier.side_files) and _has_values(trial, earlier):
        return
    if earlier:
        note("Starting anew, since a function under embed has changed, or something that it imports, loads or reads.")
    if trial.types:
        discard_work(job.scratch)
        job.scratch.write(_TRIAL_NAME, msgspec.msgpack.encode(trial))


def _has_files(trial: Trial, earlier: list[str]) -> bool:
    """A later run may also read what the first one has left in a cache."""
    return set(earlier) <= set(trial.side_files)


def _has_values(trial: Trial, earlier: Trial) -> bool:
    """They also show a change in the environment, or in a model on the Hub."""
    if (trial.types, trial.numbers) != (earlier.types, earlier.numbers):
        return False
    fields = trial.repeatable.keys() & earlier.repeatable.keys()
    return all(are_close(trial.arrays(field), earlier.arrays(field)) for field in fields)


def _gives_the_same(job: LayerJob, trial: Trial, manifest: Manifest) -> bool:
    side_files = [checksum for record in manifest.models.values() for checksum in record.get("side_files", [])]
    if trial.field_types != {field.name: field.dtype for field in manifest.fields} or not _has_files(trial, side_files):
        return False
    stored = _stored_rows(job, trial, manifest) if trial.repeatable else {}
    return not stored or all(
        are_close([trial.arrays(field)[position] for position in stored], [row[field] for row in stored.values()])
        for field in trial.repeatable
    )


def _stored_rows(job: LayerJob, trial: Trial, manifest: Manifest) -> dict[int, dict[str, np.ndarray]]:
    """The new fields of those of the trial's rows that were kept, by their position among them."""
    layer = Layer(Opened(job.output, manifest), trial.split, ())
    if not len(layer):
        return {}
    first_rows = np.arange(min(len(layer), len(trial.numbers)))
    columns = Reader([_Alone(manifest, [layer])], layer.codec.stored).read(first_rows, threading.Event())
    return {
        trial.numbers.index(number): layer.codec.stored_row(columns, row)
        for row, number in enumerate(layer.base_rows(first_rows, threading.Event()).tolist())
        if number in trial.numbers
    }


@dataclass
class _Alone:
    """A layer without its base, which may not be where its manifest says."""

    manifest: Manifest
    layers: list[Layer]


def _pointing_to_base(job: LayerJob, manifest: Manifest) -> Manifest:
    assert manifest.base is not None
    if manifest.base.folder != job.pointer:
        manifest.base.folder = job.pointer
        job.output.publish(MANIFEST_NAME, [manifest.to_bytes()])
        job.output.sync()
        note(f"The base has moved, and {job.output} now finds it at {job.spec.base.store}. Nothing else was written.")
    return manifest
