import pytest

from wdsprep.exports import ids, plan


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    """A few dozen rows take several chunks and files."""
    monkeypatch.setattr(plan, "CHUNK_BYTES", 12_000)
    monkeypatch.setattr(plan, "FILE_BYTES", 60_000)
    monkeypatch.setattr(ids, "_ENTRIES_AT_ONCE", 7)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
