"""Tasks in a pool of processes on this machine."""

import ctypes
import gc
import multiprocessing
import os
import platform
import queue
import signal
import sys
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection

from wdsprep.errors import WdsprepError
from wdsprep.execution.engine import GO_ON, Call, Need
from wdsprep.execution.job import Job
from wdsprep.execution.resources import default_workers

_job: Job  # In a worker.


def _start_worker(job: Job, lifeline: Connection, drivers_end: Connection) -> None:
    def die_with_driver() -> None:
        lifeline.poll(None)
        os._exit(1)

    global _job
    _job = job
    gc.freeze()  # Collecting what was inherited would copy its pages, and could close the driver's connections.
    drivers_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver hears Ctrl-C too, and ends us.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _keep_freed_memory()
    threading.Thread(target=die_with_driver, daemon=True).start()


def _keep_freed_memory() -> None:
    """glibc would hand each batch's arrays back to the kernel, and fresh pages cost more than filling them does."""
    trim_threshold, mmap_threshold = -1, -3
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)


def _call_in_worker(call: Call) -> bytes:
    return call(_job)


class LocalEngine:
    """Models run in threads of the driver, one a device: torch and CUDA do not survive a fork."""

    def __init__(self, job: Job, workers: int | None, device: str | None) -> None:
        self._job, self._workers = job, workers or default_workers()
        self._devices: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._device_names = _devices(device) if job.recipe.embed else []
        for name in self._device_names:
            self._devices.put(name)
        self._threads = ThreadPoolExecutor(max(1, len(self._device_names)))

        # A fork shares the loaded tokenizer, starts at once, and needs no main guard in the user's script.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        lifeline, self._lifeline = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(self.slots("upload"), context, _start_worker, (job, lifeline, self._lifeline))
        others = set(multiprocessing.active_children())
        self._pool.submit(int)  # Fork now, before the driver starts threads.
        self._processes = [process for process in multiprocessing.active_children() if process not in others]

    def slots(self, need: Need) -> int:
        if need == "device":
            return len(self._device_names)
        return self._workers * (2 if need == "upload" and not self._job.output.local else 1)

    def submit(self, call: Call, need: Need) -> Future[bytes]:
        if need == "device" and len(self._device_names) > 1:
            return self._threads.submit(self._on_a_device, call)
        future: Future[bytes] = Future()
        if need == "device":
            future.set_result(self._on_a_device(call))  # In this thread, Ctrl-C can interrupt it.
            return future
        try:
            return self._pool.submit(_call_in_worker, call)
        except BrokenProcessPool as error:
            future.set_exception(error)
            return future

    def _on_a_device(self, call: Call) -> bytes:
        device = self._devices.get()
        try:
            return call(self._job, device)
        finally:
            self._devices.put(device)

    def result(self, future: Future[bytes]) -> bytes:
        try:
            return future.result()
        except BrokenProcessPool as error:
            raise WdsprepError(self._cause_of_death()) from error

    def _cause_of_death(self) -> str:
        self._pool.shutdown()  # It ends the other workers with SIGTERM, and collects all exit codes.
        codes = [process.exitcode for process in self._processes if process.exitcode not in (None, -signal.SIGTERM)]
        code = codes[0] if codes else -signal.SIGTERM
        if code in (-signal.SIGKILL, -signal.SIGTERM):
            return f"a worker was killed, which usually means that memory ran out. {GO_ON}, with fewer --workers if so."
        how = f"exited with status {code}" if code >= 0 else f"crashed with {signal.Signals(-code).name}"
        maps = [source.map.fn for source in self._job.recipe.sources.values() if source.map]
        suspect = f"Look first at the map function {' and '.join(maps)}, and at what it calls. " if maps else ""
        return f"a worker {how}. {suspect}{GO_ON}."

    def close(self) -> None:
        self._lifeline.close()
        for process in self._processes:
            process.kill()
        self._pool.shutdown(cancel_futures=True)
        self._threads.shutdown(wait=False, cancel_futures=True)


def _devices(choice: str | None) -> list[str]:
    from wdsprep.embedding.embedder import devices

    return devices(choice)
