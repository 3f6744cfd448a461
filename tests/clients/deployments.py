"""Servers for the graphs of chat_graphs.py: with no auth hook, with one, and as a fleet with one."""

from contextlib import ExitStack, contextmanager

from tests.clients.chat_graphs import GRAPHS, MODELS
from tests.support.fleet import Fleet
from tests.support.server import Endpoint, serving
from treadle.server import OPERATOR


def caller_of(request):
    key = request.headers.get("x-api-key")
    return OPERATOR if key == "operator" else key


@contextmanager
def deployed(request, kind):
    with ExitStack() as stack:
        if kind == "fleet":
            db = request.getfixturevalue("postgres").create_database()
        else:
            db = request.getfixturevalue("tmp_path_factory").mktemp("served") / "treadle.db"
        auth = None if kind == "open" else caller_of
        server = stack.enter_context(serving(GRAPHS, db=db, auth=auth, models=MODELS, queue=kind == "fleet"))
        if kind == "fleet":
            stack.enter_context(Fleet(db)).worker_for("tests.clients.chat_graphs")
        server.kind, server.db = kind, db

        def user(name):
            endpoint = Endpoint(server.url, {"x-api-key": name})
            stack.enter_context(endpoint.http)
            return endpoint

        server.user = user
        yield server
