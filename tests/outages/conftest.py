import math

import pytest

from tests.outages import clock
from tests.support.shards import write_counting
from train_io.store import client


@pytest.fixture(autouse=True)
def short_clock(monkeypatch):
    clock.shorten(monkeypatch.setattr)
    monkeypatch.setattr(client, "_warned_at", -math.inf)


@pytest.fixture(scope="session")
def counting(tmp_path_factory):
    """600 counting rows."""
    return write_counting(tmp_path_factory.mktemp("counting"), [250, 200, 150])


@pytest.fixture
def on_s3(counting, s3, bucket):
    s3.put(f"{counting}/", f"{bucket}/data", recursive=True)
    return f"{bucket}/data"
