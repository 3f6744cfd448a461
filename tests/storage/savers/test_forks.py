"""Savers and stores in a forked child. Each test forks a process of its own, and not pytest."""

import subprocess
import sys

import pytest

from tests.storage.savers.test_processes import eventually
from treadle.storage.savers import open_saver
from treadle.storage.sql.database import is_postgres

PRELUDE = """
import os, sys, threading, traceback
from treadle.errors import ThreadBusyError
from treadle.storage.savers import *
from treadle.storage.stores import *
db = sys.argv[1]
saver, store = (InMemorySaver(), InMemoryStore()) if db == "memory" else (open_saver(db), open_store(db))

def in_child(work):
    if not (child := os.fork()):
        work()
        sys.exit()  # With all its finalizers.
    assert os.waitpid(child, 0)[1] == 0
"""


def run(db, code):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + code, db]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_child_cannot_use_or_end_its_parents_lease(db):
    code = """
lease = saver.acquire("t")
store.put(("a",), "parent", {})

def meddle():
    records = [Record(1, "", b"child")]
    for write in (saver.append, saver.rewrite, lambda *_: saver.release(lease, "error", records)):
        try:
            write(lease, records)
        except ThreadBusyError as error:
            print("forked" in str(error), end=" ")
    store.put(("a",), "child", {})
    saver.close()

in_child(meddle)
print(open_saver(db).acquire("t"), len(store.search(("a",))), end=" ")
saver.release(lease, "idle", [Record(1, "", b"parent")])
print(saver.read("t")[0].body)
"""
    assert run(db, code) == "True True True None 2 b'parent'\n"


@pytest.mark.parametrize("where", ["memory", "sqlite", "postgres"])
def test_a_fork_in_the_middle_of_other_threads_calls(where, tmp_path, request):
    code = """
def use(name):
    lease = saver.acquire(name)
    saver.release(lease, "idle", [Record(lease.head + 1, "", b"")])
    store.put(("a",), name, {})

def keep_using():
    while not done.is_set():
        use("parent")

use("parent")
held, done = saver.acquire("held"), threading.Event()
busy = threading.Thread(target=keep_using)
busy.start()
for _ in range(3):
    in_child(lambda: (use("held" if db == "memory" else "child"), os._exit(0)))
done.set()
busy.join()
saver.release(held, None)
print(len(saver.read("child")), len(saver.read("parent")) == saver.acquire("parent").head)
"""
    db = request.getfixturevalue("postgres_url") if where == "postgres" else str(tmp_path / "db")
    assert run(where if where == "memory" else db, code) == ("0 True\n" if where == "memory" else "3 True\n")


def test_a_child_does_not_keep_its_dead_parents_lease_alive(db):
    # SQLite must not need the lease to lapse.
    code = f"""
saver = type(saver)(db, lease_seconds={0.2 if is_postgres(db) else 3600})
saver.acquire("parent's")
if not os.fork():
    saver.acquire("child's")
    print(flush=True)
    sys.stdin.read()
os._exit(0)
"""
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + code, db]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        with open_saver(db) as saver:
            assert eventually(lambda: saver.acquire("parent's"))
            assert eventually(lambda: saver.get_thread("child's").status == "busy")
