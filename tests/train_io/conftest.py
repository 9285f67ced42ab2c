import multiprocessing

import pytest

from train_io.loading import schedule
from train_io.store import client

multiprocessing.set_forkserver_preload(["train_io.loader"])  # Else each such worker would import torch.


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def small_windows(monkeypatch):
    """Windows of about 20 rows a rank, so that a small dataset has many."""
    monkeypatch.setattr(schedule, "WINDOW_BYTES", 20 << 10)


@pytest.fixture
def forked_workers():
    """For workers that must inherit a patch or a local function. From Python 3.14 on, they do not by default."""
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)
