import errno
import gc
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from treadle.errors import ConfigError, StorageError
from treadle.storage.savers import Record, SqliteSaver
from treadle.storage.stores import SqliteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "threads.db"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def turn(saver, thread_id="t"):
    lease = saver.acquire(thread_id, "graph")
    for seq in (lease.head + 1, lease.head + 3):
        saver.append(lease, [Record(seq, "", b"x" * 650), Record(seq + 1, "task", b"x" * 100)])
    saver.release(lease, "idle")


def assert_refused_untouched(kind, path, reason):
    before = path.read_bytes()
    with pytest.raises(StorageError, match=reason):
        kind(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_every_way_to_name_a_file_reaches_the_same_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    name = "new folder/é?#%41.db"
    with SqliteSaver(f"~/{name}") as first, closing(sqlite3.connect(tmp_path / name)) as connection:
        (tmp_path / "link").symlink_to(name)
        first.acquire("t")
        for location in (name, tmp_path / name, "link", connection):
            with SqliteSaver.from_conn_string(location) as other:
                assert other.get_thread("t").status == "busy"


@pytest.mark.parametrize("location", ["", None, "a\0", "postgresql://ada:s3cret@127.0.0.1/db"])
def test_what_is_not_a_path_is_refused(location):
    with pytest.raises(ConfigError, match="path") as refusal:
        SqliteSaver(location)
    assert "s3cret" not in str(refusal.value)


def test_an_unusable_path_is_explained(path):
    path.write_text("a file")
    for location in (path.parent, path / "below.db"):
        with pytest.raises(StorageError, match="names a file in a folder"):
            SqliteSaver(location)


@pytest.mark.parametrize("content", [b"\n", b"notes\n", b"a,b\n" * 5000], ids=len)
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    assert_refused_untouched(SqliteSaver, path, "not a SQLite database")


@pytest.mark.parametrize(
    ("kind", "table"),
    [(SqliteSaver, "checkpoints (thread_id, checkpoint_ns)"), (SqliteStore, "store (prefix, key, value)")],
)
def test_a_langgraph_database_is_refused(path, kind, table):
    run_sql(path, f"CREATE TABLE {table}")
    assert_refused_untouched(kind, path, "LangGraph")


@pytest.mark.parametrize("kind", [SqliteSaver, SqliteStore])
def test_a_newer_format_is_refused(path, kind):
    kind(path).close()
    run_sql(path, "UPDATE treadle_format SET version = 99")
    assert_refused_untouched(kind, path, "version 99.*Upgrade")


def test_a_truncated_file_is_refused(path):
    with SqliteSaver(path) as saver:
        turn(saver)
    path.write_bytes(path.read_bytes()[:5000])
    assert_refused_untouched(SqliteSaver, path, "corrupt")


def test_a_users_own_tables_are_left_alone(path):
    run_sql(
        path,
        "CREATE TABLE checkpoints (name); INSERT INTO checkpoints VALUES ('mine'); PRAGMA user_version=7",
    )
    with SqliteSaver(path) as saver:
        turn(saver)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT * FROM checkpoints, pragma_user_version").fetchall() == [
            ("mine", 7)
        ]


def test_a_full_disk_is_explained_and_leaves_the_thread_free(path):
    with SqliteSaver(path) as saver, SqliteSaver(path) as other:
        turn(saver)
        saver._db.execute("PRAGMA max_page_count = 1")
        lease, big = saver.acquire("t"), [Record(5, "", b"x" * 50_000)]
        with pytest.raises(StorageError, match="Free some disk space"):
            saver.append(lease, big)
        with pytest.raises(StorageError, match="Free some disk space"):
            saver.release(lease, "idle", big)
        assert other.acquire("t").head == 4


def test_a_saver_recovers_when_no_write_at_all_was_possible(path):
    code = f"""
import resource
from treadle.errors import StorageError
from treadle.storage.savers import *
saver = SqliteSaver({str(path)!r}, lease_seconds=3600)
lease = saver.acquire("t")
saver.append(lease, [Record(1, "", b"kept")])
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
try:
    saver.release(lease, "idle", [Record(2, "", b"lost")])
except StorageError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
print(saver.get_thread("t").status, saver.acquire("t").head)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "disk may be full" in output
    assert output.endswith("error 1\n")


def test_a_write_waits_for_another_connections_lock(path):
    with SqliteSaver(path) as saver, closing(sqlite3.connect(path, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError, match="kept it locked"):
            saver._db.transact(lambda connection: None, patience=0)
        threading.Timer(0.1, other.rollback).start()
        turn(saver)
        assert len(saver.read("t")) == 4


@pytest.mark.parametrize("has_fdatasync", [True, False])
def test_only_the_commits_that_must_be_are_synced(path, monkeypatch, has_fdatasync):
    calls = []

    def fdatasync(descriptor):
        assert os.path.samestat(os.fstat(descriptor), os.stat(f"{path}-wal"))
        calls.append("fdatasync")

    def synced(write):
        calls.clear()
        saver._db.run(lambda connection: connection.set_trace_callback(calls.append))
        write()
        is_synced = calls[-2:] == ["COMMIT", "fdatasync"] or "PRAGMA synchronous = FULL" in calls
        assert is_synced or "fdatasync" not in calls
        assert saver._db.execute("PRAGMA synchronous") == [(1,)]
        return is_synced

    monkeypatch.setattr(os, "fdatasync", fdatasync, raising=False)
    if not has_fdatasync:
        monkeypatch.delattr(os, "fdatasync")
    with SqliteSaver(path) as saver:
        lease = saver.acquire("t")
        assert not synced(lambda: saver.append(lease, [Record(1, "", b"")]))
        assert synced(lambda: saver.append(lease, [], sync=True))
        assert synced(lambda: saver.rewrite(lease, [Record(1, "", b"")]))
        assert synced(lambda: saver.release(lease, None))


def test_a_sync_that_fails_is_reported_and_leaves_the_thread_usable(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    with SqliteSaver(path) as saver:
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="disk may be full or failing"):
            patch.setattr(os, "fdatasync", fail, raising=False)
            turn(saver)
        turn(saver)
        assert [record.seq for record in saver.read("t")] == [8, 7, 6, 5, 4, 3, 2, 1]


def test_closing_after_a_failed_write_leaves_only_the_whole_database(path):
    with SqliteSaver(path) as saver:
        turn(saver)
        with pytest.raises(StorageError):
            saver.append(saver.acquire("t"), [Record(1, "", b"again")])
        gc.collect()  # The error's traceback holds the statement too.
    assert list(path.parent.iterdir()) == [path]


def test_files_stay_close_to_the_size_of_the_records(path):
    with SqliteSaver(path) as saver:
        for _ in range(200):
            turn(saver)
        assert sum(file.stat().st_size for file in path.parent.iterdir()) < 300_000 + 350_000
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_size < 300_000 * 1.3


def test_lookups_do_not_grow_with_the_thread(path):
    def steps(length):
        thread_id, taken = str(length), []
        records = [Record(seq, "rare" if seq == 1 else "", b"") for seq in range(1, length)]
        saver.release(saver.acquire(thread_id), "idle", records)
        saver._db.run(lambda connection: connection.set_progress_handler(lambda: taken.append(1), 1))
        for query in ({"scope": "rare"}, {"scope": ""}, {"scope": "none"}, {"before": 5}, {}):
            saver.read(thread_id, limit=1, **query)
        saver.release(saver.acquire(thread_id), None)
        saver._db.run(lambda connection: connection.set_progress_handler(None, 1))
        return len(taken)

    with SqliteSaver(path) as saver:
        assert steps(10) * 1.2 > steps(5000)


def test_a_deleted_threads_text_is_in_no_file(path):
    with SqliteSaver(path) as saver:
        turn(saver, "kept")
        saver.release(saver.acquire("t"), "idle", [Record(1, "", b"a secret " * 500)])
        saver.delete_thread("t")
        assert not any(b"a secret" in file.read_bytes() for file in path.parent.iterdir())
        assert len(saver.read("kept")) == 4
