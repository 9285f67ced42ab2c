"""What an entry of `embed` answers, whether it names one of our models or the user's function."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from train_io.reading.layers import Wanted
from wdsprep.layers.base import BaseRows
from wdsprep.layers.drops import Drops


class Batch(NamedTuple):
    rows: list[int]  # Among those that were read together.
    values: Any  # What `run` takes.


class Computation(ABC):
    """A worker calls `inputs` and then `batches`. A device's process calls `run`."""

    name: str
    runs_user_code = False  # Then only running it shows what it does.
    batch_size = 1  # Rows are best given to it in multiples of this.

    @property
    def setting(self) -> str:
        return f"embed.{self.name}"

    def code_files(self) -> list[str]:
        """The files that the recipe names for it, once it has run."""
        return []

    @property
    @abstractmethod
    def fingerprints(self) -> list[Any]:
        """Of what decides its values beside the recipe, as far as that is known before it has run."""

    @abstractmethod
    def record(self, side_files: list[str]) -> dict[str, Any]:
        """What the manifest says of it. `side_files` are the checksums of those that the trial has found."""

    @abstractmethod
    def columns(self, split: str) -> Wanted:
        """What it reads of the base."""

    @abstractmethod
    def inputs(self, rows: BaseRows, drops: Drops) -> Mapping[int, Any]:
        """The input of each row that is still kept. It drops those that can have none."""

    @abstractmethod
    def batches(self, split: str, inputs: Mapping[int, Any], drops: Drops) -> list[Batch]:
        """For the rows that no entry has dropped."""

    @abstractmethod
    def run(self, values: Any, device: str) -> Any:
        """A batch's outputs, with arrays in place of tensors. outputs.py says what they may be."""

    @abstractmethod
    def one_row(self, values: Any, row: int) -> Any:
        """A batch of that row alone."""
