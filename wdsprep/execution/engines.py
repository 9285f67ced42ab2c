"""Where tasks run: in a pool of processes, or on a Ray cluster. An engine only submits them."""

import ctypes
import gc
import multiprocessing
import os
import platform
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any, Literal, Protocol

from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.job import Job
from wdsprep.execution.resources import default_workers

# What a task mostly uses. "upload" tasks run two to a core, so that one computes while the other waits.
Need = Literal["cpu", "upload", "device"]
Call = Callable[..., bytes]  # Takes the job and, where it needs one, a device.
_GO_ON = "Finished work is kept: run the same command again to go on"


class Engine(Protocol):
    def slots(self, need: Need) -> int:
        """How many such tasks to have under way."""

    def submit(self, call: Call, need: Need) -> Future[bytes]: ...

    def result(self, future: Future[bytes]) -> bytes: ...

    def close(self) -> None:
        """Stop all tasks at once."""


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
            raise WdsprepError(
                f"a worker process was killed or crashed, which usually means that memory ran out. {_GO_ON}, "
                "with fewer --workers if so."
            ) from error

    def close(self) -> None:
        self._lifeline.close()
        for process in self._processes:
            process.kill()
        self._pool.shutdown(cancel_futures=True)
        self._threads.shutdown(wait=False, cancel_futures=True)


def _devices(choice: str | None) -> list[str]:
    from wdsprep.embedding.embedder import devices

    return devices(choice)


def _call_on_ray(job: Job, call: Call, device: str | None) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        return call(job) if device is None else call(job, device)
    except Exception as error:
        return error  # Raised, it would reach the user wrapped in Ray's traceback.


class RayEngine:
    """Ray schedules the tasks, and runs again those that it loses with a worker or a node."""

    RETRIES = 5

    def __init__(self, job: Job, workers: int | None, device: str | None) -> None:
        try:
            import ray
        except ImportError as error:
            raise RecipeError("--engine ray needs Ray. Install wdsprep with its extra: wdsprep[ray].") from error

        self._ray, self._workers, self._connected_here = ray, workers, not ray.is_initialized()
        if self._connected_here:
            try:
                ray.init(log_to_driver=False, logging_level="ERROR")
            except ConnectionError as error:
                raise WdsprepError(f"cannot reach the Ray cluster: {error} Check RAY_ADDRESS.") from error
        gpus = ray.cluster_resources().get("GPU", 0)
        self._device = "cuda" if gpus and device != "cpu" else "cpu"
        if job.recipe.embed and device not in (None, "auto", self._device):
            raise RecipeError(f"--device is {device}, but on Ray it can be cpu or, if the cluster has GPUs, cuda.")
        self._job = ray.put(job)
        self._remote = ray.remote(max_retries=self.RETRIES, max_calls=0)(_call_on_ray)  # 0 keeps models loaded.
        self._references: dict[Future[bytes], Any] = {}

    def slots(self, need: Need) -> int:
        # Twice the cores, so that a queue forms and an autoscaler sees the demand.
        return self._workers or 2 * max(1, int(self._ray.cluster_resources().get("CPU", 1)))

    def submit(self, call: Call, need: Need) -> Future[bytes]:
        gpus = int(need == "device" and self._device == "cuda")
        task = self._remote.options(num_cpus=0.5 if need == "upload" else 1, num_gpus=gpus)
        reference = task.remote(self._job, call, self._device if need == "device" else None)
        future = reference.future()
        self._references[future] = reference
        return future

    def result(self, future: Future[bytes]) -> bytes:
        del self._references[future]
        try:
            outcome = future.result()
        except self._ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise WdsprepError(f"Ray could not finish a task: {reason} {_GO_ON}.") from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        for reference in self._references.values():
            self._ray.cancel(reference, force=True)
        if self._connected_here:
            self._ray.shutdown()


ENGINES: dict[str, Callable[..., Engine]] = {"local": LocalEngine, "ray": RayEngine}
