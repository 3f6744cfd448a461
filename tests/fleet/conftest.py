import psycopg
import pytest

from tests.server.conftest import Jobs
from tests.support.fleet import Fleet

SERVED = [f"tests.server.graphs:{name}" for name in ("job", "stuck", "chat", "questions", "counter")]
TARGETS = [*SERVED, "tests.fleet.graphs:poison", "tests.fleet.graphs:laptop"]


@pytest.fixture(scope="package")
def servers(postgres):
    """Two, with no worker. Each test starts its own."""
    with Fleet(postgres.create_database(), *TARGETS) as shared:
        both = shared.server(), shared.server()
        both[0].db = shared.url
        yield both


@pytest.fixture
def sql(servers):
    def execute(statement):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None

    with psycopg.connect(servers[0].db, autocommit=True) as connection:
        yield execute


@pytest.fixture
def fleet(servers, sql):
    with Fleet(servers[0].db, *TARGETS) as started:
        yield started
    sql("DELETE FROM treadle_workers")


@pytest.fixture
def time_passes(sql):
    """Ages heartbeats and leases, to spare a test the seconds in which they lapse."""

    def age(how_long="5 seconds"):
        sql(f"UPDATE treadle_workers SET seen_at = seen_at - interval '{how_long}'")
        sql("UPDATE treadle_threads SET expires_at = expires_at - interval '5 seconds'")
        sql("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = current_database() AND application_name ~ '^treadle (worker|holder) '""")

    return age


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)
