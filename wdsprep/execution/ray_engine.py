"""Tasks on a Ray cluster."""

import os
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any

from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.engine import GO_ON, TASKS_A_DEVICE, Call, Need
from wdsprep.execution.job import AnyJob
from wdsprep.user_modules import forget_user_modules

RETRIES = 5
_SECONDS_BETWEEN_COUNTS = 1.0


_last_write: str | None = None  # In a worker, which Ray may keep from one write to the next.


def _call_on_ray(job: AnyJob, call: Call, *device: str) -> Any:
    global _last_write
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if job.user_functions and job.run_id != _last_write:
        _last_write = job.run_id
        forget_user_modules()
    try:
        return call(job, *device)
    except Exception as error:
        return error  # Raised, it would reach the user wrapped in Ray's traceback.


class RayEngine:
    """Ray schedules the tasks, and runs again those that it loses with a worker or a node."""

    def __init__(self, job: AnyJob, workers: int | None, device: str | None) -> None:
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
        self._resources, self._counted_at = ray.cluster_resources(), time.monotonic()
        self._may_use_gpus = device != "cpu"
        usable = (None, "auto", "cpu", "cuda") if self._count("GPU") else (None, "auto", "cpu")
        if job.uses_devices and device not in usable:
            raise RecipeError(f"--device is {device}, but on Ray it can be cpu or, if the cluster has GPUs, cuda.")
        self._job = ray.put(job)
        self._remote = ray.remote(max_retries=RETRIES)(_call_on_ray)
        self._references: dict[Future[bytes], Any] = {}
        self._gpus = _GpuWorkers(ray, self._job)

    def _count(self, resource: str) -> int:
        """Nodes come and go during a stage."""
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._resources, self._counted_at = self._ray.cluster_resources(), time.monotonic()
        return int(self._resources.get(resource, 0))

    def _gpus_for(self, need: Need) -> int:
        return self._count("GPU") if need == "device" and self._may_use_gpus else 0

    def cores(self) -> int:
        return self._workers or max(1, self._count("CPU"))

    def slots(self, need: Need) -> int:
        if gpus := self._gpus_for(need):
            return self._workers or (TASKS_A_DEVICE + 1) * gpus
        # Twice as many as can run, so that a queue forms and an autoscaler sees the demand.
        return self._workers or 2 * self.cores()

    def submit(self, call: Call, need: Need) -> Future[bytes]:
        if gpus := self._gpus_for(need):
            return self._gpus.submit(call, gpus)
        task = self._remote.options(num_cpus=0.5 if need == "upload" else 1)
        reference = task.remote(self._job, call, "cpu") if need == "device" else task.remote(self._job, call)
        future = reference.future()
        self._references[future] = reference
        return future

    def result(self, future: Future[bytes]) -> bytes:
        self._references.pop(future, None)
        try:
            outcome = future.result()
        except self._ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise WdsprepError(f"Ray could not finish a task: {reason} {GO_ON}.") from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._gpus.close()
        while self._references:
            self._ray.cancel(self._references.popitem()[1], force=True)
        if self._connected_here:
            self._ray.shutdown()


class _GpuActor:
    def __init__(self, job: AnyJob) -> None:
        self._job = job

    def run(self, call: Call | None) -> Any:
        return call and _call_on_ray(self._job, call, "cuda")


class _GpuWorkers:
    """One actor for each GPU. CUDA keeps a process on its first device, so Ray's reused workers could pile onto one.

    Each actor has threads here, which take tasks only once the actor has started. So no task waits for a lost GPU.
    """

    def __init__(self, ray: Any, job: Any) -> None:
        self._ray, self._job = ray, job
        self._actor_class = ray.remote(num_gpus=1, num_cpus=0, max_concurrency=TASKS_A_DEVICE)(_GpuActor)
        self._waiting: queue.SimpleQueue[tuple[Call, Future[bytes], int]] = queue.SimpleQueue()  # With its retries.
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()

    def submit(self, call: Call, gpus: int) -> Future[bytes]:
        while len(self._threads) < gpus:
            self._threads.append(threading.Thread(target=self._keep_an_actor, daemon=True))
            self._threads[-1].start()
        future: Future[bytes] = Future()
        self._waiting.put((call, future, 0))
        return future

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _keep_an_actor(self) -> None:
        while not self._closed.is_set():
            actor, died = self._actor_class.remote(self._job), threading.Event()
            self._wait_for(actor.run.remote(None))
            feeders = [
                threading.Thread(target=self._feed, args=(actor, died), daemon=True) for _ in range(TASKS_A_DEVICE)
            ]
            for feeder in feeders:
                feeder.start()
            for feeder in feeders:
                feeder.join()
            self._ray.kill(actor)

    def _feed(self, actor: Any, died: threading.Event) -> None:
        """Until the actor dies. One that cannot start fails its first task, so that the retries end."""
        while not (self._closed.is_set() or died.is_set()):
            try:
                call, future, retries = self._waiting.get(timeout=0.2)
            except queue.Empty:
                continue
            if died.is_set():  # While this thread waited. That must not count against the task.
                self._waiting.put((call, future, retries))
                return
            reference = actor.run.remote(call)
            try:
                if self._wait_for(reference):
                    future.set_result(self._ray.get(reference))
            except self._ray.exceptions.RayError as error:
                died.set()
                if retries < RETRIES:
                    self._waiting.put((call, future, retries + 1))
                else:
                    future.set_exception(error)

    def _wait_for(self, reference: Any) -> bool:
        """False if the engine was closed first."""
        while not self._closed.is_set():
            if self._ray.wait([reference], timeout=0.2)[0]:
                return True
        return False
