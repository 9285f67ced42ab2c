"""The user's `fn` on a base. It gets batches as a Loader gives them, each of rows that need no padding."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from train_io.batching.devices import to_device
from train_io.batching.transforming import TransformSamples, stack_samples
from train_io.dataset import Dataset
from train_io.fields.attention import require_packed_answers_apart
from train_io.fields.selection import Fields
from train_io.format.bfloat16 import BFLOAT16
from train_io.format.checksums import json_checksum
from train_io.reading.columns import Rows, objects, take_rows
from train_io.reading.layers import Wanted
from wdsprep.errors import RecipeError
from wdsprep.execution.models import in_model_thread
from wdsprep.layers.base import Base, BaseRows
from wdsprep.layers.computation import Batch, Computation
from wdsprep.layers.drops import Drops
from wdsprep.recipe.layer import EmbedFunction
from wdsprep.recipe.objects import PickledFunction, function_name
from wdsprep.recipe.public import public_path
from wdsprep.sources import side_files
from wdsprep.sources.user_functions import describe_error, function_identity, load_function

_FAULT = "__fault__"  # In place of a row's sample, where sample_transform has failed.
_loaded: dict[tuple[str, str], Callable[..., Any]] = {}  # By an entry's name and the device.
_loaded_for_run = ""  # Ray may keep a process from one write to the next.


class Function(Computation):
    runs_user_code = True

    def __init__(self, name: str, settings: EmbedFunction, base: Base, seed: int, run_id: str) -> None:
        self.name, self.batch_size = name, settings.batch_size
        self._settings, self._seed, self._run_id = settings, seed, run_id
        self._files: dict[str, str] = {}  # Of the functions that this process has loaded, by their keys.
        functions = {"fn": settings.fn, "sample_transform": settings.sample_transform}
        self._identities = [
            each and function_identity(each, f"{self.setting}.{key}") for key, each in functions.items()
        ]
        self._fields = {dataset.split: self._fields_of(dataset) for dataset in base.filled}

    def _fields_of(self, dataset: Dataset) -> Fields:
        settings, place = self._settings, str(dataset.store)
        try:
            fields = Fields(
                dataset.codec,
                settings.inputs,
                place,
                attend_across=settings.attend_across,
                pads_ragged_rows=False,
                argument="inputs",
            )
            if not settings.attend_across:  # A Loader asks for that only with labels, which a teacher does not take.
                require_packed_answers_apart(dataset.codec, fields.names, place, "inputs", needs_positions=True)
        except ValueError as error:
            raise RecipeError(f"{self.setting}: {error}") from None
        return fields

    def code_files(self) -> list[str]:
        return [self._files[key] for key in sorted(self._files)]

    @property
    def fingerprints(self) -> list[Any]:
        return self._identities

    def record(self, side_files: list[str]) -> dict[str, Any]:
        settings = self._settings.model_dump(mode="json", include={"args", "inputs"})
        fingerprint = json_checksum([self.fingerprints, settings, side_files])
        described = {"model": public_path(str(self._settings.fn)), "kind": "function"}
        return described | {"fingerprint": fingerprint, "side_files": side_files}

    def columns(self, split: str) -> Wanted:
        return self._fields[split].columns

    def inputs(self, rows: BaseRows, drops: Drops) -> Mapping[int, Any]:
        if not (kept := drops.kept_rows):
            return {}
        transforming = TransformSamples(self._transform(), self._fields[rows.names.split], self._seed, False)
        [chunk] = transforming([Rows(take_rows(rows.columns, np.array(kept)), 0, np.array([len(kept)]))])
        samples = dict(zip(kept, chunk.columns["samples"], strict=True))
        for row, sample in samples.items():
            if _FAULT in sample:
                drops.reject(row, f"{self.setting}.sample_transform {sample[_FAULT]}")
            elif self._settings.inputs and not self._settings.sample_transform:
                for name in (name for name, value in sample.items() if value is None):
                    drops.reject(row, f"it has no member {name}, which is among the inputs of {self.setting}")
        return samples

    def _transform(self) -> Callable[[dict[str, Any]], Mapping[str, Any]]:
        if self._settings.sample_transform is None:
            return dict
        function = self._load(self._settings.sample_transform, "sample_transform", "row", {})

        def transform(row: dict[str, Any]) -> Mapping[str, Any]:
            try:
                sample = function(row)
            except (Exception, SystemExit) as error:
                return {_FAULT: f"raised {describe_error(error)}"}
            return sample if isinstance(sample, Mapping) else {_FAULT: f"returned {type(sample).__name__}, not a dict"}

        return transform

    def batches(self, split: str, inputs: Mapping[int, Any], drops: Drops) -> list[Batch]:
        """Padding would end up in an output for each token, and could change any other."""
        alike: dict[Any, list[int]] = {}
        for row, sample in inputs.items():
            shapes = frozenset((name, getattr(value, "shape", None)) for name, value in sample.items())
            alike.setdefault(shapes, []).append(row)
        size = self.batch_size
        groups = [rows[first : first + size] for rows in alike.values() for first in range(0, len(rows), size)]
        samples = objects([inputs[row] for rows in groups for row in rows])
        stacked = stack_samples(self._fields[split], Rows({"samples": samples}, 0, np.array(list(map(len, groups)))))
        return list(map(Batch, groups, stacked))

    def run(self, values: dict[str, Any], device: str) -> Any:
        outputs, copied = in_model_thread(self._start, values, torch.device("cuda:0" if device == "cuda" else device))
        if copied is not None:  # Out of turn, so that another thread's batch keeps the GPU busy.
            copied.synchronize()
        return _with_each_tensor(_as_array, outputs)

    @torch.no_grad()
    def _start(self, values: dict[str, Any], device: torch.device) -> tuple[Any, torch.cuda.Event | None]:
        """The outputs on the host; and on CUDA, the event at which they will have arrived."""
        is_cuda = device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(device)
        outputs = self._function_for(device)(to_device(values, device))
        # Copied on a CPU too, as the function may fill the same memory again.
        outputs = _with_each_tensor(lambda each: each.detach().to("cpu", non_blocking=is_cuda, copy=True), outputs)
        return outputs, torch.cuda.current_stream().record_event() if is_cuda else None

    def _function_for(self, device: torch.device) -> Callable[..., Any]:
        global _loaded_for_run
        if _loaded_for_run != self._run_id:
            _loaded_for_run = self._run_id
            _loaded.clear()
        if (self.name, str(device)) not in _loaded:
            _loaded[self.name, str(device)] = self._made_for(device)
        return _loaded[self.name, str(device)]

    def _made_for(self, device: torch.device) -> Callable[..., Any]:
        name = function_name(self._settings.fn)
        make = self._load(self._settings.fn, "fn", "device", self._settings.args)
        form = f"It is called once, as {name}(device, **args), and must return the function that takes a batch."
        try:
            function = make(device, **self._settings.args)
        except (Exception, SystemExit) as error:
            advice = f" {form}" if isinstance(error, TypeError) else ""  # As where it takes the device for a batch.
            raise RecipeError(f"{self.setting}.fn: {name} raised {describe_error(error)}.{advice}") from error
        if not callable(function):
            raise RecipeError(f"{self.setting}.fn: {name} returned {type(function).__name__}. {form}")
        return function

    def _load(
        self, spec: str | PickledFunction, key: str, parameter: str, args: Mapping[str, Any]
    ) -> Callable[..., Any]:
        function, path = load_function(spec, f"{self.setting}.{key}", parameter, args)
        if path:  # Also where it is part of a library.
            side_files.note_local(path)
            self._files[key] = path
        return function

    def one_row(self, values: dict[str, Any], row: int) -> dict[str, Any]:
        per_row = (torch.Tensor, list)
        return {name: value[row : row + 1] if isinstance(value, per_row) else value for name, value in values.items()}


def _with_each_tensor(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, Mapping):
        return {name: _with_each_tensor(convert, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_each_tensor(convert, each) for each in value]
    return value.astype(value.dtype.newbyteorder("=")) if isinstance(value, np.ndarray) else value


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
