"""What the server forgets when a run ends or a thread is deleted, and what it never forgets."""

import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError
from typer.testing import CliRunner

from tests.server import test_old_databases as old
from tests.server.graphs import GRAPHS, chat
from tests.support.server import Endpoint, eventually, serving
from treadle import InMemorySaver, SqliteSaver
from treadle.cli.app import app
from treadle.server.service import threads

SETTINGS = {"config": {"configurable": {"token": "tok-4711"}}, "context": {"password": "pw-4711"}}


def stored(db):
    """Every byte of SQLite's files, or every row of PostgreSQL's tables, DBOS's among them."""
    if isinstance(db, Path):
        return b"".join(path.read_bytes() for path in db.parent.glob(f"{db.name}*") if path.is_file())
    tables = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('public', 'treadle_queue')"
    with psycopg.connect(db) as connection:
        names = connection.execute(tables).fetchall()
        rows = [connection.execute(f"SELECT * FROM {schema}.{table}").fetchall() for schema, table in names]
    return repr(rows).encode()


def test_a_runs_settings_go_when_it_ends_and_its_input_with_its_thread(serve):
    with serve() as server:
        runs, (kept, deleted) = server.client.runs, (server.new_thread() for _ in range(2))
        for thread, text in [(kept, "hi"), (kept, "refund"), (kept, "fail"), (None, "hi")]:
            runs.wait(thread, "chat", input={"messages": text}, raise_error=False, **SETTINGS)
            eventually(lambda: b"-4711" not in stored(server.db))
        later = runs.create(kept, "chat", input={"messages": "in-4711"}, after_seconds=3600, **SETTINGS)
        assert b"tok-4711" in stored(server.db)
        runs.cancel(kept, later["run_id"])
        assert b"-4711" not in stored(server.db)
        assert len(runs.list(kept)) == 4

        for delete in (
            server.client.threads.delete,
            lambda thread: CliRunner().invoke(app, ["threads", "delete", thread, "--db", str(server.db)]),
        ):
            given = {"messages": "in-4711"}
            list(runs.stream(deleted, "chat", input=given, if_not_exists="create"))
            runs.create(deleted, "chat", input=given, after_seconds=3600, **SETTINGS)
            assert b"in-4711" in stored(server.db)
            delete(deleted)
            assert b"-4711" not in stored(server.db)
            with pytest.raises(NotFoundError):
                server.client.threads.get(deleted)


def test_a_stateless_runs_result_is_swept_without_further_runs(tmp_path, monkeypatch):
    with serving(GRAPHS, db=tmp_path / "db") as server:
        server.client.runs.wait(None, "chat", input={"messages": "in-4711"})
    assert b"in-4711" in stored(tmp_path / "db")
    monkeypatch.setattr(threads, "_TEMPORARY_SECONDS", 0)
    with serving(GRAPHS, db=tmp_path / "db"):
        pass
    assert b"in-4711" not in stored(tmp_path / "db")


@pytest.mark.parametrize("fixture", sorted(old.FIXTURES.glob("server-1.*")), ids=lambda path: path.name)
def test_an_old_database_is_cleaned_when_it_is_served(fixture, request):
    db = old.copy_of(fixture, request)
    if fixture.suffix == ".sqlite":
        with closing(sqlite3.connect(db := Path(db), isolation_level=None)) as connection:
            connection.execute("PRAGMA secure_delete = OFF")
            connection.execute("CREATE TABLE freed AS SELECT request || zeroblob(9000) FROM treadle_runs")
            connection.execute("DROP TABLE freed")
            # This is what is left of a thread that was deleted behind the server's back.
            connection.execute(
                """UPDATE treadle_served_threads SET owner = '', graph = 'shop', stamp = 'salt 1 idle',
                title = 'in-4711' WHERE thread_id = 'empty'"""
            )
    assert b'"never"' in stored(db)  # It is the input of a run that was cancelled before it began.
    with old.owners(db) as (one, _):
        assert len(one.runs.list("line")) == 3
        assert b'"never"' not in stored(db) and b"in-4711" not in stored(db)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_deploy_that_serves_a_graph_otherwise_wipes_nothing(tmp_path, request, database):
    db = tmp_path / "db" if database == "sqlite" else request.getfixturevalue("postgres_url")

    def deploy(graphs):
        return serving(graphs, db=db, auth=lambda request: request.headers.get("x-user", "ada"))

    def listed(server):
        return [(each["thread_id"], each["metadata"]["topic"]) for each in server.client.threads.search()]

    with SqliteSaver(tmp_path / "own") as saver:
        own, other = chat.with_storage(saver), chat.with_storage(InMemorySaver())
        with deploy({"chat": own}) as server:
            server.new_thread(thread_id="t", metadata={"topic": "tax"})
            server.client.runs.wait("t", "chat", input={"messages": "hi"})
        for graphs in ({"renamed": own}, {"renamed": own, "chat": other}):
            with deploy(graphs) as server:
                assert listed(server) == [("t", "tax")]
                assert len(server.client.threads.get_state("t")["values"]["messages"]) == 2
        with deploy({"unrelated": other}) as server:
            assert listed(server) == [("t", "tax")]
            with pytest.raises(ConflictError):
                server.client.runs.create("t", "unrelated", input={"messages": "hi"})
        with deploy({"chat": other}) as server:
            assert listed(server) == []
        with deploy({"chat": own}) as server:
            assert listed(server) == [("t", "tax")]
            assert [run["status"] for run in server.client.runs.list("t")] == ["success"]
            assert listed(Endpoint(server.url, {"X-User": "bob"})) == []
