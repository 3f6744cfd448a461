import pytest

from treadle.storage.savers import SqliteSaver
from treadle.storage.savers.conformance import SaverConformance


class TestEachSaver(SaverConformance):
    pass


class TestSqliteInMemory(SaverConformance):
    @pytest.fixture
    def saver(self):
        with SqliteSaver(":memory:") as empty:
            yield empty
