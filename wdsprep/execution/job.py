"""Everything that a task needs to know of its write."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.schema import Recipe
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease
from wdsprep.tokenizing.backend import Backend


class HoldsOutput(Protocol):
    """A write or an export."""

    @property
    def output(self) -> Folder: ...

    @property
    def lease(self) -> Lease: ...


class AnyJob(HoldsOutput, Protocol):
    """What engines need of a write, whether from sources or on a base."""

    @property
    def scratch(self) -> Folder: ...

    @property
    def run_id(self) -> str: ...

    @property
    def uses_devices(self) -> bool: ...

    @property
    def user_functions(self) -> list[str]:
        """Those that its tasks run, as in "the map function clean.py:strip"."""

    def for_device(self) -> Self:
        """Without what only other tasks need."""


@dataclass(frozen=True)
class Job:
    """A write from sources."""

    spec: RowSpec
    fingerprint: str
    backend: Backend | None  # None without a tokenizer.
    output: Folder
    scratch: Folder  # Of this fingerprint and attempt alone.
    lease: Lease
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe

    @property
    def uses_devices(self) -> bool:
        return bool(self.recipe.embed)

    @property
    def user_functions(self) -> list[str]:
        return [f"the map function {source.map.fn}" for source in self.recipe.sources.values() if source.map]

    def for_device(self) -> Self:
        return replace(self, backend=None)  # It would build a tokenizer that it never uses.
