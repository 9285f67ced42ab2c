"""Tasks in a pool of processes on this machine."""

import signal
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool

from wdsprep.errors import WdsprepError
from wdsprep.execution.device_process import DeviceProcess
from wdsprep.execution.engine import GO_ON, TASKS_A_DEVICE, Call, Need
from wdsprep.execution.job import AnyJob
from wdsprep.execution.resources import default_workers, keep_freed_memory
from wdsprep.processes import Pool, how_it_ended
from wdsprep.sources import side_files

_WAITING_TASKS = 1  # A worker that finishes takes it at once, and so does not wait for the driver.
_job: AnyJob  # In a worker.


def _start_worker(job: AnyJob) -> None:
    global _job
    _job = job
    side_files.take_noted()  # The driver's may be from long ago.
    keep_freed_memory()


def _call_in_worker(call: Call) -> bytes:
    return call(_job)


class LocalEngine:
    """Workers and, for a recipe with `embed`, one more process for each device."""

    def __init__(self, job: AnyJob, workers: int | None, device: str | None) -> None:
        self._job, self._workers = job, workers or default_workers()
        device_names = _devices(device) if job.uses_devices else []

        self._pool = Pool(self.slots("upload"), bool(job.user_functions), _start_worker, job)
        self._devices: list[DeviceProcess] = []
        try:
            for name in device_names:
                self._devices.append(DeviceProcess.start())
                self._devices[-1].assign(job, name)
        except BaseException:
            self.close()
            raise

    def cores(self) -> int:
        return self._workers

    def slots(self, need: Need) -> int:
        if need == "device":
            return TASKS_A_DEVICE * len(self._devices)
        if not self._job.output.local:  # The pool is then large enough to run all that it is given.
            return self._workers * (2 if need == "upload" else 1)
        return self._workers + (_WAITING_TASKS if need == "cpu" else 0)

    def submit(self, call: Call, need: Need) -> Future[bytes]:
        if need == "device":
            return min(self._devices, key=lambda process: process.unfinished_tasks).submit(call)
        try:
            return self._pool.submit(_call_in_worker, call)
        except BrokenProcessPool as error:
            future: Future[bytes] = Future()
            future.set_exception(error)
            return future

    def result(self, future: Future[bytes]) -> bytes:
        try:
            return future.result()
        except BrokenProcessPool as error:
            raise WdsprepError(self._cause_of_death()) from error

    def _cause_of_death(self) -> str:
        code = self._pool.exit_code()
        if code in (-signal.SIGKILL, -signal.SIGTERM):
            return f"a worker {how_it_ended(code)}. {GO_ON}, with fewer --workers if so."
        functions = " and ".join(self._job.user_functions)
        suspect = f"Look first at {functions}, and at what it calls. " if functions else ""
        return f"a worker {how_it_ended(code)}. {suspect}{GO_ON}."

    def close(self) -> None:
        self._pool.close()
        while self._devices:
            self._devices.pop().close()


def _devices(choice: str | None) -> list[str]:
    from wdsprep.embedding.devices import devices

    return devices(choice)
