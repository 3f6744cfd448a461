"""SQLite's files are private, and other code in the process may open and close them."""

import os
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from treadle.errors import StorageError
from treadle.storage.savers import Record, SqliteSaver
from treadle.storage.sql.file_locks import has_range_locks
from treadle.storage.sql.private_files import write_private
from treadle.storage.stores import SqliteStore

needs_range_locks = pytest.mark.skipif(not has_range_locks(), reason="This system has no OFD locks.")


@pytest.fixture
def path(tmp_path):
    usual = os.umask(0o022)
    yield tmp_path / "threads.db"
    os.umask(usual)


def turn(saver, body=b""):
    lease = saver.acquire("t")
    saver.release(lease, "idle", [Record(lease.head + 1, "", body)])


def read_every_file(path):
    for file in path.parent.iterdir():
        file.read_bytes()


def elsewhere(path, statement):
    """What a plain SQLite connection in another process gets for a statement."""
    code = f"""
import sqlite3
connection = sqlite3.connect({str(path)!r}, timeout=0, isolation_level=None)
print(connection.execute({statement!r}).fetchone())
connection.close()"""
    return subprocess.check_output([sys.executable, "-S", "-c", code], text=True).strip()


def modes(path):
    return {file.stat().st_mode & 0o777 for file in path.parent.iterdir()}


@needs_range_locks
def test_commits_stay_visible_after_the_files_were_opened_and_closed(path):
    with SqliteSaver(path) as saver:
        for count in range(1, 4):
            turn(saver)
            SqliteStore(path).close()
            read_every_file(path)
            assert elsewhere(path, "SELECT count(*) FROM treadle_records") == f"({count},)"


def test_a_holder_still_looks_alive_after_its_lock_file_was_read(path):
    with SqliteSaver(path) as saver:
        saver.acquire("t")
        read_every_file(path)
        code = f"from treadle.storage.savers import *; print(SqliteSaver({str(path)!r}).acquire('t'))"
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None\n"


@needs_range_locks
def test_pages_are_not_overwritten_under_a_read_whose_locks_were_dropped(path):
    def read(connection):
        read_every_file(path)
        return elsewhere(path, "PRAGMA wal_checkpoint(TRUNCATE)")

    with SqliteSaver(path) as saver:
        turn(saver)
        assert saver._db.run(read, only_reads=True).startswith("(1,")
        assert elsewhere(path, "PRAGMA wal_checkpoint(TRUNCATE)") == "(0, 0, 0)"


def test_no_connection_writes_until_anothers_checkpoint_is_over(path):
    def after_commit(connection):
        """This is where SQLite checkpoints: its own write lock is free again."""
        connection.execute("UPDATE treadle_threads SET graph = 'one'")
        read_every_file(path)
        with pytest.raises(StorageError, match="locked"):
            other._db.transact(lambda connection: None, patience=0)
        return other.get_thread("t").graph

    with SqliteSaver(path) as saver, SqliteSaver(path) as other:
        turn(saver)
        assert saver._db.run(after_commit) == "one"
        turn(other)


@needs_range_locks
def test_closing_a_saver_leaves_the_programs_own_connection_its_locks(path):
    before = len(os.listdir("/dev/fd"))
    with closing(sqlite3.connect(path, isolation_level=None)) as own:
        for count in range(20):
            with SqliteSaver(own) as saver:
                turn(saver)
                assert own.execute("SELECT count(*) FROM treadle_records").fetchall() == [(count + 1,)]
        assert len(os.listdir("/dev/fd")) < before + 10
        elsewhere(path, "SELECT count(*) FROM treadle_records")
        own.execute("DELETE FROM treadle_records")
        assert elsewhere(path, "SELECT count(*) FROM treadle_records") == "(0,)"
    SqliteSaver(path).close()
    assert len(os.listdir("/dev/fd")) <= before


def test_new_files_are_private(path):
    with SqliteSaver(path) as saver:
        saver.acquire("t")
        assert len(list(path.parent.iterdir())) == 4
        assert modes(path) == {0o600}


@pytest.mark.parametrize(
    ("before", "after"), [(0o644, 0o600), (0o664, 0o660), (0o640, 0o640), (0o660, 0o660), (0o666, 0o666)]
)
def test_existing_files_become_private_unless_they_were_shared_on_purpose(path, before, after):
    SqliteSaver(path).close()
    path.chmod(before)
    with closing(sqlite3.connect(path)) as earlier:
        earlier.execute("SELECT * FROM treadle_format").fetchall()
        with SqliteStore(path):
            assert modes(path) == {after}


def test_a_refused_file_keeps_its_mode(path):
    path.write_text("notes\n")
    with pytest.raises(StorageError):
        SqliteSaver(path)
    assert modes(path) == {0o644}


def test_a_private_file_is_new_and_whole_or_not_there(path):
    write_private(path, b"first")
    with pytest.raises(FileExistsError):
        write_private(path, b"second")
    assert (path.read_bytes(), modes(path)) == (b"first", {0o600})
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2, usual[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_private(path.with_name("cut"), b"too long")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert list(path.parent.iterdir()) == [path]
