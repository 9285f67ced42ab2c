"""The one loop that tries a failed request again. Its callers decide which faults may pass, and word the errors."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
LONGEST_PAUSE_SECONDS = 3600
_RATE_LIMIT_FACTOR = 8


class PassingFault(Exception):
    """A fault that may be gone at the next attempt. `asked_seconds` is the pause that a server has asked for."""

    def __init__(self, problem: str, *, rate_limited: bool = False, asked_seconds: float | None = None) -> None:
        super().__init__(problem)
        self.rate_limited, self.asked_seconds = rate_limited, asked_seconds


class GaveUp(Exception):
    """The last attempt failed too. It has the message and the cause of that attempt's fault."""

    def __init__(self, problem: str, attempts: int) -> None:
        super().__init__(problem)
        self.attempts = attempts


@dataclass(frozen=True)
class Retries:
    attempts: int
    first_pause_seconds: float  # Each later pause is about twice the one before.
    on_pause: Callable[[PassingFault, float], None] | None = None  # Told the fault, and the seconds of the pause.

    def run(self, action: Callable[[], T], cancelled: threading.Event | None = None) -> T:
        """The result of `action`, which is called again while it raises PassingFault. Other errors go through."""
        attempt = 1
        while True:
            try:
                return action()
            except PassingFault as fault:
                seconds = self._pause_after(fault, attempt)
                if seconds is None or not self._pause(fault, seconds, cancelled):
                    raise GaveUp(str(fault), attempt) from fault.__cause__
            attempt += 1

    def _pause_after(self, fault: PassingFault, attempt: int) -> float | None:
        """The seconds until the next attempt, or None if there is to be none."""
        if fault.asked_seconds is not None:
            seconds = max(fault.asked_seconds, self.first_pause_seconds)
        else:
            jitter = random.uniform(0.5, 1)  # So that processes which failed together do not come back together.
            seconds = self.first_pause_seconds * 2 ** (attempt - 1) * jitter
            if fault.rate_limited:
                seconds *= _RATE_LIMIT_FACTOR
        return seconds if attempt < self.attempts and seconds <= LONGEST_PAUSE_SECONDS else None

    def _pause(self, fault: PassingFault, seconds: float, cancelled: threading.Event | None) -> bool:
        """False if it was cancelled."""
        if self.on_pause:
            self.on_pause(fault, seconds)
        if cancelled:
            return not cancelled.wait(seconds)
        time.sleep(seconds)
        return True
