import pytest

from tests.wdsprep.support import shrink


@pytest.fixture
def small_units(monkeypatch):
    shrink(monkeypatch.setattr)
