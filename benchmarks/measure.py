"""Runs a whole command, and watches its tree of processes. Linux only."""

import contextlib
import json
import os
import re
import select
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
CORES = len(os.sched_getaffinity(0))
SECONDS_BETWEEN_LOOKS = 0.1
ENVIRONMENT = {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT["PYTHONDONTWRITEBYTECODE"] = ""  # Or every start would compile its imports again.


@dataclass
class Run:
    seconds: float = 0
    tree_bytes: int = 0  # The highest sum of resident memory. Pages that processes share count once for each.
    process_bytes: int = 0  # The peak of the largest process.
    cpu_seconds: float = 0
    main_cpu_seconds: float = 0  # Of the first process alone.
    said: dict[str, Any] = field(default_factory=dict)  # What a driver printed after "RESULT".

    def add(self, later: "Run") -> None:
        self.seconds += later.seconds
        self.cpu_seconds += later.cpu_seconds
        self.main_cpu_seconds += later.main_cpu_seconds
        self.tree_bytes = max(self.tree_bytes, later.tree_bytes)
        self.process_bytes = max(self.process_bytes, later.process_bytes)


def measure(command: list[Any], *, environment: dict[str, str] | None = None, cores: int = CORES) -> Run:
    allowed, run = sorted(os.sched_getaffinity(0))[:cores], Run()
    cpu_seconds: dict[int, float] = {}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | ENVIRONMENT | (environment or {}),
            stdout=log,
            stderr=log,
            preexec_fn=None if cores == CORES else lambda: os.sched_setaffinity(0, allowed),
        )
        main = psutil.Process(process.pid)
        # Without reaping it, so that its times can be read once more after it ends.
        while not _ends_within(process.pid, SECONDS_BETWEEN_LOOKS):
            _look(main, run, cpu_seconds)
        run.seconds = time.perf_counter() - start
        times = main.cpu_times()
        process.wait()
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} ended with status {process.returncode}:\n{output[-3000:]}")
    run.main_cpu_seconds = cpu_seconds[main.pid] = times.user + times.system
    # The kernel's count is exact, but misses descendants that nobody waited for.
    run.cpu_seconds = max(sum(cpu_seconds.values()), run.main_cpu_seconds + times.children_user + times.children_system)
    if found := re.search(r"RESULT (\{.*\})", output):
        run.said = json.loads(found[1])
    return run


def _ends_within(pid: int, seconds: float) -> bool:
    handle = os.pidfd_open(pid)
    try:
        return bool(select.select([handle], [], [], seconds)[0])
    finally:
        os.close(handle)


def _look(main: psutil.Process, run: Run, cpu_seconds: dict[int, float]) -> None:
    resident = 0
    for process in [main, *main.children(recursive=True)]:
        with contextlib.suppress(psutil.Error, OSError, KeyError):  # It has just ended.
            memory = memory_of(process.pid)
            resident += memory["VmRSS"]
            run.process_bytes = max(run.process_bytes, memory["VmHWM"])
            cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
    run.tree_bytes = max(run.tree_bytes, resident)


def memory_of(pid: int) -> dict[str, int]:
    status = Path(f"/proc/{pid}/status").read_text()
    return {name: int(size) * 1024 for name, size in re.findall(r"(Vm\w+):\s+(\d+) kB", status)}
