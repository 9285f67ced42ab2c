"""The process that runs one device's tasks on this machine.

It is a new interpreter, since torch and CUDA do not survive a fork. multiprocessing does not start it, since that would
run the user's script again.
"""

import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

from wdsprep.errors import WdsprepError
from wdsprep.execution.engine import GO_ON, TASKS_A_DEVICE, Call, sendable
from wdsprep.execution.job import AnyJob
from wdsprep.execution.resources import keep_freed_memory
from wdsprep.processes import how_it_ended

_SLOW_IMPORTS = ["wdsprep.embedding.embedders", "transformers.modeling_utils"]
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*sys.argv[1:3])"
_started_early: list["DeviceProcess"] = []


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Start a process now for the next `DeviceProcess.start`, so that it imports torch while the driver plans."""
    process = DeviceProcess()
    _started_early.append(process)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # An engine took it, and ends it.
            _started_early.remove(process)
            process.close()


class DeviceProcess:
    """The driver's end. Until `assign` it has no thread, so workers can still be forked."""

    def __init__(self) -> None:
        self._connection, far_end = multiprocessing.Pipe()
        with far_end:
            self._process = _launch(far_end)
        self._unanswered: dict[int, Future[bytes]] = {}
        self._numbers = itertools.count()
        self._death: WdsprepError | None = None
        self._lock = threading.Lock()  # So that no task is added just after the others have heard of a death.
        self._listener = threading.Thread(target=self._listen, daemon=True)

    @classmethod
    def start(cls) -> "DeviceProcess":
        try:
            return _started_early.pop()
        except IndexError:
            return cls()

    def assign(self, job: AnyJob, device: str) -> None:
        self._device = device
        self._listener.start()
        self._send((job.for_device(), device))

    @property
    def unfinished_tasks(self) -> int:
        return len(self._unanswered)

    def submit(self, call: Call) -> Future[bytes]:
        future: Future[bytes] = Future()
        number = next(self._numbers)
        with self._lock:
            if self._death:
                raise self._death
            self._unanswered[number] = future
        self._send((number, call))
        return future

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._listener.is_alive():
            self._listener.join()
        self._connection.close()

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # The listener reports the death.
            self._connection.send(message)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, outcome = self._connection.recv()
                future = self._unanswered.pop(number)
                if isinstance(outcome, BaseException):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
        self._process.kill()  # In case only the connection failed.
        with self._lock:
            self._death = WdsprepError(f"the process for {self._device} {how_it_ended(self._process.wait())}. {GO_ON}.")
        for future in self._unanswered.values():
            future.set_exception(self._death)


def _launch(far_end: Connection) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _PROGRAM, str(far_end.fileno()), " ".join(_SLOW_IMPORTS), *map(str, sys.path)]
    # It inherits the blocked signal, and so is deaf to Ctrl-C from its first moment. The driver hears it, and ends it.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def main(descriptor: str, slow_imports: str) -> None:
    connection = Connection(int(descriptor))
    os.set_inheritable(connection.fileno(), False)  # A program that a library starts must not hide this one's death.
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen_until_driver_dies() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                messages.put(connection.recv_bytes())
        os._exit(1)

    threading.Thread(target=listen_until_driver_dies, daemon=True).start()
    keep_freed_memory()
    gc.disable()  # Importing makes a great many objects, and no garbage.
    for name in slow_imports.split():
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    serve(messages.get, connection)


def serve(receive: Callable[[], bytes], connection: Connection) -> None:
    """The first message is the job and the device. Each later one is a numbered call, to be answered."""
    job, device = pickle.loads(receive())
    sending = threading.Lock()

    def answer(number: int, call: Call) -> None:
        try:
            outcome: bytes | BaseException = call(job, device)
        except BaseException as error:
            outcome = sendable(error)
        with sending:
            connection.send((number, outcome))

    with ThreadPoolExecutor(TASKS_A_DEVICE) as threads:
        while True:
            threads.submit(answer, *pickle.loads(receive()))
