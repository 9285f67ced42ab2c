"""Requests to one store, which wait out its outages.

Only a store that has answered is known to have the right address and keys. Until then, silence and missing keys are
more likely a mistake than an outage, and get BRIEF_SECONDS. A store that says it is busy always gets the whole
patience. docs/s3-and-clusters.md has the table.
"""

import copy
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from train_io.errors import DatasetError, NotFoundError, UnreachableError, printable, redact
from train_io.store.faults import Fault, fault_of, reply_of
from train_io.store.filesystems import filesystem, is_hub_repository, is_local, is_web, renew, store_of
from train_io.store.patience import checked_patience
from train_io.store.retries import GaveUp, PassingFault, Retries
from train_io.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")
BRIEF_SECONDS = 10.0
FIRST_PAUSE_SECONDS = 0.1
FIRST_WARNING_SECONDS, NEXT_WARNING_SECONDS = 5.0, 300.0

_logger = logging.getLogger("train_io")
_answered: set[str] = set()  # The stores that have answered this process, its parent, or whoever pickled a Client.
_warned_at = -math.inf  # One clock for all threads and stores: a job has thousands of processes to hear from.


class Client:
    """It holds no connection, so it pickles and survives a fork.

    `patience` is how many seconds a request may keep failing. Without one, it is BRIEF_SECONDS, as suits a person who
    waits for the answer.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None = None, patience: float | None = None) -> None:
        self.options = dict(options or {})
        self.patience = BRIEF_SECONDS if patience is None else checked_patience(patience)
        self.cancelled: threading.Event | None = None
        self._is_local = is_local(url)
        # Keys hold for a bucket. On a web server, each dataset may need its own.
        place = url if is_web(url) or is_hub_repository(url) else store_of(url)
        self._identity = repr((place, self.options))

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
        """`retrying` for an `action` that takes the file system of `url` and the path on it."""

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
        has_failed = False

        def attempt() -> T:
            nonlocal has_failed
            if has_failed and before_retry:
                before_retry()
            try:
                result = action()
            except DatasetError:
                raise
            except Exception as error:
                has_failed = True
                # A traceback would show a signed URL.
                raise self._explain(error, what) from (error if redact(str(error)) == str(error) else None)
            self.note_answer()
            return result

        def warn(fault: PassingFault, _pause_seconds: float, failed_seconds: float) -> None:
            if failed_seconds >= FIRST_WARNING_SECONDS and fault.worth_seconds > BRIEF_SECONDS:
                _warn_seldom(f"cannot {what}: {fault}. Trying again for up to {self.patience - failed_seconds:,.0f} s.")

        try:
            return Retries(FIRST_PAUSE_SECONDS, seconds=self.patience, on_pause=warn).run(attempt, self.cancelled)
        except GaveUp as error:
            tried = f"tried {error.attempts:,} times in {error.seconds:,.0f} s" if error.attempts > 1 else "tried once"
            raise UnreachableError(f"cannot {what}: {error} ({tried})") from error.__cause__

    def _explain(self, error: Exception, what: str) -> Exception:
        """A PassingFault, or the error to end with."""
        if isinstance(error, PassingFault):
            return copy.copy(error)  # It is raised from the original.
        reason, reply = str(error) or type(error).__name__, reply_of(error)
        if reply and isinstance(error, OSError):
            reason = error.strerror or reason  # Its errno is made up.
        if isinstance(error, FileNotFoundError) or (reply and reply.status == 404):
            self.note_answer()
            return NotFoundError(f"cannot {what}: it does not exist")
        fault = fault_of(error)
        is_known = self._identity in _answered and not self._is_local  # A disk's errors seldom pass.
        if fault is Fault.PERMANENT or (fault is Fault.BAD_KEYS and not is_known):
            return DatasetError(f"cannot {what}: {reason}")
        is_outage = fault is Fault.BUSY or (is_known and fault is not Fault.UNCLEAR)
        return PassingFault(reason, worth_seconds=math.inf if is_outage else BRIEF_SECONDS)


def concurrently(task: Callable[[T, threading.Event], R], items: Iterable[T], threads: int) -> list[R]:
    """The results of `task`, in order. A failure or Ctrl-C ends it at once, even while other tasks wait for a store.

    Each task is given the event that is then set, to stop its waiting.
    """
    cancelled = threading.Event()
    try:
        return map_in_threads(lambda item: task(item, cancelled), list(items), threads, cancelled)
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


def _warn_seldom(message: str) -> None:
    global _warned_at
    now = time.monotonic()
    if now - _warned_at >= NEXT_WARNING_SECONDS:
        _warned_at = now
        _logger.warning(printable(redact(message)))
