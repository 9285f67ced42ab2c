"""The trial: a few rows through every entry of `embed`, in each run and before any long work.

It finds the new fields and their sizes, which files decide a function's outputs, and whether a row's output depends
on the rest of its batch.
"""

import copy
import functools
import hashlib
import os
import pickle
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from train_io.fields.sequences import token_fields_of
from train_io.format.bfloat16 import numpy_type, without_bfloat16
from train_io.format.checksums import FileHasher
from train_io.format.layout import NPY_HEADER, member_size
from train_io.format.members import array_in, npy_file
from wdsprep.console import drops_text
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.tasks import AnyRunner
from wdsprep.layers.base import RowNames
from wdsprep.layers.choose import choose_rows
from wdsprep.layers.computation import Batch, Computation
from wdsprep.layers.compute import (
    NewValues,
    Prepared,
    Types,
    compute_rows,
    field_types,
    late_values,
    prepare_rows,
    read_piece,
)
from wdsprep.layers.drops import Counts
from wdsprep.layers.job import LayerJob, LayerSpec
from wdsprep.layers.outputs import Outputs, run_batch
from wdsprep.layers.paths import field_names
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.values import RESERVED_FIELDS
from wdsprep.sources import side_files

TRIAL_ROWS = 8
MOST_TRIED_ROWS = 4096  # Where the first ones are all dropped.
_TOLERANCE = 0.05  # Of an output's length. Another device or batch changes half precision by about a fifth of that.


class Trial(msgspec.Struct):
    types: Types = {}
    input_bytes: int = 0  # Of a row, once it is prepared.
    sample_bytes: int = 0  # Of a row in the new tars.
    side_files: list[str] = []  # The checksums of their contents.
    split: str = ""
    numbers: list[int] = []  # Of its rows in the base.
    repeatable: dict[str, list[bytes]] = {}  # For each field that is not random: a .npy file for each of those rows.

    @property
    def field_types(self) -> dict[str, str]:
        return field_types(self.types)

    def arrays(self, field: str) -> list[np.ndarray]:
        return [array_in(npy, numpy_type(self.field_types[field])) for npy in self.repeatable[field]]


def run_trial(runner: AnyRunner, spec: LayerSpec) -> Trial:
    """It is empty where there is nothing to compute."""
    if not spec.computations:
        return Trial()
    for dataset in spec.base.filled:
        chosen = (each.rows.numbers() for each in choose_rows(runner, spec, dataset.split) if each.rows)
        if (numbers := next(chosen, None)) is not None:
            call = functools.partial(_try_on_device, dataset.split, numbers[:MOST_TRIED_ROWS])
            return msgspec.msgpack.decode(runner.ask(call, "device"), type=Trial)
    return Trial()


def _try_on_device(split: str, numbers: np.ndarray, job: LayerJob, device: str) -> bytes:
    side_files.take_noted()
    prepared, types = _first_usable_rows(job.spec, split, numbers), Types()
    rows, input_bytes = prepared.drops.kept_rows, len(pickle.dumps(prepared))
    with side_files.watching():
        values = compute_rows(job.spec, copy.deepcopy(prepared), device, types)
        _require_free_names(job.spec, types)
        late_values(job.spec, prepared, values)
        repeatable = [
            field
            for computation in job.spec.computations
            for field in _check_rows_alone(job.spec, computation, prepared, values, device)
        ]
    sizes = [member_size(NPY_HEADER + array.nbytes) for arrays in values.values() for array in arrays.values()]
    trial = Trial(
        types=types,
        input_bytes=input_bytes // len(rows),
        sample_bytes=sum(sizes) // len(rows),
        side_files=_checksums(side_files.take_noted()) if job.user_functions else [],
        split=split,
        numbers=prepared.drops.names.numbers[rows].tolist(),
        repeatable={field: [npy_file(values[field][row]) for row in rows] for field in repeatable},
    )
    return msgspec.msgpack.encode(trial)


def _first_usable_rows(spec: LayerSpec, split: str, numbers: np.ndarray) -> Prepared:
    counts = Counts()
    for first in range(0, len(numbers), TRIAL_ROWS):
        rows = read_piece(spec, split, numbers[first : first + TRIAL_ROWS])
        with side_files.watching():
            prepared = prepare_rows(spec, rows)
        if prepared.drops.kept.any():
            return prepared
        counts.add(prepared.drops.counts)
    example = "".join(f" The first bad row is {row}." for row in counts.tally.bad_rows[:1])
    raise WdsprepError(
        f"embed can use none of the first {len(numbers):,} rows of the split {split} of {spec.base.store}: "
        f"{drops_text(counts.tally.dropped)}.{example} Check its inputs, or leave those rows out with filter.where."
    )


def _require_free_names(spec: LayerSpec, types: Types) -> None:
    taken = {*RESERVED_FIELDS, "labels"}
    for dataset in spec.base.datasets.values():
        members = dataset.manifest.tars(dataset.split).members
        taken.update(
            field_names(dataset), token_fields_of(dataset.codec), (each.removesuffix(".npy") for each in members)
        )
    for name, fields in types.items():
        if clash := taken.intersection(fields):
            raise RecipeError(f"embed.{name} gives the field {clash.pop()}, and that name is taken. Choose another.")
        taken.update(fields)


def _check_rows_alone(
    spec: LayerSpec, computation: Computation, prepared: Prepared, values: NewValues, device: str
) -> list[str]:
    """Stop if a row gets other values alone than in its batch. Returns the entry's fields that are not random."""
    names, batch = prepared.drops.names, max(prepared.batches[computation.name], key=lambda each: len(each.rows))
    alone = [_run_alone(computation, batch, position, device, names) for position in range(len(batch.rows))]
    again = _run_alone(computation, batch, 0, device, names)
    repeatable = [field for field in again if np.array_equal(again[field][0], alone[0][field][0])]
    for field in again:
        ones, together = [each[field][0] for each in alone], [values[field][row] for row in batch.rows]
        if problem := _batch_effect(field, ones, together, field in repeatable):
            row, text = problem
            stop_unless_allowed(spec.recipe.allow, ("batch_effects", f"{names[batch.rows[row]]}: {text}"))
    return repeatable


def _run_alone(computation: Computation, batch: Batch, position: int, device: str, names: RowNames) -> Outputs:
    values = copy.deepcopy(computation.one_row(batch.values, position))  # The function may change it.
    return run_batch(computation, Batch([batch.rows[position]], values), device, names)


def _batch_effect(
    field: str, alone: list[np.ndarray], together: list[np.ndarray], is_repeatable: bool
) -> tuple[int, str] | None:
    """The first row that shows one, and the message."""
    for row, (one, other) in enumerate(zip(alone, together, strict=True)):
        if one.shape != other.shape:
            return row, (
                f"{field} has the shape {one.shape} alone, and {other.shape} in a batch, so padding would be stored. "
                "Return a list with each row's own part, or pad to a fixed length."
            )
    if is_repeatable and not are_close(alone, together):
        row = next(row for row in range(len(alone)) if not are_close([alone[row]], [together[row]]))
        return row, f"{field} has other values alone than in a batch. Mask any padding, and call the model's eval()."
    return None


def are_close(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    """Whether some rows' outputs differ by no more than rounding explains. Near ties can swap the ids of a top k."""
    first, second = (list(map(without_bfloat16, arrays)) for arrays in (first, second))
    if [(each.shape, each.dtype) for each in first] != [(each.shape, each.dtype) for each in second]:
        return False
    if first[0].dtype.kind in "biu":
        found = sum(np.isin(one, other).sum() for one, other in zip(first, second, strict=True))
        return bool(2 * found >= sum(each.size for each in first))
    ones, others = (np.concatenate([each.ravel() for each in arrays], dtype=float) for arrays in (first, second))
    return bool(np.linalg.norm(ones - others) <= _TOLERANCE * np.linalg.norm(ones))


def _checksums(paths: Iterable[str]) -> list[str]:
    """By content alone, since a job that is started again often has its files elsewhere."""
    checksums = set()
    for path in paths:
        if os.path.isfile(path) and os.path.getsize(path):
            with open(path, "rb") as file:
                checksums.add(hashlib.file_digest(file, FileHasher).hexdigest())
    return sorted(checksums)
