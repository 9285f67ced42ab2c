"""Requests to one store, which wait out its outages. The loader, the sources and the output all go through here.

Only a store that has answered is known to have the right address and keys. Until then, silence and missing keys are
more likely a mistake than an outage, and get BRIEF_SECONDS. A store that says it is busy always gets the whole
patience. The manual has the table, under "Outages".
"""

import copy
import logging
import math
import numbers
import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import tenacity

from train_io.errors import DatasetError, NotFoundError, UnreachableError, printable, redact
from train_io.store.faults import Fault, PassingError, fault_of, reply_of
from train_io.store.filesystems import filesystem, is_local, is_served_by_http, renew, store_of
from train_io.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")
BRIEF_SECONDS = 10.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 30.0
FIRST_WARNING_SECONDS, NEXT_WARNING_SECONDS = 5.0, 300.0

_logger = logging.getLogger("train_io")
# Not the global generator, which tenacity's own jitter uses: all ranks may seed that alike, and a fault must not
# change what a trainer draws from it.
_jitter = random.SystemRandom()
_answered: set[str] = set()  # The stores that have answered this process, its parent, or whoever pickled a Client.
_warned_at = -math.inf  # One clock for all threads and stores: a job has thousands of processes to hear from.


def checked_patience(patience: Any) -> float:
    if isinstance(patience, bool) or not isinstance(patience, numbers.Real) or not float(patience) >= 0:
        raise ValueError(f"patience is {patience!r}. Give a number of seconds, at least 0.")
    return float(patience)


class Client:
    """Every request gives its result or raises a DatasetError. It holds no connection, so it pickles and forks.

        Client(url, patience=900).request(url, lambda fs, path: fs.ls(path), "list")

    `patience` is how many seconds a request may keep failing. Without one, it is BRIEF_SECONDS, as suits a person who
    waits for the answer.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None = None, patience: float | None = None) -> None:
        self.options = dict(options or {})
        self.patience = BRIEF_SECONDS if patience is None else checked_patience(patience)
        self.cancelled: threading.Event | None = None
        self._is_local = is_local(url)
        # Keys hold for a bucket. On a web server, each dataset may need its own.
        self._identity = repr((url if is_served_by_http(url) else store_of(url), self.options))

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return self.__dict__, self._identity in _answered

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, has_answered = state
        self.__dict__.update(attributes)
        if has_answered:
            self.note_answer()

    def note_answer(self) -> None:
        """The store has answered: this process, or another of the same job."""
        _answered.add(self._identity)

    def until(self, cancelled: threading.Event | None) -> Self:
        """A copy that stops waiting when `cancelled` is set."""
        client = copy.copy(self)
        client.cancelled = cancelled or self.cancelled
        return client

    def request(
        self,
        url: str,
        action: Callable[[Any, str], T],
        verb: str = "read",
        before_retry: Callable[[], None] | None = None,
    ) -> T:
        """`retrying` for an `action` that takes the fsspec file system of `url` and the path on it."""

        def attempt() -> T:
            fs, path = filesystem(url, self.options)
            try:
                return _with_reason(action, fs, path)
            except Exception as error:
                if fault_of(error) in (Fault.NO_KEYS, Fault.BAD_KEYS, Fault.UNCLEAR):
                    renew(fs)
                raise

        return self.retrying(attempt, f"{verb} {url}", before_retry)

    def retrying(self, action: Callable[[], T], what: str, before_retry: Callable[[], None] | None = None) -> T:
        """Run `action`, again after passing faults. `what` completes "cannot ...", as in "read s3://a/b".

        `before_retry` may raise an error, if the action is no longer wanted after a pause.
        """

        def sleep(seconds: float) -> None:
            if (self.cancelled or threading.Event()).wait(seconds):
                raise UnreachableError(f"cannot {what}: the wait for the store was cancelled")
            if before_retry:
                before_retry()

        outage = _Outage(what, self.patience, self._is_worth_patience)
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(PassingError),
            after=outage.note_failure,
            stop=outage.is_too_long,
            retry_error_callback=outage.give_up,
            wait=outage.pause_seconds,
            before_sleep=outage.warn,
            sleep=sleep,
        )
        return attempts(self._attempt, action, what)

    def _attempt(self, action: Callable[[], T], what: str) -> T:
        try:
            result = action()
        except (DatasetError, PassingError):
            raise
        except Exception as error:
            holds_secret = redact(str(error)) != str(error)  # A traceback would show a signed URL.
            raise self._explain(error, what) from (None if holds_secret else error)
        self.note_answer()
        return result

    def _explain(self, error: Exception, what: str) -> PassingError | DatasetError:
        reason, reply, fault = str(error) or type(error).__name__, reply_of(error), fault_of(error)
        if reply and isinstance(error, OSError):
            reason = error.strerror or reason  # Its errno is made up.
        if isinstance(error, FileNotFoundError) or (reply and reply.status == 404):
            self.note_answer()
            return NotFoundError(f"cannot {what}: it does not exist")
        if fault is Fault.PERMANENT or (fault is Fault.BAD_KEYS and not self._is_worth_patience(fault)):
            return DatasetError(f"cannot {what}: {reason}")
        return PassingError(reason, fault)

    def _is_worth_patience(self, fault: Fault) -> bool:
        is_known = self._identity in _answered and not self._is_local  # A disk's errors seldom pass.
        return fault is Fault.BUSY or (is_known and fault is not Fault.UNCLEAR)


class _Outage:
    """The failures of one request so far, from which it answers tenacity's questions."""

    _error: PassingError

    def __init__(self, what: str, patience: float, is_worth_patience: Callable[[Fault], bool]) -> None:
        self._what, self._patience, self._is_worth_patience = what, patience, is_worth_patience
        self._began = math.inf
        self._seconds_failed = self._seconds_left = 0.0
        self._brief_since = math.inf  # Since when all faults have been worth only BRIEF_SECONDS.

    def note_failure(self, state: Any) -> None:
        self._error, now = state.outcome.exception(), time.monotonic()
        self._began = min(self._began, now)
        self._brief_since = math.inf if self._is_worth_patience(self._error.fault) else min(self._brief_since, now)
        self._seconds_left = min(self._began + self._patience, self._brief_since + BRIEF_SECONDS) - now
        self._seconds_failed = now - self._began

    def is_too_long(self, _state: tenacity.RetryCallState) -> bool:
        return self._seconds_left <= 0

    def give_up(self, state: tenacity.RetryCallState) -> NoReturn:
        count = state.attempt_number
        tried = f"tried {count:,} times in {self._seconds_failed:,.0f} s" if count > 1 else "tried once"
        raise UnreachableError(f"cannot {self._what}: {self._error} ({tried})") from self._error.__cause__

    def pause_seconds(self, state: tenacity.RetryCallState) -> float:
        backoff = tenacity.wait_exponential(multiplier=FIRST_PAUSE_SECONDS, max=LONGEST_PAUSE_SECONDS)(state)
        backoff *= _jitter.uniform(0.5, 1)  # Processes that failed together must not come back together.
        return min(max(backoff, self._error.asked_seconds), self._seconds_left)

    def warn(self, state: tenacity.RetryCallState) -> None:
        global _warned_at
        now = time.monotonic()
        is_long = self._seconds_failed + state.upcoming_sleep >= FIRST_WARNING_SECONDS
        if is_long and self._is_worth_patience(self._error.fault) and now - _warned_at >= NEXT_WARNING_SECONDS:
            _warned_at = now
            message = f"cannot {self._what}: {self._error}. Trying again for up to {self._seconds_left:,.0f} s."
            _logger.warning(printable(redact(message)))


def concurrently(
    task: Callable[[T, threading.Event], R], items: Iterable[T], threads: int, grace_seconds: float = 0
) -> list[R]:
    """The results of `task`, in order. A failure or Ctrl-C ends it, even while other tasks wait for a store.

    Each task is given the event that is then set, to stop its waiting. Those under way get `grace_seconds` to end.
    """
    cancelled = threading.Event()
    try:
        return map_in_threads(lambda item: task(item, cancelled), list(items), threads, cancelled, grace_seconds)
    finally:
        cancelled.set()


def _with_reason(action: Callable[[Any, str], T], fs: Any, path: str) -> T:
    """S3 refuses a HEAD without saying whether the keys or the object are at fault. A GET makes it say."""
    try:
        return action(fs, path)
    except OSError as error:
        reply = reply_of(error)
        if not reply or not reply.lacks_reason:
            raise
        try:
            fs.cat_file(path, start=0, end=1)
        except Exception as second_error:
            second_reply = reply_of(second_error)
            if second_reply and second_reply.status == reply.status:
                raise
        raise
