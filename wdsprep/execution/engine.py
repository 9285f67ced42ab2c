"""What runs tasks. An engine only submits them."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, Protocol

# What a task mostly uses. "upload" tasks run two to a core, so that one computes while the other waits.
Need = Literal["cpu", "upload", "device"]
Call = Callable[..., bytes]  # Takes the job and, where it needs one, a device.
GO_ON = "Finished work is kept: run the same command again to go on"


class Engine(Protocol):
    def slots(self, need: Need) -> int:
        """How many such tasks to have under way now."""

    def submit(self, call: Call, need: Need) -> Future[bytes]: ...

    def result(self, future: Future[bytes]) -> bytes: ...

    def close(self) -> None:
        """Stop all tasks at once."""
