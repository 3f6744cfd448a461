"""Data goes where the user said, and stays apart from its neighbours'."""

import asyncio
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from tests.support.backends import private_postgres
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import PASSWORD
from treadle.errors import ConfigError, StorageError
from treadle.storage.savers import PostgresSaver, Record, SqliteSaver, open_saver
from treadle.storage.savers.conformance import SaverConformance
from treadle.storage.sql.database import is_postgres
from treadle.storage.sql.postgres import PostgresDatabase
from treadle.storage.sql.postgres_connection import shares_sessions
from treadle.storage.stores import PostgresStore, open_store

NS = ("notes",)


@pytest.fixture
def sql(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def with_path(url, path):
    return f"{url}?options=-csearch_path%3D{path}"


def turn(saver, thread_id="t"):
    lease = saver.acquire(thread_id)
    saver.release(lease, "idle", [Record(lease.head + 1, "", b"")])


def threads_in(sql, schema):
    return [name for (name,) in sql.execute(f"SELECT thread_id FROM {schema}.treadle_threads ORDER BY 1")]


@pytest.mark.parametrize(
    ("schema", "path"), [("tenant", "Tenant,public"), ('"A b"', "%22A%5C%20b%22,public")]
)
def test_a_tenant_shares_nothing_with_public(postgres_url, sql, caplog, schema, path):
    sql.execute(f"CREATE SCHEMA {schema}")
    tenant = with_path(postgres_url, path)
    with PostgresSaver(postgres_url) as saver, PostgresStore(postgres_url) as store:
        turn(saver, "public's")
        store.put(NS, "public's", {"text": "drinking tea"})
        with PostgresSaver(tenant) as own_saver, PostgresStore(tenant) as own_store:
            assert caplog.text.count("To use those in 'public'") == 1
            turn(own_saver, "tenant's")
            own_store.put(NS, "tenant's", {"text": "drinking tea"})
            assert [item.key for item in own_store.search(NS, query="drinks")] == ["tenant's"]
            assert (threads_in(sql, "public"), threads_in(sql, schema)) == (["public's"], ["tenant's"])
            sql.execute(f"DROP SCHEMA {schema} CASCADE")
            with pytest.raises(StorageError, match="does not exist"):
                own_saver.list_threads()
        assert [item.key for item in store.search(NS, query="drinks")] == ["public's"]


def test_a_missing_schema_is_not_skipped(postgres_url, sql):
    with pytest.raises(StorageError, match=r"'tenant'.*CREATE SCHEMA"):
        PostgresSaver(with_path(postgres_url, "tenant,public"))
    assert sql.execute("SELECT to_regclass('treadle_format')").fetchone() == (None,)


def test_a_dictionary_that_a_neighbour_dropped_is_made_again(postgres_url, sql):
    with PostgresStore(postgres_url) as store:
        store.put(NS, "k", {"text": "drinking tea"})
    sql.execute("DROP TEXT SEARCH DICTIONARY treadle_stems CASCADE")
    with PostgresStore(postgres_url) as store:
        assert store.search(NS, query="drinks")[0].score


def test_many_can_make_the_same_tables_at_once(postgres_url):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda kind: kind(postgres_url).close(), [PostgresSaver, PostgresStore] * 3))


def test_a_pool_or_connection_is_followed_to_its_schema(postgres_url, sql):
    sql.execute("CREATE SCHEMA tenant")
    parts = conninfo_to_dict(postgres_url) | {"options": "-c search_path=tenant"}
    habits = {"autocommit": True, "row_factory": dict_row, "prepare_threshold": 0}

    async def given_later():
        return parts

    async def configure(connection):
        await connection.execute("SET search_path = tenant")

    async def async_connection():
        connection = await psycopg.AsyncConnection.connect(postgres_url)
        await configure(connection)
        return connection

    with psycopg.connect(postgres_url, row_factory=dict_row) as connection:
        connection.execute("SET search_path = tenant")
        connection.commit()
        sources = {
            "kwargs": ConnectionPool(
                postgres_url, kwargs={"options": parts["options"], **habits}, open=False
            ),
            "only kwargs": ConnectionPool(kwargs=parts, open=False),
            "callable": AsyncConnectionPool(kwargs=given_later, open=False),
            "configure": ConnectionPool(
                postgres_url, configure=lambda new: new.execute("SET search_path = tenant"), open=False
            ),
            "async configure": AsyncConnectionPool(postgres_url, configure=configure, open=False),
            "connection": connection,
            "async connection": asyncio.run(async_connection()),
        }
        for name, source in sources.items():
            with PostgresSaver(source) as saver:
                turn(saver, name)
        assert connection.info.transaction_status.name == "IDLE"
    asyncio.run(sources["async connection"].close())
    assert threads_in(sql, "tenant") == sorted(sources)
    with pytest.raises(ConfigError, match="closed"):
        PostgresSaver(connection)


def test_a_libpq_string_is_an_address_and_never_a_file(postgres_url, sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = make_conninfo(**conninfo_to_dict(postgres_url))
    with open_saver(text) as saver, open_store(f" {text.replace('=', ' = ')}") as store:
        turn(saver)
        assert PASSWORD not in f"{saver!r} {store!r}"
    assert threads_in(sql, "public") == ["t"]
    mistakes = [(SqliteSaver, text), (SqliteSaver, tmp_path / text), (open_saver, f"{text} nonsense=1")]
    for kind, address in [*mistakes, (open_saver, f"Server=db;Password={PASSWORD}")]:
        with pytest.raises(ConfigError) as refusal:
            kind(address)
        assert PASSWORD not in "".join(traceback.format_exception(refusal.value))
    assert not list(tmp_path.iterdir())
    assert not any(map(is_postgres, ["user=42/threads", "host=web1/threads.db", "data/port=1"]))


def test_writes_follow_a_failover(postgres, postgres_url):
    def make_read_only(server, name, is_read_only):
        server.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {is_read_only}")

    name = postgres_url.rpartition("/")[2]
    with private_postgres() as standby:
        standby.execute(f"CREATE DATABASE {name}")
        PostgresSaver(standby.url(name)).close()
        both = postgres_url.replace(f":{postgres.port}/", f":{postgres.port},127.0.0.1:{standby.port}/")
        with PostgresSaver(both, pool_size=1) as saver:
            turn(saver, "before")
            # The old primary keeps its connections, and refuses writes on them and on new ones.
            make_read_only(postgres, name, True)
            saver._db.execute("SET default_transaction_read_only = on")
            turn(saver, "after")
        assert standby.execute("SELECT thread_id FROM treadle_threads", name) == [("after",)]
    with PostgresSaver(postgres_url) as reader:
        assert [thread.thread_id for thread in reader.list_threads()] == ["before"]
        with pytest.raises(StorageError, match="Name the primary"):
            reader._db.execute("DELETE FROM treadle_threads", patience=0)


@pytest.mark.parametrize("ignored", ["", "options"])
def test_nothing_leaks_through_a_pooler_in_transaction_mode(postgres, postgres_url, sql, ignored):
    def session():
        with psycopg.connect(pooled(postgres_url), autocommit=True) as other:
            left = """SELECT name, setting FROM pg_settings WHERE name != 'application_name'
                UNION ALL SELECT name, '' FROM pg_prepared_statements
                UNION ALL SELECT locktype, '' FROM pg_locks WHERE locktype = 'advisory'"""
            return other.execute(left).fetchall()

    sql.execute("CREATE SCHEMA tenant")
    sql.execute(f"ALTER DATABASE {sql.info.dbname} SET default_transaction_isolation = 'serializable'")
    settings = {"pool_mode": "transaction", "default_pool_size": 1, "ignore_startup_parameters": ignored}
    with pgbouncer(postgres, **settings) as pooled:
        url, before = with_path(pooled(postgres_url), "tenant"), session()
        with PostgresSaver(url) as saver, PostgresSaver(url) as other, PostgresStore(url) as store:
            for _ in range(8):
                turn(saver)
                turn(other)
                store.put(NS, "k", {"text": "tea"})
            assert store.search(NS, query="tea")[0].score
            assert saver._db.execute("SHOW enable_seqscan") == [("off",)]
            assert saver._db.execute("SHOW transaction_isolation") == [("read committed",)]
            assert session() == before
    assert threads_in(sql, "tenant") == ["t"]


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_a_poolers_mode_is_found_out(postgres, postgres_url, mode):
    with pgbouncer(postgres, pool_mode=mode) as pooled:
        database = PostgresDatabase(pooled(postgres_url), None, 1)
        with database.connect() as one, database.connect() as other:
            assert shares_sessions(one, other) == (mode == "transaction")


@pytest.fixture(scope="module")
def pooled_url(postgres):
    with pgbouncer(postgres, pool_mode="transaction", default_pool_size=3) as pooled:
        yield pooled(postgres.create_database())


class TestBehindPgBouncer(SaverConformance):
    @pytest.fixture
    def saver(self, pooled_url):
        with PostgresSaver(pooled_url) as saver:
            for table in ("treadle_records", "treadle_threads"):
                saver._db.execute(f"DELETE FROM {table}")
            yield saver
