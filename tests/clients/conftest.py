from contextlib import closing

import pytest

from tests.support.node import Node


@pytest.fixture(scope="session")
def node():
    with closing(Node()) as running:
        yield running
