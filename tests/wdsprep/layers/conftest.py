import pytest

from tests.wdsprep.layers.support import of_number, write_base, write_layer


@pytest.fixture(scope="module", autouse=True)
def quick_devices(devices_in_threads):
    pass


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def with_columns(base):
    return write_layer(base, base.parent / "columns", embed={"new": of_number()})
