"""Rows of Python's objects in an Arrow file, each as a pickle, so that every value arrives as it was given.

Only files that this very write has stored are read so, and only while their stamps are unchanged.
"""

import io
import pickle
import sys
from dataclasses import replace
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from wdsprep.errors import RecipeError, first_line
from wdsprep.recipe.source import Source
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.user_functions import classes_of

_COLUMN = "pickled row"


class RowPickler(pickle.Pickler):
    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def pickled(self, row: dict[Any, Any]) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.dump(row)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:  # As pandas reads a Parquet list.
            return list, (value.tolist(),)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # Its own pickle has its address, and all of the tensor that it is a view of.
            array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
            return _tensor, (array, value.dtype)
        if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
            return NoneType, ()
        return NotImplemented


def _tensor(array: np.ndarray, dtype: Any) -> Any:
    import torch

    return torch.tensor(array, dtype=dtype)


def pickled_schema(metadata: Any) -> pa.Schema:
    return pa.schema([(_COLUMN, pa.large_binary())], metadata)


def pickled_batch(pickles: list[bytes], schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.array(pickles, pa.large_binary())], schema=schema)


def holds_pickles(schema: pa.Schema) -> bool:
    return schema.equals(pickled_schema(None))


def unpickled(rows: RowBatch, source: Source, setting: str) -> RowBatch:
    assert isinstance(rows.data, dict)
    classes_of_map = classes_of(source.map.fn, f"the map of {setting}") if source.map else {}

    class RowUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            """Imported anew, a class would not be the one that the map compares with."""
            return classes_of_map.get((module, name)) or super().find_class(module, name)

    dicts = []
    for row, data in enumerate(rows.data[_COLUMN].to_pylist()):
        try:
            dicts.append(RowUnpickler(io.BytesIO(data)).load())
        except Exception as error:
            raise RecipeError(
                f"{rows.locate(row)}: a worker cannot load this row ({first_line(error)}). Give plain values, such as "
                "texts, numbers, lists and dicts, or import their classes from a module."
            ) from error
    return replace(rows, data=dicts)
