"""A pytest plugin whose fixtures run a test on each back end."""

import os

import pytest

from tests.support.postgres import PostgresServer, PostgresUnavailable
from treadle.storage import savers, stores

BACKENDS = ["memory", "sqlite", "postgres"]


def private_postgres(**options):
    """A server to enter with `with`. A test that stops or restarts PostgreSQL needs one of its own."""
    try:
        return PostgresServer(**options)
    except PostgresUnavailable as reason:
        if os.environ.get("TREADLE_REQUIRE_SERVICES") == "1":
            pytest.fail(f"{reason}, and TREADLE_REQUIRE_SERVICES is set")
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def postgres():
    with private_postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """A SQLite path or a PostgreSQL URL, as text, with nothing in it yet."""
    return (
        str(tmp_path / "treadle.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    )


@pytest.fixture(scope="session")
def _emptied_url(postgres):
    """Gives the URL of one database, emptied of some tables' rows. That is far quicker than a new one."""
    import psycopg

    url = postgres.create_database()
    with psycopg.connect(url, autocommit=True) as connection:

        def emptied(*tables):
            for table in tables:
                if connection.execute("SELECT to_regclass(%s)", [table]).fetchone()[0]:
                    connection.execute(f"DELETE FROM {table}")
            return url

        yield emptied


@pytest.fixture(params=BACKENDS)
def saver(request, tmp_path):
    if request.param == "postgres":
        url = request.getfixturevalue("_emptied_url")("treadle_records", "treadle_threads")
        made = savers.PostgresSaver(url)
    else:
        made = (
            savers.InMemorySaver() if request.param == "memory" else savers.SqliteSaver(tmp_path / "saver.db")
        )
    with made:
        yield made


@pytest.fixture(params=BACKENDS)
def make_store(request, tmp_path):
    """Opens the back end's store with the given options."""
    if request.param == "postgres":
        kind, where = stores.PostgresStore, [request.getfixturevalue("_emptied_url")("treadle_items")]
    elif request.param == "sqlite":
        kind, where = stores.SqliteStore, [tmp_path / "store.db"]
    else:
        kind, where = stores.InMemoryStore, []
    opened = []

    def make(**options):
        opened.append(kind(*where, **options))
        return opened[-1]

    yield make
    for store in opened:
        store.close()


@pytest.fixture
def store(make_store):
    return make_store()
