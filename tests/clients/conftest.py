from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.clients.deployments import deployed
from tests.support.node import Node


@pytest.fixture(scope="package")
def node():
    with closing(Node()) as running:
        yield running


@pytest.fixture(scope="package")
def deployment(request):
    """Gives the one server of a kind that the tests of LangGraph's clients share."""
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(deployed(request, kind)))


@pytest.fixture(params=["owners", "fleet"])
def shared(request, deployment):
    """A server with an auth hook: on SQLite, and as a fleet on PostgreSQL."""
    return deployment(request.param)


@pytest.fixture
def ada(shared, request):
    """An end user whom no other test knows."""
    return shared.user(f"ada-{request.node.originalname}")
