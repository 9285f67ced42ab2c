"""One writer an output, with no lock to clear after a kill.

A writer leaves a claim and then lists the claims. Alone, it holds the output and keeps changing its claim. A claim
whose process is gone, or that stays unchanged for long, is removed. This needs no conditional write, which some
stores ignore, and no agreement between clocks. Only a rival removes a claim, so an outage alone never ends a lease.
"""

import contextlib
import copy
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import msgspec
import psutil

from train_io.errors import DatasetError, NotFoundError
from train_io.format.manifest import PRIVATE_FOLDER
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.storage.folder import Folder

CLAIMS_FOLDER = f"{PRIVATE_FOLDER}/writers"
BEAT_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
_RELEASE_SECONDS = 3.0  # The most that a failing store holds up a writer's end.
_POLL_SECONDS = 0.2


class _Claim(msgspec.Struct, frozen=True):
    host: str
    pid_space: str
    pid: int
    started: float
    beat: int = 0  # Zero until it holds the output.


def _own_claim() -> _Claim:
    pid_space = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        pid_space = boot.read().strip() + os.readlink("/proc/self/ns/pid")
    return _Claim(socket.gethostname(), pid_space, os.getpid(), psutil.Process().create_time())


def _is_running(claim: _Claim) -> bool | None:
    """None where only its beat can tell."""
    own = _own_claim()
    if (claim.host, claim.pid_space) != (own.host, own.pid_space) or claim.pid == own.pid:
        return None
    try:
        process = psutil.Process(claim.pid)
        return abs(process.create_time() - claim.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


class Lease:
    """It pickles, so that tasks can check it."""

    def __init__(self, output: Folder) -> None:
        self._output, self._id = output, uuid.uuid4().hex
        self._name = f"{CLAIMS_FOLDER}/{self._id}"

    def output(self) -> Folder:
        """The output, where a change that had to wait for the store is made only if no rival took over meanwhile."""
        folder = copy.copy(self._output)
        folder.before_retry = self.check
        return folder

    def check(self) -> None:
        self._check(self._output)

    def _check(self, output: Folder) -> None:
        try:
            output.size(self._name)
        except NotFoundError:
            raise WdsprepError(
                f"this writer's claim on {self._output} is gone: another took over while it stalled, or this "
                "machine does not share that folder. Run the same command again."
            ) from None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        stop = threading.Event()
        beating = threading.Thread(target=self._beat, args=(stop,), daemon=True)
        try:
            self._acquire()
            beating.start()
            yield
        finally:
            stop.set()
            releasing = threading.Thread(target=self._release, args=(beating,), daemon=True)
            releasing.start()
            releasing.join(_RELEASE_SECONDS)

    def _release(self, beating: threading.Thread) -> None:
        if beating.is_alive():
            beating.join(_RELEASE_SECONDS / 2)  # A beat that landed after the removal would bring the claim back.
        with contextlib.suppress(DatasetError, WdsprepError):  # It expires by itself.
            Folder(self._output.url, self._output.options, _RELEASE_SECONDS).remove([self._name])

    def _write(self, output: Folder, beat: int) -> None:
        output.write(self._name, msgspec.json.encode(msgspec.structs.replace(_own_claim(), beat=beat)))

    def _beat(self, stop: threading.Event) -> None:
        # No request is tried again: a write long after its check could bring back a claim that a rival has removed.
        output, beat = Folder(self._output.url, self._output.options, patience=0), 1
        while not stop.wait(BEAT_SECONDS):
            beat += 1
            with contextlib.suppress(DatasetError, WdsprepError):  # The run's own requests report what is wrong.
                self._check(output)
                if not stop.is_set():
                    self._write(output, beat)

    def _acquire(self) -> None:
        while True:
            self._write(self._output, 0)
            rivals = [name for name in self._output.listing(CLAIMS_FOLDER) if name != self._id]
            if not rivals:
                self._write(self._output, 1)
                return
            self._output.remove([self._name])
            for rival in rivals:
                self._outlast(f"{CLAIMS_FOLDER}/{rival}")
            time.sleep(random.uniform(0, 0.1))  # Two that claimed together must not do so again.

    def _outlast(self, name: str) -> None:
        """Return when a rival's claim is gone, or raise if that rival is at work."""
        first_beat, waited, told = None, 0.0, False
        while waited < EXPIRY_SECONDS:
            start = time.monotonic()
            try:
                claim = msgspec.json.decode(self._output.read(name), type=_Claim)
            except NotFoundError:
                return
            except ValueError:  # A loss of power left it empty.
                break
            if (running := _is_running(claim)) is False:
                break
            first_beat = claim.beat if first_beat is None else first_beat
            if claim.beat != first_beat or (running and claim.beat):
                raise WdsprepError(
                    f"another writer (process {claim.pid} on {claim.host}) is writing {self._output}. "
                    "Wait for it, stop it, or choose another output."
                )
            if waited > 2 * BEAT_SECONDS and not told:
                note(f"Waiting up to {EXPIRY_SECONDS:.0f} s to be sure that the writer on {claim.host} has stopped.")
                told = True
            time.sleep(_POLL_SECONDS)
            # An outage does not count: it keeps the rival from beating, too.
            waited += min(time.monotonic() - start, 2 * _POLL_SECONDS)
        self._output.remove([name])
