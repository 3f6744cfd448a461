"""Every test gets its server from `serve`. To test another way of executing runs, add it to DEPLOYMENTS."""

from contextlib import contextmanager

import pytest

from tests.server.graphs import GRAPHS, MODELS
from tests.support.fleet import Fleet
from tests.support.server import eventually, serving


@contextmanager
def _on_sqlite(request, graphs, **options):
    db = request.getfixturevalue("tmp_path_factory").mktemp("served") / "treadle.db"
    with serving(graphs, db=db, **options) as server:
        server.db = db
        yield server


@contextmanager
def _on_postgres(request, graphs, **options):
    db = request.getfixturevalue("postgres").create_database()
    with serving(graphs, db=db, **options) as server:
        server.db = db
        yield server


@contextmanager
def _with_a_worker(request, graphs, **options):
    if graphs is not GRAPHS:
        pytest.skip("a worker is another process, and has only the graphs of tests.server.graphs")
    with _on_postgres(request, graphs, queue=True, **options) as server, Fleet(server.db) as fleet:
        fleet.worker_for("tests.server.graphs", options.get("limits"))
        yield server


DEPLOYMENTS = {"sqlite": _on_sqlite, "postgres": _on_postgres, "queue": _with_a_worker}


@pytest.fixture(scope="module", params=DEPLOYMENTS)
def serve(request):
    """Gives a context manager for a server on a new database, with the options of `create_app`."""
    return lambda graphs=GRAPHS, **options: DEPLOYMENTS[request.param](request, graphs, **options)


@pytest.fixture(scope="module")
def api(serve):
    """One server that a file's tests share, each on threads of its own. It uses CPU while it idles."""
    with serve(models=MODELS) as server:
        yield server


class Jobs:
    """Runs of the graph `job`, which wait in their second node until they are released."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "trace").touch()

    def input(self, name):
        return {"name": name, "folder": str(self._folder)}

    def release(self, *names):
        for name in names:
            (self._folder / name).touch()

    def trace(self):
        return (self._folder / "trace").read_text().splitlines()

    def held(self, name, times=1):
        eventually(lambda: self.trace().count(f"{name} hold") >= times)


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)
