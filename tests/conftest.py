import gc
import os
import sys

import pytest

from tests.support.drivers import AsyncDriver, SyncDriver

# Many tests start a process, and one that must compile the SDKs anew takes several times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest_plugins = ["tests.support.backends"]

LONGEST = ("tests/fleet/test_workers.py", "tests/server/test_inspector.py", "tests/test_docs.py")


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


def pytest_collection_modifyitems(items):
    """A file runs in one process, so a long one that starts late leaves the others idle at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    # What is imported by now stays, so the collector need not walk it again and again.
    gc.freeze()
