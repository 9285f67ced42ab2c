from tests.sources.conftest import hub
from tests.writer.conftest import small_units

__all__ = ["hub", "small_units"]
