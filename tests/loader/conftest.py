import pytest

from tests.support.shards import write_counting
from train_io import client, schedule


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def small_windows(monkeypatch):
    """Windows of about 20 rows a rank, so that a small dataset has many."""
    monkeypatch.setattr(schedule, "WINDOW_BYTES", 20 << 10)


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """1,003 counting rows."""
    return write_counting(tmp_path_factory.mktemp("uneven"), [400, 3, 250, 1, 349])


@pytest.fixture
def upload(s3, bucket):
    def put(folder):
        s3.put(f"{folder}/", f"{bucket}/data", recursive=True)
        return f"{bucket}/data"

    return put
