import gc
import os
import sys

import pytest

from tests.support import collector
from tests.support.drivers import AsyncDriver, SyncDriver
from tests.support.forking import forking_with

# Many tests start a process, and one that must compile the SDKs anew takes several times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Or importing NumPy starts a thread for each core, and they spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

forking_with(collector.__name__)

pytest_plugins = ["tests.support.backends", "tests.support.scheduling", "tests.support.time_limits"]


@pytest.fixture(params=[SyncDriver, AsyncDriver], ids=["sync", "async"])
def drive(request):
    """Calls a graph through its blocking methods, or through their async twins."""
    return request.param()


@pytest.fixture(autouse=True, scope="session")
def no_tiktoken_download():
    def refuse(name):
        raise ConnectionError("The tests use no network.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiktoken.get_encoding", refuse)
        yield


@pytest.fixture(autouse=True, scope="module")
def survivors_frozen():
    """What outlives a file is mostly imports, which the collector need not walk again."""
    yield
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    gc.freeze()
