"""Worker processes. Each reads and transforms its own rows of every batch, and this process puts the parts together.

So all of them work on the next batches, whatever a row costs, and none reads another's rows. A DataLoader's workers
take whole batches in turn, and would each have to read every lane. Carrying parts, it runs at half the rate, and it
waits five seconds for each stalled worker when it closes.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from train_io.errors import DatasetError
from train_io.loading import shared_memory
from train_io.reading.columns import Rows, concatenate, take

# Given a job and a worker's number, that worker's part of each chunk of batches.
Work = Callable[[Any, int], Iterable[Rows]]
CHUNKS_AHEAD = 2  # For each worker, as in a DataLoader.
MOST_CHUNKS_AHEAD = 64  # Some hundreds of unread requests would fill a pipe, and both sides would wait.
_MORE = "more"


def set_worker_info(number: int, count: int, seed: int) -> None:
    """For `torch.utils.data.get_worker_info()`, by which a transform seeds a generator of its own."""
    dataset: Any = None
    torch_worker._worker_info = torch_worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)


class Workers:
    """Keeps the processes of a job that ran to its end for the next job. Those of an abandoned job are killed."""

    def __init__(self, work: Work, count: int) -> None:
        self._work, self._count = work, count
        self._idle: _Team | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_idle": None}

    def run(self, job: Any) -> Iterator[Rows]:
        team, self._idle = self._idle, None
        if team is None or not team.is_usable():
            team = _Team(self._work, self._count)
        try:
            yield from team.run(job)
        except BaseException:
            team.kill()
            raise
        self._idle = team


@dataclass
class InWorkers:
    """A source in place of the stages up to Batch."""

    workers: Workers
    job: Any

    def __call__(self) -> Iterator[Rows]:
        return self.workers.run(self.job)


class _Worker(NamedTuple):
    process: multiprocessing.Process
    requests: Connection
    parts: Connection


class _Team:
    def __init__(self, work: Work, count: int) -> None:
        self._pid = os.getpid()
        self._workers: list[_Worker] = []
        self.kill = weakref.finalize(self, _kill, self._workers, self._pid)
        for number in range(count):
            self._workers.append(_start(work, number))

    def is_usable(self) -> bool:
        return os.getpid() == self._pid and all(worker.process.is_alive() for worker in self._workers)

    def run(self, job: Any) -> Iterator[Rows]:
        ahead = min(CHUNKS_AHEAD * len(self._workers), MOST_CHUNKS_AHEAD)
        for request in [job] + [_MORE] * ahead:
            self._ask(request)
        while True:
            parts = [_receive(worker) for worker in self._workers]
            if parts[0] is None:
                return
            self._ask(_MORE)
            yield _joined(parts)

    def _ask(self, request: Any) -> None:
        for worker in self._workers:
            with contextlib.suppress(ConnectionError):  # `_receive` reports a dead worker.
                worker.requests.send(request)


def _start(work: Work, number: int) -> _Worker:
    (requests, their_requests), (parts, their_parts) = multiprocessing.Pipe(), multiprocessing.Pipe()
    arguments = work, number, their_requests, their_parts, shared_memory.SHARED_FOLDER
    process = multiprocessing.Process(target=_serve, args=arguments, name=f"train_io-worker-{number}", daemon=True)
    with their_requests, their_parts, _collection_paused():
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            error.add_note("Workers that do not start by fork need a sample_transform from the top level of a module.")
            raise
    return _Worker(process, requests, parts)


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """So that a forked worker collects nothing before it has frozen what it inherited."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _kill(workers: list[_Worker], parent_pid: int) -> None:
    """Workers hold nothing that needs cleaning up, and one may be waiting for a stalled request."""
    if os.getpid() != parent_pid:  # A forked child has a copy of its parent's teams.
        return
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()
        worker.requests.close()
        worker.parts.close()
    workers.clear()


def _receive(worker: _Worker) -> Any:
    try:
        message = shared_memory.receive(worker.parts)
    except (ConnectionError, EOFError) as error:
        worker.process.join(1)
        raise RuntimeError(
            f"a loader worker exited unexpectedly, with the code {worker.process.exitcode}. "
            "If memory ran out, lower num_workers. Where workers do not start by fork, as from Python 3.14 on, they "
            'import your script, so its work must stand under `if __name__ == "__main__":`.'
        ) from error
    if isinstance(message, Exception):
        raise message
    return message


def _joined(parts: list[Rows]) -> Rows:
    parts = [part for part in parts if part.columns]
    order = np.argsort(concatenate([part.own_rows for part in parts]))
    columns = {name: take(concatenate([part.columns[name] for part in parts]), order) for name in parts[0].columns}
    return replace(parts[0], columns=columns, own_rows=None)


def _serve(work: Work, number: int, requests: Connection, parts: Connection, folder: str) -> None:
    """Answer each request for more with the job's next part, then with None, and then not at all."""
    gc.freeze()  # The trainer's garbage is not ours to free: in a fork, freeing a CUDA object aborts the process.
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A trainer's handler would keep the worker alive.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    answers: Iterator[Any] = iter(())
    with contextlib.suppress(ConnectionError, EOFError):
        while True:
            request = requests.recv()
            if request != _MORE:
                answers = _answers(work, request, number)
                continue
            for answer in itertools.islice(answers, 1):
                try:
                    shared_memory.send(parts, answer, folder)
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    error.add_note("What sample_transform returns must pickle, to leave a worker.")
                    shared_memory.send(parts, _portable(error), folder)


def _answers(work: Work, job: Any, number: int) -> Iterator[Rows | Exception | None]:
    try:
        yield from work(job, number)
    except Exception as error:
        yield _portable(error)
    else:
        yield None


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, since pickling drops that. A DatasetError says all there is to say."""
    if isinstance(error, DatasetError):
        return error
    story = "In a loader worker:\n" + "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(story)
    copy.add_note(story)
    return copy


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
