import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import psycopg
import pytest
from psycopg_pool import ConnectionPool

from tests.support.backends import private_postgres
from tests.support.postgres import PASSWORD
from tests.support.server import eventually
from treadle.errors import ConfigError, StorageError, ThreadBusyError
from treadle.storage.log.backend import Letter
from treadle.storage.savers import PostgresSaver, Record
from treadle.storage.savers import postgres as statements
from treadle.storage.sql.postgres import digest
from treadle.storage.stores import PostgresStore


class LossyLink:
    """Relays to the test server. Once armed, it drops the connection in place of a commit's reply."""

    def __init__(self, port):
        self.armed = False
        self.after_loss = lambda: None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, port):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if self.armed and data.endswith(b"Z\0\0\0\5I"):  # ReadyForQuery, outside a transaction
                    self.armed = False
                    self.after_loss()
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def sql(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def wait_until_blocked(postgres):
    while not postgres.execute("SELECT 1 FROM pg_locks WHERE NOT granted"):
        time.sleep(0.005)


def test_a_lost_acknowledgement_neither_fails_nor_repeats_a_write(postgres, postgres_url):
    link = LossyLink(postgres.port)
    relayed = postgres_url.replace(f":{postgres.port}/", f":{link.port}/")

    def lossily(write, *args):
        link.armed = True
        result = write(*args)
        assert not link.armed
        return result

    with (
        PostgresSaver(relayed, pool_size=1, lease_seconds=3600) as saver,
        PostgresSaver(postgres_url) as rival,
    ):
        saver._renew = lambda thread_ids: None
        saver.read("t")
        records = [Record(seq, "", b"%d" % seq) for seq in (1, 2, 3)]
        lease = lossily(saver.acquire, "t")
        lossily(saver.append, lease, records[:1])
        lossily(saver.rewrite, lease, records[:2])
        link.after_loss = lambda: rival.acquire("t")
        lossily(saver.release, lease, "idle", records[2:])
        assert saver.read("t") == records[::-1]
        assert saver.get_thread("t").status == "busy"
        with pytest.raises(ThreadBusyError):
            lossily(saver.append, lease, [Record(3, "", b"another")])
    link.close()


def test_a_takeover_that_waited_for_an_append_sees_it(postgres, postgres_url, sql):
    with PostgresSaver(postgres_url, lease_seconds=0.1) as slow, PostgresSaver(postgres_url) as rival:
        slow._renew = lambda thread_ids: None
        lease = slow.acquire("t")
        sql.execute("UPDATE treadle_threads SET expires_at = now()")
        with ThreadPoolExecutor() as pool, sql.transaction():
            sql.execute(statements._APPEND, slow._values(lease, [Record(1, "", b"")]) | {"seconds": -3600})
            takeover = pool.submit(rival.acquire, "t")
            wait_until_blocked(postgres)
        assert takeover.result().head == 1


def test_an_append_that_waited_for_a_takeover_is_refused(postgres, postgres_url, sql):
    with PostgresSaver(postgres_url) as saver:
        lease = saver.acquire("t")
        with ThreadPoolExecutor() as pool, sql.transaction():
            sql.execute("UPDATE treadle_threads SET epoch = epoch + 1, holder = 'rival'")
            append = pool.submit(saver.append, lease, [Record(1, "", b"")])
            wait_until_blocked(postgres)
        assert isinstance(append.exception(), ThreadBusyError)
        assert saver.read("t") == []


def test_a_long_lease_is_written_only_when_partly_spent(postgres_url, sql):
    def left():
        rows = sql.execute("SELECT thread_id, extract(epoch FROM expires_at - now()) FROM treadle_threads")
        return {thread_id: round(seconds / 100) for thread_id, seconds in rows}

    with PostgresSaver(postgres_url, lease_seconds=1000) as holder:
        renew, holder._renew = holder._renew, lambda thread_ids: None
        for name, seconds in {"fresh": 800, "spent": 600, "ahead": 5000}.items():
            holder.acquire(name)
            expire = "UPDATE treadle_threads SET expires_at = now() + %s * interval '1s' WHERE thread_id = %s"
            sql.execute(expire, [seconds, name])
        renew(["fresh", "spent", "ahead"])
        assert left() == {"fresh": 8, "spent": 10, "ahead": 10}


@pytest.mark.parametrize("ending", ["frozen", "dead"])
def test_a_quiet_saver_keeps_its_thread_with_no_write_for_as_long_as_it_has_a_pulse(
    postgres_url, sql, ending
):
    with statements.QuietSaver(postgres_url, pool_size=1) as holder, PostgresSaver(postgres_url) as rival:
        renew, holder._renew = holder._renew, lambda thread_ids: None
        lease = holder.acquire("t")
        assert (rival.get_thread("t").status, rival.acquire("t")) == ("busy", None)
        aged = sql.execute("UPDATE treadle_threads SET expires_at = now() + '25 s' RETURNING xmin").fetchall()
        renew([])
        assert (rival.get_thread("t").status, rival.acquire("t")) == ("busy", None)
        assert sql.execute("SELECT xmin FROM treadle_threads").fetchall() == aged

        if ending == "frozen":
            holder._heartbeat_db.execute(
                statements._PULSE.replace("now()", "now() - interval '5 s'"),
                [statements._session_of(holder._holder)],
            )
        else:
            holder._heartbeat_db.disconnect()
        eventually(lambda: rival.get_thread("t").status == "error")
        assert [len(rival.list_threads(status=status)) for status in ("busy", "error")] == [0, 1]
        assert rival.post("t", Letter("id", b"")) == "error"
        assert rival.acquire("t").epoch == lease.epoch + 1


def test_a_step_of_the_clock_starts_a_rivals_watch_afresh(postgres_url, sql):
    """A live holder may leave its lease unwritten for longer than an overdue lease is watched."""
    with PostgresSaver(postgres_url, lease_seconds=1000) as holder, PostgresSaver(postgres_url) as rival:
        holder._renew = lambda thread_ids: None
        holder.acquire("t")
        assert rival.acquire("t") is None
        rival._watches["t"]._silence = 200
        execute, queries = rival._db.execute, count()

        def an_hour_later(query, *values):
            rows = execute(query.replace("now()", "(now() + interval '1 hour')"), *values)
            if next(queries) == 1:  # The holder's next beat comes only now.
                sql.execute("UPDATE treadle_threads SET expires_at = expires_at + interval '1 hour'")
            return rows

        rival._db.execute = an_hour_later
        assert rival.acquire("t") is None


def test_heartbeats_go_on_while_the_pool_is_busy(postgres_url, sql):
    def expiry():
        return sql.execute("SELECT expires_at FROM treadle_threads").fetchone()

    def hog(connection):
        first = expiry()
        while expiry() == first:
            time.sleep(0.005)

    with PostgresSaver(postgres_url, pool_size=1, lease_seconds=0.1) as saver:
        saver.acquire("t")
        saver._db.run(hog)


def test_a_run_rides_out_a_crash_of_the_server():
    with private_postgres(synchronous_commit="off") as server, PostgresSaver(server.url()) as saver:
        lease = saver.acquire("t")
        saver.append(lease, [Record(1, "", b"before")])
        server.stop(crash=True)
        with pytest.raises(StorageError, match="Check that the server is up"):
            saver._db.execute("SELECT 1", patience=0)
        with ThreadPoolExecutor() as pool:
            release = pool.submit(saver.release, lease, "idle", [Record(2, "", b"after")])
            time.sleep(0.3)
            server.start()
            release.result()
        assert [record.body for record in saver.read("t")] == [b"after", b"before"]


def test_a_full_disk_is_explained_and_leaves_the_thread_free(postgres_url, sql):
    with PostgresSaver(postgres_url) as saver, PostgresSaver(postgres_url) as other:
        sql.execute("""
            CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS
                'BEGIN RAISE disk_full USING MESSAGE = ''No space left on device''; END';
            CREATE TRIGGER no_room BEFORE INSERT ON treadle_records
            FOR EACH ROW EXECUTE FUNCTION no_room()""")
        with pytest.raises(StorageError, match="No space left"):
            saver.release(saver.acquire("t"), "idle", [Record(1, "", b"")])
        assert other.acquire("t").head == 0


@pytest.mark.parametrize(
    ("kind", "table"),
    [(PostgresSaver, "checkpoints (checkpoint_ns text)"), (PostgresStore, "store (prefix text)")],
)
def test_foreign_and_newer_databases_are_refused(postgres_url, sql, kind, table):
    sql.execute(f"CREATE TABLE {table}; CREATE SCHEMA apart")
    with pytest.raises(StorageError, match="LangGraph"):
        kind(postgres_url)
    assert sql.execute("SELECT to_regclass('treadle_format')").fetchone() == (None,)
    apart = f"{postgres_url}?options=-csearch_path%3Dapart"
    kind(apart).close()
    sql.execute("UPDATE apart.treadle_format SET version = 99")
    with pytest.raises(StorageError, match=r"version 99.*Upgrade"):
        kind(apart)


def test_the_password_is_never_shown(postgres, postgres_url):
    with PostgresSaver(postgres_url) as saver, PostgresStore(postgres_url) as store:
        assert PASSWORD not in f"{saver!r} {store!r}"
    address = f"127.0.0.1:{postgres.port}"
    failures = [
        (f"postgresql://treadle:hunter2@{address}/postgres", StorageError, "authentication failed"),
        (f"postgresql://treadle@{address}/postgres?password=hunter2", StorageError, "authentication failed"),
        (postgres.url("missing"), StorageError, "does not exist"),
        *(
            (f"postgresql://treadle:{password}@{address}/postgres", ConfigError, "percent-encoded")
            for password in ("a@hunter2", "a/hunter2", "hunter2/a", "hunter2%zz", "hunter2%ff", "a?@hunter2")
        ),
        (f"postgres:/treadle:hunter2@{address}", ConfigError, "valid PostgreSQL URL"),
    ]
    for url, kind, reason in failures:
        with pytest.raises(kind, match=reason) as failure:
            PostgresSaver(url)
        shown = "".join(traceback.format_exception(failure.value))
        assert "hunter2" not in shown
        assert PASSWORD not in shown


def test_ported_code_may_pass_a_connection_or_a_pool(postgres_url, sql):
    pool = ConnectionPool(postgres_url, open=False)
    for number, source in enumerate([sql, pool, postgres_url.replace("postgresql:", "postgresql+psycopg:")]):
        with PostgresSaver(source) as saver:
            saver.release(saver.acquire("t"), "idle", [Record(number + 1, "", b"")])
            assert len(saver.read("t")) == number + 1


def test_lookups_do_not_grow_with_the_thread(postgres_url, sql):
    def pages_read(connection, query, **values):
        values = {"id": digest("t"), "before": 2**32, "limit": 1, **values}
        [[[result]]] = connection.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}", values)
        return result["Plan"]["Shared Hit Blocks"] + result["Plan"]["Shared Read Blocks"]

    def check(connection):
        for scope in ("rare", "common", "none"):
            assert pages_read(connection, statements._READ_SCOPE, scope=scope) < 12
        for before in (5, 4000, 2**32):
            assert pages_read(connection, statements._READ_ALL, before=before) < 12

    with PostgresSaver(postgres_url) as saver:
        saver.release(saver.acquire("t"), "idle", [Record(1, "rare", b"")])
        sql.execute("VACUUM ANALYZE treadle_records")
        records = [Record(seq, "common", b"x" * 200) for seq in range(2, 5000)]
        saver.release(saver.acquire("t"), "idle", records)
        saver._db.run(check)
        sql.execute("ANALYZE treadle_records")
        saver._db.run(check)


def test_importing_savers_and_stores_loads_no_driver():
    code = """
import sys, treadle.storage.savers, treadle.storage.stores
print(*{"sqlite3", "psycopg", "asyncio", "pytest"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
