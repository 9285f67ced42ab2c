from tests.wdsprep.conftest import small_units
from tests.wdsprep.sources.conftest import hub

__all__ = ["hub", "small_units"]
