import os
import sys

import pytest

from tests.support.drivers import AsyncDriver, SyncDriver

# Many tests start a process, and one that must compile the SDKs anew takes several times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest_plugins = ["tests.support.backends"]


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
