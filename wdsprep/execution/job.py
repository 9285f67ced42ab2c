"""Everything that a task needs to know of its write."""

import uuid
from dataclasses import dataclass, field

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
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe
