"""Run tasks on an engine, and remember the finished ones, so that a rerun repeats only the rest."""

import contextlib
import functools
import queue
import typing
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from tqdm import tqdm

from train_io.format.checksums import file_checksum
from wdsprep.console import progress
from wdsprep.execution.engine import Call, Engine, Need
from wdsprep.execution.job import AnyJob, Job
from wdsprep.execution.side_file_lists import save_noted
from wdsprep.storage.folder import Folder

_DONE = ".done"
_RELEASED = ".released"
_MAX_AHEAD = 4096  # Finished tasks that may wait for an earlier one.


class Task(msgspec.Struct, frozen=True):
    """A task's arguments. With the job's fingerprint, they decide all that it writes."""

    @property
    def name(self) -> str:
        """What the names of its files start with."""
        kind = type(self).__name__.removesuffix("Task").lower()
        return f"{kind}-{file_checksum(msgspec.msgpack.encode(self.identity()))}"

    def identity(self) -> Any:
        return self

    def work(self) -> int:
        """Its share of the progress bar."""
        return 1


class Result(msgspec.Struct, kw_only=True):
    files: dict[str, int] = {}  # The scratch files that the task wrote, and their sizes.


T = TypeVar("T", bound=Task)
R = TypeVar("R", bound=Result)


def _run(function: Callable[..., Result], task: Task, job: AnyJob, *device: str) -> bytes:
    for folder in (job.output, job.scratch):
        folder.client.note_answer()  # It has answered the driver, after this process got its copy of the job.
    result = msgspec.msgpack.encode(function(job, task, *device))
    save_noted(job.scratch)
    job.scratch.write(task.name + _DONE, file_checksum(result).encode(), result)
    return result


def discard_work(scratch: Folder) -> None:
    """The results go first, so that a kill halfway leaves no task that counts as finished."""
    scratch.remove_in_batches([name for name in scratch.listing() if name.endswith(_DONE)])
    scratch.remove_in_batches(list(scratch.listing()))


@functools.cache
def _decoder(function: Callable[..., Result]) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(typing.get_type_hints(function)["return"]).decode


@dataclass
class _Pending:
    task: Task | None  # None where drawing the next task failed.
    outcome: Any = None  # A result, or an error.


@dataclass(frozen=True)
class Started(Generic[R]):
    """A task that runs beside those of `Runner.each`."""

    future: Future[bytes] | None  # None if an earlier run finished it.
    result: Callable[[], R]  # It waits for the task, and raises its error.

    def wait(self, seconds: float) -> bool:
        """Whether it has ended by then."""
        return self.future is None or bool(wait([self.future], seconds).done)


class AnyRunner:
    def __init__(self, job: AnyJob, engine: Engine) -> None:
        self.job, self._engine = job, engine
        self._sizes = {name: stamp.size for name, stamp in job.scratch.listing().items()}
        done = [name for name in self._sizes if name.endswith(_DONE)]
        self._done = dict(zip(done, job.scratch.read_many((name, None, None) for name in done), strict=True))
        lists = job.scratch.read_many((name, None, None) for name in self._sizes if name.endswith(_RELEASED))
        self._released = {name for listed in lists for name in listed.decode(errors="replace").splitlines()}
        self.reused = self.ran = 0

    def cores(self) -> int:
        return self._engine.cores()

    def release(self, names: Collection[str]) -> None:
        """Delete scratch files that finished tasks have used up. The tasks that wrote them still count as finished."""
        if names:
            listed = "\n".join(sorted(names)).encode()
            self.job.scratch.write(file_checksum(listed) + _RELEASED, listed)
            self.job.scratch.remove_in_batches(sorted(names))

    def need_again(self, names: Iterable[str]) -> None:
        """If an earlier run released these files, the tasks that wrote them must run again."""
        self._released.difference_update(names)

    def all(
        self, function: Callable[..., R], tasks: list[T], stage: str, unit: str = "task", **options: Any
    ) -> list[R]:
        if not tasks:
            return []
        with progress(stage, sum(task.work() for task in tasks), unit) as bar:
            return [result for _, result in self.each(function, tasks, bar, **options)]

    def ask(self, call: Call, need: Need) -> bytes:
        """The answer to one call, which is not remembered."""
        return self._engine.result(self._engine.submit(call, need))

    def earlier_result(self, function: Callable[..., R], task: Task) -> R | None:
        """What an earlier run left, if anything. `each` will then not run the task."""
        return self._earlier(task, _decoder(function))

    def start(self, function: Callable[..., R], task: Task) -> Started[R]:
        """For a task whose files are of use before it ends."""
        decode = _decoder(function)
        if (earlier := self._earlier(task, decode)) is not None:
            self.reused += 1
            return Started(None, lambda: earlier)
        self.ran += 1
        future = self._engine.submit(functools.partial(_run, function, task), "cpu")
        return Started(future, lambda: decode(self._engine.result(future)))

    def each(
        self,
        function: Callable[..., R],
        tasks: Iterable[T],
        bar: tqdm | None = None,
        need: Need = "cpu",
        speculative: bool = False,
        still_valid: Callable[[R], bool] | None = None,
    ) -> Iterator[tuple[T, R]]:
        """Each task and its result, in the order of `tasks`.

        Say tasks 0 to 3 have two slots, and an earlier run finished task 1. Then 0 and 2 start. If 2 ends first, 3
        takes its slot, and the results of 1 and 2 wait in `pending` until that of 0 has been yielded.

        If `speculative`, the caller may stop early: little is run ahead, and an error waits for its turn.
        `tasks` may be drawn from another `each`: results and new tasks take turns, so neither holds up the other.
        """
        decode = _decoder(function)
        tasks = iter(tasks)
        pending: deque[_Pending] = deque()
        running: dict[Future[bytes], _Pending] = {}
        ended: queue.SimpleQueue[Future[bytes]] = queue.SimpleQueue()

        @contextlib.contextmanager
        def failing_in_turn(entry: _Pending) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                if not speculative:
                    raise
                entry.outcome = error

        def show_progress(task: Task | None) -> None:
            if bar is not None:
                bar.update(0 if task is None else task.work())

        def start_next() -> bool:
            """False if there is none."""
            entry = _Pending(None)
            with failing_in_turn(entry):
                entry.task = next(tasks, None)
                if entry.task is None:
                    return False
                reuse_or_submit(entry, entry.task)
            pending.append(entry)
            return True

        def reuse_or_submit(entry: _Pending, task: Task) -> None:
            earlier = self._earlier(task, decode)
            if earlier is not None and (still_valid is None or still_valid(earlier)):
                self.reused += 1
                entry.outcome = earlier
                show_progress(task)
                return
            future = self._engine.submit(functools.partial(_run, function, task), need)
            running[future] = entry
            future.add_done_callback(ended.put)

        def collect(future: Future[bytes]) -> None:
            entry = running.pop(future)
            with failing_in_turn(entry):
                entry.outcome = decode(self._engine.result(future))
                self.ran += 1
            show_progress(entry.task)

        def first_is_ready() -> bool:
            return bool(pending) and pending[0].outcome is not None

        while True:
            while not ended.empty():
                collect(ended.get())
            if first_is_ready():
                entry = pending.popleft()
                if isinstance(entry.outcome, Exception):
                    raise entry.outcome
                yield typing.cast(T, entry.task), entry.outcome
            slots = self._engine.slots(need)
            has_room = len(running) < slots and len(pending) < (slots if speculative else _MAX_AHEAD)
            if (has_room and start_next()) or first_is_ready():
                continue
            if not running:
                return
            try:
                future = ended.get(timeout=1)  # Then it asks again for the slots, which a cluster may have added.
            except queue.Empty:
                show_progress(None)
            else:
                collect(future)

    def _earlier(self, task: Task, decode: Callable[[bytes], Any]) -> Any:
        stored = self._done.get(task.name + _DONE, b"")
        checksum, encoded = stored[:32], stored[32:]
        if checksum != file_checksum(encoded).encode():
            return None
        result = decode(encoded)
        files = result.files.items()
        return result if all(self._sizes.get(name) == size or name in self._released for name, size in files) else None


class Runner(AnyRunner):
    """For the stages of a write from sources."""

    job: Job
