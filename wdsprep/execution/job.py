"""Everything that a task needs to know of its write."""

from dataclasses import dataclass

from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.schema import Recipe
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease
from wdsprep.tokenizing.backend import Backend


@dataclass(frozen=True)
class Job:
    spec: RowSpec
    fingerprint: str
    backend: Backend | None  # None without a tokenizer.
    output: Folder
    scratch: Folder  # Of this fingerprint and back end alone.
    lease: Lease

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe
