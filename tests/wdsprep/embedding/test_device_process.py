"""Real device processes. Those that import torch are slow."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tests.support.processes import heed_ctrl_c, wait_until
from wdsprep.errors import WdsprepError
from wdsprep.execution import device_process
from wdsprep.execution.job import Job

# It has no main guard, and has used torch's threads, after which a fork of it would hang in torch.
SCRIPT = """\
import json, sys
import torch
import wdsprep, wdsprep.stages.arrange

print("started", float((torch.ones(500, 500) @ torch.ones(500, 500)).mean()), flush=True)
wdsprep.stages.arrange.EMBEDDED_ROWS_A_SEGMENT = 4
try:
    wdsprep.write(json.loads(sys.argv[1]), sys.argv[2], workers=2)
except KeyboardInterrupt:
    sys.exit(130)
"""


def introduce(job, device):
    return f"{job.fingerprint} {device} {os.getpid()}".encode()


def divide_by_zero(job, device):
    return 1 / 0


def sleep(job, device):
    time.sleep(600)


def test_a_process_answers_beside_a_long_task_ignores_ctrl_c_and_reports_its_death(monkeypatch):
    monkeypatch.setattr(device_process, "_SLOW_IMPORTS", [])
    with contextlib.closing(device_process.DeviceProcess()) as process:
        process.assign(Job(None, "abc", None, None, None, None), "cuda:1")
        long_task = process.submit(sleep)
        fingerprint, device, pid = process.submit(introduce).result(60).decode().split()
        assert (fingerprint, device) == ("abc", "cuda:1")
        os.kill(int(pid), signal.SIGINT)
        with pytest.raises(ZeroDivisionError, match="in divide_by_zero"):
            process.submit(divide_by_zero).result(60)
        os.kill(int(pid), signal.SIGKILL)
        with pytest.raises(WdsprepError, match="the process for cuda:1 was killed"):
            long_task.result(60)
        with pytest.raises(WdsprepError, match="was killed"):
            process.submit(introduce)


def test_a_process_that_was_started_early_and_never_needed_is_ended():
    before = set(psutil.Process().children())
    with device_process.head_start():
        (child,) = set(psutil.Process().children()) - before
    assert not child.is_running()


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["kill", "ctrl-c"])
def test_a_stopped_script_leaves_no_process_and_its_rerun_keeps_the_finished_vectors(tmp_path, clip, stop):
    from tests.support.encoders import reference_vectors
    from tests.wdsprep.embedding.conftest import recipe
    from tests.wdsprep.support import column

    texts, out = [f"photo {number}" for number in range(2000)], tmp_path / "out"
    settings = recipe(tmp_path, [{"text": text} for text in texts], embed={"v": clip}, shuffle=False)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", json.dumps(settings), out]
    driver = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0, preexec_fn=heed_ctrl_c)
    try:
        wait_until(lambda: len(list(out.rglob("embed-*.done"))) >= 20, "some vectors", 240)
        children = psutil.Process(driver.pid).children()
        if stop == "kill":
            driver.kill()
        else:
            os.killpg(driver.pid, signal.SIGINT)
        assert "Traceback" not in driver.communicate(timeout=60)[1]
    finally:
        driver.kill()
    assert driver.returncode == {"kill": -signal.SIGKILL, "ctrl-c": 130}[stop]
    assert len(children) == 3
    wait_until(lambda: all(map(has_ended, children)), "the end of every process", 20)

    finished = len(list(out.rglob("embed-*.done")))
    rerun = subprocess.run(command, capture_output=True, text=True, check=True)
    assert rerun.stdout == "started 500.0\n"
    ran = int(re.search(r"and ([\d,]+) ran now", rerun.stderr)[1].replace(",", ""))
    assert 500 - finished < ran <= 2 * (500 - finished) + 1  # To prepare and embed the rest, and for the shard.
    np.testing.assert_allclose(column(out, "v")[::20], reference_vectors(clip, texts[::20]), atol=2e-5)
