"""Starting the processes in which a user's map function runs. It never runs in the driver.

There it could end the write with any status, or start threads and GPUs that no later fork survives.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext, SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from wdsprep.user_modules import forget_user_modules

T = TypeVar("T")


class ProcessEndedError(Exception):
    """The message completes a sentence about the process."""


def has_gpu_driver() -> bool:
    """Whether this process may have started CUDA, which merely asking for a GPU does. A fork could then not use one."""
    return b"/libcuda.so" in Path("/proc/self/maps").read_bytes()


class _ProcessWithoutScript(SpawnProcess):
    """Python would run the user's script again in it, and one without a main guard would start the write again."""

    def start(self) -> None:
        script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class _SpawnWithoutScript(SpawnContext):
    Process = _ProcessWithoutScript


class Pool(ProcessPoolExecutor):
    """Its processes start at once, use one core each, and end with the driver."""

    def __init__(self, size: int, runs_user_code: bool, prepare: Callable[..., None], *arguments: Any) -> None:
        # A fork shares the loaded tokenizer, and starts at once.
        may_fork = sys.platform == "linux" and not (runs_user_code and has_gpu_driver())
        context: BaseContext = multiprocessing.get_context("fork") if may_fork else _SpawnWithoutScript()
        lifeline, self._lifeline = context.Pipe(duplex=False)
        super().__init__(size, context, _start, (lifeline, self._lifeline, runs_user_code, prepare, arguments))
        others = set(multiprocessing.active_children())
        for _ in range(1 if may_fork else size):  # Now, before the driver starts threads.
            self.submit(int)
        self._own: list[BaseProcess] = [each for each in multiprocessing.active_children() if each not in others]

    def exit_code(self) -> int:
        """Of the process whose end has broken the pool."""
        self.shutdown()  # It ends the others with SIGTERM, and collects all exit codes.
        codes = (process.exitcode for process in self._own)
        return next((code for code in codes if code is not None and code != -signal.SIGTERM), -signal.SIGTERM)

    def close(self) -> None:
        self._lifeline.close()
        for process in self._own:
            process.kill()
        self.shutdown(cancel_futures=True)


def _start(
    lifeline: Connection,
    drivers_end: Connection,
    runs_user_code: bool,
    prepare: Callable[..., None],
    arguments: tuple[Any],
) -> None:
    def die_with_driver() -> None:
        lifeline.poll(None)
        os._exit(1)

    gc.freeze()  # Collecting what was inherited would copy its pages, and could close the driver's connections.
    drivers_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver hears Ctrl-C too, and ends us.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    if torch := sys.modules.get("torch"):  # It has read that variable already.
        torch.set_num_threads(1)
    if runs_user_code:
        forget_user_modules()
    prepare(*arguments)
    threading.Thread(target=die_with_driver, daemon=True).start()


def how_it_ended(exit_code: int) -> str:
    if exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        return "was killed, which usually means that memory ran out"
    return f"exited with status {exit_code}" if exit_code >= 0 else f"crashed with {signal.Signals(-exit_code).name}"


_call: Callable[[], Any]  # In the process of `run_apart`.


def run_apart(call: Callable[[], T]) -> T:
    """Its result or its error, from a process of its own."""
    pool = Pool(1, True, _keep, call)
    try:
        return pool.submit(_run_kept).result()
    except BrokenProcessPool:
        raise ProcessEndedError(how_it_ended(pool.exit_code())) from None
    finally:
        pool.close()


def _keep(call: Callable[[], Any]) -> None:
    """A fork inherits it this way, and so needs no pickle of a tokenizer."""
    global _call
    _call = call


def _run_kept() -> Any:
    return _call()
