"""The one loop that tries a failed request again. Its callers decide which faults may pass, and word the errors."""

import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
LONGEST_PAUSE_SECONDS = 30.0
LONGEST_ASKED_SECONDS = 3600
_RATE_LIMIT_FACTOR = 8
# Not the global generator: all ranks may seed that alike, and a fault must not change what a trainer draws from it.
_jitter = random.SystemRandom()


class PassingFault(Exception):
    """A fault that may be gone at the next attempt.

    `asked_seconds` is the pause that a server has asked for. A fault that may as well be a mistake has a
    `worth_seconds`: how long such faults may follow each other before the loop gives up.
    """

    def __init__(
        self,
        problem: str,
        *,
        rate_limited: bool = False,
        asked_seconds: float | None = None,
        worth_seconds: float = math.inf,
    ) -> None:
        super().__init__(problem)
        self.rate_limited, self.asked_seconds, self.worth_seconds = rate_limited, asked_seconds, worth_seconds


class GaveUp(Exception):
    """The last attempt failed too. It has the message and the cause of that attempt's fault."""

    def __init__(self, problem: str, attempts: int, seconds: float) -> None:
        super().__init__(problem)
        self.attempts, self.seconds = attempts, seconds


@dataclass(frozen=True)
class Retries:
    """It gives up after `attempts`, or `seconds` after the first failure, whichever comes first."""

    first_pause_seconds: float  # Each later pause is about twice the one before, up to LONGEST_PAUSE_SECONDS.
    attempts: float = math.inf
    seconds: float = math.inf
    # Told the fault, the seconds of the pause, and those since the first failure.
    on_pause: Callable[[PassingFault, float, float], None] | None = None

    def run(self, action: Callable[[], T], cancelled: threading.Event | None = None) -> T:
        """The result of `action`, which is called again while it raises PassingFault. Other errors go through."""
        attempt, backoff_seconds = 1, self.first_pause_seconds
        first_failure, worth_seconds, deadline = math.inf, None, math.inf
        while True:
            try:
                return action()
            except PassingFault as fault:
                now = time.monotonic()
                first_failure = min(first_failure, now)
                if fault.worth_seconds != worth_seconds:  # Another kind of fault than the last.
                    worth_seconds = fault.worth_seconds
                    deadline = min(first_failure + self.seconds, now + worth_seconds)
                pause = min(self._pause_after(fault, backoff_seconds), deadline - now)
                goes_on = attempt < self.attempts and now < deadline and pause <= LONGEST_ASKED_SECONDS
                if goes_on and self.on_pause:
                    self.on_pause(fault, pause, now - first_failure)
                if not goes_on or (cancelled or threading.Event()).wait(pause):
                    raise GaveUp(str(fault), attempt, now - first_failure) from fault.__cause__
            attempt, backoff_seconds = attempt + 1, min(2 * backoff_seconds, LONGEST_PAUSE_SECONDS)

    def _pause_after(self, fault: PassingFault, backoff_seconds: float) -> float:
        if fault.asked_seconds is not None:
            return max(fault.asked_seconds, self.first_pause_seconds)
        # Processes that failed together must not come back together.
        seconds = backoff_seconds * _jitter.uniform(0.5, 1)
        return seconds * _RATE_LIMIT_FACTOR if fault.rate_limited else seconds
