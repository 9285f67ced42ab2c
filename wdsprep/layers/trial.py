"""The trial: a few rows through every entry of `embed`, in each run and before any long work.

It finds the new fields and their sizes, which files decide a function's outputs, and whether a row's output depends
on the rest of its batch.
"""

import copy
import functools
import pickle
from collections.abc import Mapping

import msgspec
import numpy as np

from train_io.fields.sequences import token_fields_of
from train_io.format.bfloat16 import numpy_type
from train_io.format.checksums import json_checksum
from train_io.format.layout import NPY_HEADER, member_size
from train_io.format.members import array_in, npy_file
from wdsprep.console import drops_text
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.tasks import AnyRunner
from wdsprep.layers.base import RowNames
from wdsprep.layers.choose import choose_rows
from wdsprep.layers.comparing import FLOAT32_NOISE, depends_on_batch, difference, is_whole, resolution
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
from wdsprep.layers.function_files import checksums_of, content_checksum
from wdsprep.layers.job import LayerJob, LayerSpec
from wdsprep.layers.outputs import Outputs, run_batch
from wdsprep.layers.paths import field_names
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.values import RESERVED_FIELDS
from wdsprep.sources import side_files

TRIAL_ROWS = 8
SEARCHED_ROWS = (TRIAL_ROWS, 64, 512)  # One after another, until some of them can be used, and share a batch.
_LEAST_BATCH = 4
_NOISE_MARGIN = 4


class Repeatable(msgspec.Struct):
    """A field of a function that is not random."""

    members: list[bytes]  # A .npy file for each of the trial's rows.
    tolerance: float  # By how much another run may differ, from what another batch does.


class Trial(msgspec.Struct):
    types: Types = {}
    input_bytes: int = 0  # Of a row, once it is prepared.
    sample_bytes: int = 0  # Of a row in the new tars.
    side_files: list[str] = []  # The checksums of their contents.
    split: str = ""
    numbers: list[int] = []  # Of its rows in the base.
    repeatable: dict[str, Repeatable] = {}
    random_fields: list[str] = []

    @property
    def field_types(self) -> dict[str, str]:
        return field_types(self.types)

    def arrays(self, field: str) -> list[np.ndarray]:
        return [array_in(npy, numpy_type(self.field_types[field])) for npy in self.repeatable[field].members]

    def agrees(self, field: str, earlier: Mapping[int, np.ndarray]) -> bool:
        """With what an earlier run got for some of its rows, by their numbers in the base."""
        own = dict(zip(self.numbers, self.arrays(field), strict=True))
        shared = [number for number in own if number in earlier]
        changed = difference([own[n] for n in shared], [earlier[n] for n in shared]) if shared else 0
        return changed <= self.repeatable[field].tolerance


def run_trial(runner: AnyRunner, spec: LayerSpec) -> Trial:
    """It is empty where there is nothing to compute."""
    if not spec.computations:
        return Trial()
    for dataset in spec.base.filled:
        chosen = (each.rows.numbers() for each in choose_rows(runner, spec, dataset.split) if each.rows)
        if (numbers := next(chosen, None)) is not None:
            call = functools.partial(_try_on_device, dataset.split, numbers[: SEARCHED_ROWS[-1]])
            return msgspec.msgpack.decode(runner.ask(call, "device"), type=Trial)
    return Trial()


def _try_on_device(split: str, numbers: np.ndarray, job: LayerJob, device: str) -> bytes:
    side_files.take_noted()
    spec, types = job.spec, Types()
    prepared = _prepare(spec, split, _rows_to_try(spec, split, numbers))
    rows, noises = prepared.drops.kept_rows, dict[str, float | None]()
    functions = [computation for computation in spec.computations if computation.runs_user_code]
    with side_files.watching():
        values = compute_rows(spec, copy.deepcopy(prepared), device, types)
        _require_free_names(spec, types)
        late_values(spec, prepared, values)
        for function in functions:
            noises |= _check_rows_alone(spec, function, prepared, values, device)
    sizes = [member_size(NPY_HEADER + array.nbytes) for arrays in values.values() for array in arrays.values()]
    trial = Trial(
        types=types,
        input_bytes=len(pickle.dumps(prepared)) // len(rows),
        sample_bytes=sum(sizes) // len(rows),
        split=split,
        numbers=prepared.drops.names.numbers[rows].tolist(),
        random_fields=[field for field, noise in noises.items() if noise is None],
    )
    for field, noise in noises.items():
        if noise is not None:
            arrays = [values[field][row] for row in rows]
            trial.repeatable[field] = Repeatable(
                list(map(npy_file, arrays)), _NOISE_MARGIN * noise + resolution(arrays)
            )
    if functions:  # One more checksum says which of the files the recipe names.
        named = json_checksum([list(map(content_checksum, function.code_files())) for function in functions])
        trial.side_files = sorted({named, *checksums_of(side_files.take_noted())})
    return msgspec.msgpack.encode(trial)


def _prepare(spec: LayerSpec, split: str, numbers: np.ndarray) -> Prepared:
    rows = read_piece(spec, split, numbers)
    with side_files.watching():
        return prepare_rows(spec, rows)


def _rows_to_try(spec: LayerSpec, split: str, numbers: np.ndarray) -> np.ndarray:
    """Some of each entry's largest batch."""
    for count in SEARCHED_ROWS:
        prepared = _prepare(spec, split, numbers[:count])
        largest = {
            each: max((batch.rows for batch in prepared.batches[each.name]), key=len, default=[])
            for each in spec.computations
        }
        if all(len(rows) >= min(_LEAST_BATCH, each.batch_size) for each, rows in largest.items()):
            break
    if prepared.drops.kept.any():
        return numbers[sorted({row for rows in largest.values() for row in rows[:TRIAL_ROWS]})]
    tally = prepared.drops.counts.tally
    example = "".join(f" The first bad row is {row}." for row in tally.bad_rows[:1])
    raise WdsprepError(
        f"embed can use none of the first {len(numbers):,} rows of the split {split} of {spec.base.store}: "
        f"{drops_text(tally.dropped)}.{example} Check its inputs, or leave those rows out with filter.where."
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
    spec: LayerSpec, function: Computation, prepared: Prepared, values: NewValues, device: str
) -> dict[str, float | None]:
    """Stop if a row gets other values alone than in its batch. Returns by how much, or None for a random field."""
    names, batch = prepared.drops.names, max(prepared.batches[function.name], key=lambda each: len(each.rows))
    runs = [_run_alone(function, batch, position, device, names) for position in range(len(batch.rows))]
    again = _run_alone(function, batch, 0, device, names)
    alone = {field: [run[field][0] for run in runs] for field in again}
    together = {field: [values[field][row] for row in batch.rows] for field in again}
    noises = {
        field: difference(alone[field], together[field])
        for field in again
        if difference(again[field], alone[field][:1]) <= resolution(again[field])
    }
    # In half precision, near ties reorder many of the ids of a top k.
    is_noisy = any(noise > FLOAT32_NOISE for field, noise in noises.items() if not is_whole(alone[field]))
    for field in again:
        has_exact_values = field in noises and not (is_noisy and is_whole(alone[field]))
        if effect := _batch_effect(field, alone[field], together[field], has_exact_values):
            row, problem = effect
            stop_unless_allowed(spec.recipe.allow, ("batch_effects", f"{names[batch.rows[row]]}: {problem}"))
    return {field: noises.get(field) for field in again}


def _run_alone(computation: Computation, batch: Batch, position: int, device: str, names: RowNames) -> Outputs:
    values = copy.deepcopy(computation.one_row(batch.values, position))  # The function may change it.
    return run_batch(computation, Batch([batch.rows[position]], values), device, names)


def _batch_effect(
    field: str, alone: list[np.ndarray], together: list[np.ndarray], has_exact_values: bool
) -> tuple[int, str] | None:
    """The first row that shows one, and the message."""
    for row, (one, other) in enumerate(zip(alone, together, strict=True)):
        if one.shape != other.shape:
            return row, (
                f"{field} has the shape {one.shape} alone, and {other.shape} in a batch, so padding would be stored. "
                "Return a list with each row's own part, or pad to a fixed length."
            )
    if has_exact_values and depends_on_batch(alone, together):
        row = next(row for row in range(len(alone)) if difference([alone[row]], [together[row]]) > 0)
        return row, f"{field} has other values alone than in a batch. Mask any padding, and call the model's eval()."
    return None
