"""Threads for requests that may stall. Unlike a ThreadPoolExecutor's, they never keep a finished script alive."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundThread:
    """Runs tasks one after another."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()
        # `close` may be called by the garbage collector: in any thread, or at exit, when modules are gone.
        self._is_exiting = sys.is_finalizing

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((task, future))
        return future

    def close(self, seconds: float) -> None:
        """End the thread after its last task, and wait at most `seconds` for that."""
        self._tasks.put(None)
        if not self._is_exiting() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A function of its own, so that no name keeps a result alive while the thread waits."""
        entry = self._tasks.get()
        if entry is None:
            return False
        task, future = entry
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        return True


def map_in_threads(
    task: Callable[[T], Any], items: Sequence[T], threads: int, cancelled: threading.Event, grace_seconds: float = 0
) -> list[Any]:
    """The results of `task`, in order. The first failure sets `cancelled` to stop the rest.

    It is raised once the tasks under way have ended, or after `grace_seconds`.
    """
    results: list[Any] = [None] * len(items)
    waiting = enumerate(items)
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            for number, item in waiting:
                if cancelled.is_set():
                    raise CancelledError
                results[number] = task(item)
        except BaseException as error:
            outcomes.put(error)
            cancelled.set()
        else:
            outcomes.put(None)

    threads = min(threads, len(items))
    helpers = []
    if threads == 1:
        work()
    else:
        helpers = [threading.Thread(target=work, name="train_io-fetch", daemon=True) for _ in range(threads)]
    try:
        for helper in helpers:
            helper.start()
        for _ in range(threads):
            failure = outcomes.get()
            if failure is not None:
                raise failure
    except BaseException:
        cancelled.set()
        deadline = time.monotonic() + grace_seconds
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join(deadline - time.monotonic())
        raise
    return results
