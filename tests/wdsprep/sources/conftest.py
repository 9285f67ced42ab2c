import time
from types import SimpleNamespace

import pytest

from tests.support.fake_hub import FakeHub
from train_io.store import client


@pytest.fixture
def save(tmp_path):
    """Write a file, exactly as given, and return its path."""

    def save(name, data):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return str(path)

    return save


def point_at(hub, tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # It would ask the real Hub.
    monkeypatch.setattr("wdsprep.sources.find.hub.repository.SECONDS_BEFORE_THE_CACHE", 0.01)
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.001)
    hurried = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})  # The library has attempts of its own.
    monkeypatch.setattr("huggingface_hub.utils._http.time", hurried)
    monkeypatch.setattr("huggingface_hub.file_download.time", hurried)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as hub:
        point_at(hub, tmp_path, monkeypatch)
        yield hub
