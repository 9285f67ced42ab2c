"""What a write on a base takes over from an earlier one: only what the trial shows to hold."""

import threading
from dataclasses import dataclass

import msgspec
import numpy as np

from train_io.errors import NotFoundError
from train_io.format.manifest import MANIFEST_NAME, Manifest
from train_io.reading.bases import Opened
from train_io.reading.columns import value_at
from train_io.reading.layers import Layer
from train_io.reading.reader import Reader
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.execution.tasks import discard_work
from wdsprep.layers.compute import NewValues
from wdsprep.layers.job import LayerJob
from wdsprep.layers.trial import SEARCHED_ROWS, Trial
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
    return trial.types == earlier.types and all(
        trial.agrees(field, dict(zip(earlier.numbers, earlier.arrays(field), strict=True)))
        for field in trial.repeatable.keys() & earlier.repeatable.keys()
    )


def _gives_the_same(job: LayerJob, trial: Trial, manifest: Manifest) -> bool:
    side_files = [checksum for record in manifest.models.values() for checksum in record.get("side_files", [])]
    if trial.field_types != {field.name: field.dtype for field in manifest.fields} or not _has_files(trial, side_files):
        return False
    stored = _stored_values(job, trial, manifest) if trial.repeatable else {}
    return all(trial.agrees(field, stored[field]) for field in trial.repeatable.keys() & stored.keys())


def _stored_values(job: LayerJob, trial: Trial, manifest: Manifest) -> NewValues:
    """Of those of the trial's rows that were kept, by their numbers in the base."""
    layer, cancelled = Layer(Opened(job.output, manifest), trial.split, ()), threading.Event()
    first_rows = np.arange(min(len(layer), SEARCHED_ROWS[-1]))
    numbers = layer.base_rows(first_rows, cancelled) if len(layer) else first_rows
    if not (is_tried := np.isin(numbers, trial.numbers)).any():
        return {}
    columns = Reader([_Alone(manifest, [layer])], layer.codec.stored).read(first_rows[is_tried], cancelled)
    return {
        field: {number: value_at(columns[field], row) for row, number in enumerate(numbers[is_tried].tolist())}
        for field in layer.codec.stored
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
