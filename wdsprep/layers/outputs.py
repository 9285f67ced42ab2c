"""Running a batch, and checking what comes back: an array with a row for each row, a list of them, or a dict of those.

Every error names a row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from train_io.format.bfloat16 import numpy_type, type_name, without_bfloat16
from train_io.format.manifest import ARRAY_TYPES, MAX_AXES
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.layers.base import RowNames
from wdsprep.layers.computation import Batch, Computation
from wdsprep.recipe.values import field_name
from wdsprep.sources.user_functions import describe_error

MAX_VALUE_BYTES = 1 << 30
Outputs = dict[str, list[np.ndarray]]  # By the name of their field, an array for each row.
_FORM = "Return a tensor or an array with a row for each input row, a list of them, or a dict of those."


def run_batch(computation: Computation, batch: Batch, device: str, names: RowNames) -> Outputs:
    try:
        returned = computation.run(batch.values, device)
    except RecipeError:
        raise
    except (Exception, SystemExit) as error:
        raise _located(computation, batch, device, names, error) from error
    named = {computation.name: returned}
    if isinstance(returned, Mapping) and returned:
        named = {_name_of(computation, key): value for key, value in returned.items()}
    return {field: _rows_of(value, field, batch.rows, names) for field, value in named.items()}


def require_types(outputs: Outputs, types: Mapping[str, str], rows: Sequence[int], names: RowNames) -> None:
    """`types` are those of the first row that was computed."""
    if outputs.keys() != types.keys():
        raise WdsprepError(
            f"{names[rows[0]]} gets the fields {', '.join(outputs)}, and the first row got {', '.join(types)}. "
            "Return the same keys for every batch."
        )
    for field, arrays in outputs.items():
        expected = numpy_type(types[field])
        for row, array in zip(rows, arrays, strict=True):
            if array.dtype != expected:
                raise WdsprepError(
                    f"{names[row]} gets {field} as {type_name(array.dtype)}, and the first row got {types[field]}. "
                    "Convert it to one type."
                )


def _located(
    computation: Computation, batch: Batch, device: str, names: RowNames, error: BaseException
) -> WdsprepError:
    """The batch's rows are tried one at a time, to find the one that fails."""

    def failed(error: BaseException) -> str:
        problem = str(error) if isinstance(error, WdsprepError) else describe_error(error)
        return f"{computation.setting} failed: {problem.rstrip('.')}"

    for position, row in enumerate(batch.rows):
        try:
            computation.run(computation.one_row(batch.values, position), device)
        except (Exception, SystemExit) as own:
            return WdsprepError(f"{names[row]}: {failed(own)}. Mend that, or leave the row out with filter.where.")
    return WdsprepError(
        f"in a batch of {len(batch.rows):,} rows from {names[batch.rows[0]]} on, {failed(error)}. Each row alone "
        "works, so if memory ran out, lower batch_size."
    )


def _name_of(computation: Computation, key: Any) -> str:
    try:
        return field_name(f"{computation.name}_{key}")
    except ValueError as error:
        raise RecipeError(
            f"{computation.setting} returned the key {key!r}, for the field {computation.name}_{key}, but {error}."
        ) from None


def _rows_of(value: Any, field: str, rows: Sequence[int], names: RowNames) -> list[np.ndarray]:
    place = f"the batch of {len(rows):,} from {names[rows[0]]} on" if len(rows) > 1 else names[rows[0]]
    if not isinstance(value, np.ndarray | list):  # A tuple, as topk gives, could pass for two rows.
        raise WdsprepError(f"{place} gets a {type(value).__name__} as {field}. {_FORM}")
    if (count := len(value) if isinstance(value, list) or value.ndim else 0) != len(rows):
        raise WdsprepError(f"{place} gets {count:,} rows of {field}, and not {len(rows):,}. {_FORM}")
    if isinstance(value, np.ndarray) and not _fault_in(value, leading_axes=1):
        return [value[row, ...] for row in range(count)]
    arrays = []
    for row, each in zip(rows, value, strict=True):
        try:
            arrays.append(np.asarray(each))
        except ValueError:
            raise WdsprepError(f"{names[row]} gets lists of different lengths as {field}. {_FORM}") from None
        if fault := _fault_in(arrays[-1], leading_axes=0):
            raise WdsprepError(f"{names[row]} gets {field} with {fault}.")
    return arrays


def _fault_in(array: np.ndarray, leading_axes: int) -> str | None:
    if (name := type_name(array.dtype)) not in ARRAY_TYPES and name != "bfloat16":
        return f"the type {array.dtype}. Return one of {', '.join(sorted(ARRAY_TYPES))} and bfloat16"
    if array.ndim - leading_axes > MAX_AXES or array.nbytes > MAX_VALUE_BYTES:
        return f"the shape {array.shape}. A row may have {MAX_AXES} axes, and {MAX_VALUE_BYTES:,} bytes"
    numbers = without_bfloat16(array)
    if not (is_finite := np.isfinite(numbers)).all():
        return f"the value {numbers[~is_finite].flat[0]}. If {name} is too narrow for it, use a wider type"
    return None
