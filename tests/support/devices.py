"""A real device process takes seconds to import torch. Here its loop runs in a thread, which has torch already."""

import contextlib
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection

import pytest

from wdsprep.execution import device_process, models
from wdsprep.sources.user_functions import MODULE_PREFIX


class ThreadForProcess:
    def __init__(self, far_end):
        self._socket = socket.socket(fileno=os.dup(far_end.fileno()))
        self._thread = threading.Thread(target=self._serve, args=[Connection(os.dup(far_end.fileno()))], daemon=True)
        self._thread.start()

    def _serve(self, connection):
        with connection, contextlib.suppress(EOFError, OSError):
            device_process.serve(connection.recv_bytes, connection)
        _forget_what_was_loaded()

    def kill(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self):
        """The driver and its listener may both call this at once."""
        self._thread.join()
        self._socket.close()
        return 0


def _forget_what_was_loaded():
    """As the end of a process would."""
    models._embedders.clear()
    for name in sys.modules.copy():
        if name.startswith(MODULE_PREFIX):
            sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def devices_in_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_process, "_launch", ThreadForProcess)
        yield
