import pytest

from tests.writer.support import shrink


@pytest.fixture
def small_units(monkeypatch):
    shrink(monkeypatch.setattr)
