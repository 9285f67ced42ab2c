import multiprocessing

import pytest

from tests.loader.helpers import FIRST_ID
from tests.support.shards import write_counting
from train_io import client, schedule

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


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """1,003 counting rows."""
    return write_counting(tmp_path_factory.mktemp("uneven"), [400, 3, 250, 1, 349])


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    """Datasets of 3,000, 17 and 400 rows, which count from 0, 10,000 and 20,000."""
    folder, sizes = tmp_path_factory.mktemp("three"), [[900, 2100], [17], [200, 200]]
    return [
        write_counting(folder / str(number), shards, first=number * FIRST_ID, source_names=[f"source {number}"])
        for number, shards in enumerate(sizes)
    ]


@pytest.fixture
def upload(s3, bucket):
    def put(folder):
        s3.put(f"{folder}/", f"{bucket}/data", recursive=True)
        return f"{bucket}/data"

    return put
