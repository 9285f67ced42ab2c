import signal
import socket
import subprocess
import sys
import time

WDSPREP = [sys.executable, "-m", "wdsprep"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def wait_for_port(port):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listening, f"port {port}")


def run_cli(*arguments, **options):
    return subprocess.run([*WDSPREP, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def heed_ctrl_c():
    """For `preexec_fn`. A shell's background job ignores SIGINT, and so do its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
