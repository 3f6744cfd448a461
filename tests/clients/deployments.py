"""Servers for the graphs of chat_graphs.py: with no auth hook, with one, and as a fleet with one."""

from contextlib import ExitStack, contextmanager

from tests.clients.chat_graphs import GRAPHS
from tests.support.fleet import Fleet
from tests.support.server import serving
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
        server = stack.enter_context(serving(GRAPHS, db=db, auth=auth, queue=kind == "fleet"))
        if kind == "fleet":
            stack.enter_context(Fleet(db)).worker_for("tests.clients.chat_graphs")
        server.kind, server.db = kind, db
        yield server
