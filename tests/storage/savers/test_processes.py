"""Leases between real processes, on SQLite and PostgreSQL."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from treadle.errors import ThreadBusyError
from treadle.storage.savers import PostgresSaver, Record, SqliteSaver, open_saver
from treadle.storage.sql.database import is_postgres

PRELUDE = """
import os, sys, time
from treadle.storage.savers import *
db = sys.argv[1]
Kind = PostgresSaver if "://" in db else SqliteSaver
"""
HOLD = """
saver = Kind(db, lease_seconds={seconds})
lease = saver.acquire("t")
saver.append(lease, [Record(1, "", b"before")])
print("holding")
input()
"""


@pytest.fixture
def start(db):
    started = []

    def start(code):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-u", "-W", "error", "-c", PRELUDE + code, db]
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def connect(db, **options):
    return (PostgresSaver if is_postgres(db) else SqliteSaver)(db, **options)


def eventually(attempt):
    deadline = time.monotonic() + 30
    while not (result := attempt()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def test_a_killed_holders_thread_comes_free(db, start, tmp_path):
    # SQLite must not need the lease to lapse.
    holder = start(HOLD.format(seconds=0.3 if is_postgres(db) else 3600))
    assert holder.stdout.readline() == "holding\n"
    with open_saver(db) as saver:
        if not is_postgres(db):
            assert (saver.acquire("t"), saver.get_thread("t").status) == (None, "busy")
        holder.kill()
        eventually(lambda: saver.list_threads(status="error"))
        lease = eventually(lambda: saver.acquire("t"))
        assert lease.head == 1
        saver.release(lease, None)
        assert saver.get_thread("t").status == "error"
    assert {path.name for path in tmp_path.iterdir()} <= {"treadle.db"}


def test_a_frozen_holder_is_replaced_and_cannot_write(db, start):
    holder = start("""
import signal
saver = Kind(db, lease_seconds=0.3)
lease = saver.acquire("t")
saver.append(lease, [Record(1, "", b"before")])
with saver._db._lock:  # Not in the middle of a SQLite commit, which would block every writer.
    os.kill(os.getpid(), signal.SIGSTOP)
saver.append(lease, [Record(3, "", b"stale")])
""")
    os.waitpid(holder.pid, os.WUNTRACED)
    with open_saver(db) as saver:
        lease = eventually(lambda: saver.acquire("t"))
        holder.send_signal(signal.SIGCONT)
        assert "ThreadBusyError" in holder.communicate()[1]
        saver.release(lease, "idle", [Record(2, "", b"after")])
        assert [record.body for record in saver.read("t")] == [b"after", b"before"]


def test_processes_create_one_database_and_take_turns_on_one_thread(db, start):
    turns = """
import sqlite3
if "://" in db:
    import psycopg_pool
print("ready")
input()
saver = Kind(db)
for _ in range(25):
    while not (lease := saver.acquire("t")):
        time.sleep(0.001)
    saver.append(lease, [Record(lease.head + 1, "", b"%d" % os.getpid())])
    saver.release(lease, "idle", [Record(lease.head + 2, "", b"%d" % os.getpid())])
"""
    processes = [start(turns) for _ in range(4)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate() for process in processes] == [("", "")] * 4
    with open_saver(db) as saver:
        bodies = [record.body for record in saver.read("t")]
    assert len(bodies) == 200
    assert bodies[::2] == bodies[1::2]


def test_a_process_that_never_closes_exits_cleanly(start, tmp_path):
    holder = start(HOLD.format(seconds=3600))
    assert holder.communicate("\n", timeout=30) == ("holding\n", "")
    assert holder.returncode == 0
    assert {path.name for path in tmp_path.iterdir()} <= {"treadle.db"}


def test_a_forked_child_is_a_holder_of_its_own(db, start):
    parent = start("""
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
saver = Kind(db)
lease = saver.acquire("t")
asked, parent_closed = os.pipe(), os.pipe()
if os.fork():
    os.read(asked[0], 1)
    saver.release(lease, "idle", [Record(1, "", b"parent")])
    saver.close()
    os.write(parent_closed[1], b".")
    os.wait()
else:
    print(saver.acquire("t"))
    os.write(asked[1], b".")
    os.read(parent_closed[0], 1)
    saver.release(saver.acquire("t"), "idle", [Record(2, "", b"child")])
    os._exit(0)
""")
    assert parent.communicate() == ("None\n", "")
    with open_saver(db) as saver:
        assert [record.body for record in saver.read("t")] == [b"child", b"parent"]


def test_heartbeats_renew_what_is_held_and_then_stop(db):
    def expiries():
        return dict(saver._db.execute("SELECT thread_id, expires_at FROM treadle_threads"))

    others = set(threading.enumerate())
    with connect(db, lease_seconds=0.1) as saver:
        leases = [saver.acquire(thread_id) for thread_id in ("a", 'é"')]
        [heart] = [thread for thread in set(threading.enumerate()) - others if "heartbeat" in thread.name]
        first = expiries()
        eventually(lambda: all(expiry > first[thread_id] for thread_id, expiry in expiries().items()))
        for lease in leases:
            saver.release(lease, None)
        heart.join(30)
        assert not heart.is_alive()


def test_a_lapsed_lease_writes_until_it_is_taken_over(db):
    with connect(db, lease_seconds=0.01) as slow, open_saver(db) as rival:
        slow._renew = lambda thread_ids: None
        lease = slow.acquire("t")
        eventually(lambda: rival.list_threads(status="error"))
        slow.append(lease, [Record(1, "", b"late")])
        assert eventually(lambda: rival.acquire("t")).head == 1
        with pytest.raises(ThreadBusyError, match="no longer holds"):
            slow.release(lease, "idle", [Record(2, "", b"stale")])
        assert (slow.acquire("t"), slow.get_thread("t").status) == (None, "busy")


def test_deleting_a_thread_takes_the_servers_rows_with_it(db):
    tables = ("treadle_parts", "treadle_runs", "treadle_served_threads")
    with open_saver(db) as saver:
        saver.delete_thread("before there was a server")
        for table in tables:
            saver._db.execute(f"CREATE TABLE {table} (run_id text, thread_id text)")
            saver._db.execute(f"INSERT INTO {table} VALUES ('1', 'gone'), ('2', 'kept')")
        saver.release(saver.acquire("kept"), None)
        saver.delete_thread("gone")
        assert [saver._db.execute(f"SELECT run_id FROM {table}") for table in tables] == [[("2",)]] * 3


def test_an_older_format_is_marked_as_newer_only_by_a_writer(db):
    with open_saver(db) as saver:
        saver._db.execute("UPDATE treadle_format SET version = 1")
    with open_saver(db) as saver:
        saver.list_threads()
        assert saver._db.execute("SELECT version FROM treadle_format") == [(1,)]
        saver.release(saver.acquire("t"), None)
        assert saver._db.execute("SELECT version FROM treadle_format") == [(2,)]


def test_a_run_from_before_a_restore_cannot_write_under_a_reused_epoch(db):
    with open_saver(db) as before, open_saver(db) as after:
        before.release(before.acquire("t"), "idle", [Record(1, "", b"backed up")])
        stale = before.acquire("t")
        after._db.execute("UPDATE treadle_threads SET epoch = epoch - 1, holder = NULL, expires_at = NULL")
        assert after.acquire("t") == stale
        with pytest.raises(ThreadBusyError):
            before.release(stale, "idle", [Record(2, "", b"stale")])
        after.release(stale, "idle", [Record(2, "", b"after")])
