"""Threads in a SQLite file, which any number of processes on one machine may share."""

import weakref
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, partial
from sqlite3 import Connection
from time import time
from typing import Any, TypeAlias

from treadle.storage.codec import jsonlib
from treadle.storage.log.backend import Lease, Letter, Record, ThreadInfo, ThreadStatus, to_record
from treadle.storage.log.entries import LARGE_RECORD
from treadle.storage.savers.claims import LEASE_SECONDS, Claim, new_holder_name
from treadle.storage.savers.inboxes import HAS_LETTERS, PLAIN_STATUS, PLUSES
from treadle.storage.savers.leases import LeasingSaver
from treadle.storage.savers.presence import Presence
from treadle.storage.savers.rules import MAX_SEQ, check_listing, new_salt, thread_lost
from treadle.storage.savers.served import deletions
from treadle.storage.sql.database import Schema, SqliteAddress
from treadle.storage.sql.sqlite import SqliteDatabase, locate

_SCHEMA = Schema(
    "threads",
    2,
    [
        """CREATE TABLE treadle_threads (
            id INTEGER PRIMARY KEY, thread_id TEXT NOT NULL UNIQUE, salt TEXT NOT NULL, graph TEXT,
            status TEXT NOT NULL, created_at REAL NOT NULL, updated_at REAL NOT NULL,
            epoch INTEGER NOT NULL, holder TEXT, expires_at REAL)""",
        # A record's id is its thread's id << 32 | its seq, so the table is its own index by thread.
        "CREATE TABLE treadle_records (id INTEGER PRIMARY KEY, scope TEXT NOT NULL, body BLOB NOT NULL)",
        # The outermost graph's checkpoints are dense enough to find without it, which saves a page a commit.
        "CREATE INDEX treadle_records_by_scope ON treadle_records (scope) WHERE scope != ''",
    ],
    langgraph_column=("checkpoints", "checkpoint_ns"),
    older=(1,),
)

# Read once a statement has its lock, however long that took.
_NOW = "((julianday('now') - 2440587.5) * 86400)"
# The holder is part of the fence, because a restored backup gives out the same epochs again.
_FENCE = "thread_id = ?1 AND salt = ?2 AND epoch = ?3 AND holder = ?4"
_OF_THREAD = f"r.id BETWEEN treadle_threads.id << 32 AND treadle_threads.id << 32 | {MAX_SEQ}"
# An abandoned claim expires at 0.
_CLAIMED = "CASE WHEN expires_at > 0 THEN is_held(holder, thread_id) ELSE 0 END"
_STATUS = f"""
    CASE WHEN holder IS NULL THEN {PLAIN_STATUS}
    WHEN expires_at > {_NOW} AND {_CLAIMED} THEN 'busy' ELSE 'error' END"""
_INFO = f"SELECT thread_id, {_STATUS}, graph, created_at, updated_at, salt FROM treadle_threads"

_CLAIM = f"""
    SELECT holder, expires_at, expires_at <= {_NOW} FROM treadle_threads
    WHERE thread_id = ? AND holder != ? AND {_CLAIMED}"""
# `noted` hands a value to Python and gives NULL, so `coalesce` calls each in order. An empty log has no last
# record to note. A second statement to read these would cost a short turn 2%, and a RETURNING clause 4%.
_NOTE_LAST = f"""
    SELECT coalesce(noted(r.id & {MAX_SEQ}), noted(iif(r.scope = '', CAST(r.body AS BLOB), NULL)))
    FROM treadle_records r WHERE {_OF_THREAD} ORDER BY r.id DESC LIMIT 1"""
_TAKE = f"""
    UPDATE treadle_threads SET
        epoch = coalesce(noted(epoch + 1), noted(salt), noted({HAS_LETTERS}), ({_NOTE_LAST}), epoch + 1),
        holder = ?4, expires_at = {_NOW} + ?5,
        graph = coalesce(?2, graph), updated_at = iif(?2 IS NULL, updated_at, ?3),
        status = iif(holder IS NULL, status, 'error' || {PLUSES.format("status")})
    WHERE thread_id = ?1
        AND (holder IS NULL OR holder = ?4 OR NOT {_CLAIMED} OR (holder, expires_at) = (?6, ?7))"""
_CREATE = f"""
    INSERT INTO treadle_threads VALUES (NULL, ?1, ?6, ?2, 'idle', ?3, ?3, 1, ?4, {_NOW} + ?5)
    ON CONFLICT (thread_id) DO NOTHING"""
_RENEW = f"""
    UPDATE treadle_threads SET expires_at = {_NOW} + ?
    WHERE thread_id IN (SELECT value FROM json_each(?)) AND holder = ?"""
_ABANDON = "UPDATE treadle_threads SET expires_at = 0 WHERE thread_id = ? AND holder = ?"
_TOUCH = f"""
    UPDATE treadle_threads SET expires_at = max(expires_at + 0.001, {_NOW} + ?5)
    WHERE {_FENCE} RETURNING {HAS_LETTERS}"""
_FREE = f"""
    UPDATE treadle_threads
    SET holder = NULL, expires_at = NULL, updated_at = coalesce(?6, updated_at),
        status = coalesce(?5 || {PLUSES.format("status")}, status)
    WHERE {_FENCE}"""
_FREE_IF_NO_LETTERS = f"{_FREE} AND NOT {HAS_LETTERS}"
_DROP_IF_EMPTY = f"""
    DELETE FROM treadle_threads
    WHERE thread_id = ? AND NOT EXISTS (SELECT 1 FROM treadle_records r WHERE {_OF_THREAD})"""
_FIRST_ID = "(SELECT id << 32 FROM treadle_threads WHERE thread_id = ?1)"
_CLEAR = f"DELETE FROM treadle_records WHERE id BETWEEN {_FIRST_ID} AND {_FIRST_ID} + {MAX_SEQ}"
_READ = f"""
    SELECT id & {MAX_SEQ}, scope, CAST(body AS BLOB) FROM treadle_records
    WHERE id > {_FIRST_ID} AND id < {_FIRST_ID} + ?2 {{}} ORDER BY id DESC LIMIT ?3"""
_READ_ALL, _READ_ROOT = _READ.format(""), _READ.format("AND scope = ?4")
_READ_SCOPE = _READ.format("AND scope = ?4 AND scope != ''")
_READ_SOME = f"""
    SELECT wanted.value, CAST(body AS BLOB)
    FROM json_each(?2) wanted CROSS JOIN treadle_records r ON r.id = {_FIRST_ID} + wanted.value"""
_ROWS_PER_INSERT = 32

_INBOX_TABLE = """
    CREATE TABLE IF NOT EXISTS treadle_inbox (
        place INTEGER PRIMARY KEY, thread_id TEXT NOT NULL, salt TEXT NOT NULL, id TEXT NOT NULL,
        body BLOB NOT NULL, UNIQUE (salt, id))"""
_COUNT_LETTER = f"""
    UPDATE treadle_threads SET status = status || '+' WHERE thread_id = ? RETURNING salt, {_STATUS}"""
_SALT_IF_LETTERS = f"SELECT salt FROM treadle_threads WHERE thread_id = ? AND {HAS_LETTERS}"
_DISCARD = f"DELETE FROM treadle_inbox WHERE salt = ({_SALT_IF_LETTERS}) AND id = ?"
_UNCOUNT = "UPDATE treadle_threads SET status = substr(status, 1, length(status) - ?) WHERE thread_id = ?"

_Fence: TypeAlias = tuple[str, str, int, str]
"""The parameters of `_FENCE`."""


class SqliteSaver(LeasingSaver):
    """Keeps threads in the SQLite file at `path`, which is created if need be, or in ":memory:"."""

    def __init__(self, path: SqliteAddress, *, lease_seconds: float = LEASE_SECONDS) -> None:
        file = locate(path)
        super().__init__(lease_seconds)
        self._has_written = False
        self._presence = Presence(file, partial(new_holder_name, lease_seconds))
        self._noted: list[Any] = []
        is_held = partial(_is_held, self._presence, self._held)
        # `noted` must run no Python code, where a Ctrl-C would turn into an error of the database.
        self._db = SqliteDatabase(
            file or ":memory:", _SCHEMA, {"is_held": is_held, "noted": self._noted.append}
        )
        weakref.finalize(self, self._presence.withdraw)
        self._db.disconnect_after(self)

    def __repr__(self) -> str:
        return f"SqliteSaver({self._db.name!r})"

    def append(self, lease: Lease, records: Sequence[Record], *, sync: bool = False) -> None:
        fence = self._fence(lease)
        if not sync and 0 < len(records) <= _ROWS_PER_INSERT:
            # This does nothing if there are letters, which is the cheapest way to learn of them.
            if not self._db.write(_insert_sql(len(records), True), _parameters(fence, records)):
                self._db.run(partial(_insert, fence, records))
                self._saw(lease.thread_id, True)
            return

        def add(connection: Connection) -> None:
            self._touch(connection, fence)
            _insert(fence, records, connection)

        self._db.transact(add, sync=sync)

    def rewrite(self, lease: Lease, records: Sequence[Record]) -> None:
        fence = self._fence(lease)

        def replace(connection: Connection) -> None:
            self._touch(connection, fence)
            connection.execute(_CLEAR, (lease.thread_id,))
            _insert(fence, records, connection)

        self._db.transact(replace, sync=True)

    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]:
        end = MAX_SEQ + 1 if before is None else min(before, MAX_SEQ + 1)
        bounds = (thread_id, end, -1 if limit is None else limit)
        query = (
            (_READ_ALL, bounds) if scope is None else (_READ_SCOPE if scope else _READ_ROOT, (*bounds, scope))
        )
        return list(map(to_record, self._db.execute(*query)))

    def read_some(self, thread_id: str, seqs: Sequence[int]) -> dict[int, bytes]:
        return dict(self._db.execute(_READ_SOME, (thread_id, jsonlib.dumps(seqs).decode())))

    def get_thread(self, thread_id: str) -> ThreadInfo | None:
        rows = self._db.execute(f"{_INFO} WHERE thread_id = ?", (str(thread_id),))
        return _info(rows[0]) if rows else None

    def list_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        check_listing(status, limit, offset)
        query = f"{_INFO} WHERE ?1 IS NULL OR {_STATUS} = ?1 ORDER BY updated_at DESC, id LIMIT ?2 OFFSET ?3"
        return list(map(_info, self._db.execute(query, (status, -1 if limit is None else limit, offset))))

    def post(self, thread_id: str, letter: Letter) -> ThreadStatus | None:
        def add(connection: Connection) -> Any:
            for salt, status in connection.execute(_COUNT_LETTER, (thread_id,)).fetchall():
                connection.execute(_SCHEMA.raise_version)
                connection.execute(_INBOX_TABLE)
                row = thread_id, salt, *letter
                connection.execute("INSERT INTO treadle_inbox VALUES (NULL, ?, ?, ?, ?)", row)
                return status
            return None

        status: ThreadStatus | None = self._db.transact(add, sync=True)
        return status

    def inbox(self, thread_id: str) -> list[Letter]:
        salts = self._db.execute(_SALT_IF_LETTERS, (thread_id,))
        query = "SELECT id, body FROM treadle_inbox WHERE salt = ? ORDER BY place"
        return [Letter(*row) for salt in salts for row in self._db.execute(query, salt)]

    def discard(self, thread_id: str, ids: Sequence[str]) -> None:
        def remove(connection: Connection) -> None:
            if connection.execute(_SALT_IF_LETTERS, (thread_id,)).fetchall():
                removed = connection.executemany(_DISCARD, [(thread_id, each) for each in ids]).rowcount
                connection.execute(_UNCOUNT, (max(removed, 0), thread_id))

        self._db.transact(remove)

    def close(self) -> None:
        super().close()
        self._db.close()
        self._presence.withdraw()

    def _take(self, thread_id: str, graph: str | None, lapsed: Claim | None) -> Lease | None:
        if not self._has_written:
            self._db.execute(_SCHEMA.raise_version)
            self._has_written = True
        values = thread_id, graph, time(), self._presence.announce(), self._lease_seconds
        claim = (None, None) if lapsed is None else (lapsed.holder, lapsed.expires_at)

        def take(connection: Connection) -> list[Any]:
            try:
                if connection.execute(_TAKE, values + claim).rowcount:
                    return self._noted.copy()
            finally:
                self._noted.clear()
            salt = new_salt()
            return [1, salt, False] if connection.execute(_CREATE, (*values, salt)).rowcount else []

        if not (row := self._db.run(take)):
            return None
        epoch, salt, has_letters, *last = row
        head, body = last or (0, None)
        self._saw(thread_id, has_letters)
        return Lease(thread_id, epoch, salt, head, None if body is None else to_record((head, "", body)))

    def _claim_on(self, thread_id: str) -> Claim | None:
        rows = self._db.execute(_CLAIM, (thread_id, self._presence.holder))
        return Claim(*rows[0]) if rows else None

    def _free(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record]) -> None:
        fence = self._fence(lease)

        def free(connection: Connection) -> None:
            _insert(fence, records, connection)
            values = *fence, status, time() if status or records else None
            has_letters = not connection.execute(_FREE_IF_NO_LETTERS, values).rowcount
            if has_letters and not connection.execute(_FREE, values).rowcount:
                raise thread_lost(fence[0])
            self._saw(lease.thread_id, has_letters)
            if not records:
                connection.execute(_DROP_IF_EMPTY, (lease.thread_id,))

        self._db.transact(free, sync=True)

    def _abandon(self, thread_id: str) -> None:
        claim = thread_id, self._presence.holder
        self._db.run(lambda connection: connection.execute(_ABANDON, claim), patience=0.05)

    def _renew(self, thread_ids: list[str]) -> None:
        values = (self._lease_seconds, jsonlib.dumps(thread_ids).decode(), self._presence.holder)
        self._db.execute(_RENEW, values)

    def _erase_traces(self, thread_id: str) -> None:
        def erase(connection: Connection) -> None:
            tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
            for statement in deletions(tables, "?"):
                connection.execute(statement, (thread_id,))

        self._db.transact(erase, sync=True)
        self._db.purge()

    def _fence(self, lease: Lease) -> _Fence:
        self._check_not_inherited(lease)
        return lease.thread_id, lease.salt, lease.epoch, self._presence.holder

    def _touch(self, connection: Connection, fence: _Fence) -> None:
        """Check the fence by changing the thread's row, as a commit that changes nothing is not synced."""
        rows = connection.execute(_TOUCH, (*fence, self._lease_seconds)).fetchall()
        if not rows:
            raise thread_lost(fence[0])
        self._saw(fence[0], rows[0][0])


def _is_held(presence: Presence, held: dict[str, Lease | None], holder: str, thread_id: str) -> bool:
    return thread_id in held if holder == presence.holder else presence.is_alive(holder)


def _insert(fence: _Fence, records: Sequence[Record], connection: Connection) -> None:
    for start in range(0, len(records), _ROWS_PER_INSERT):
        batch = records[start : start + _ROWS_PER_INSERT]
        if not connection.execute(_insert_sql(len(batch)), _parameters(fence, batch)).rowcount:
            raise thread_lost(fence[0])


def _parameters(fence: _Fence, records: Sequence[Record]) -> tuple[Any, ...]:
    """The driver looks for an adapter for `bytes`, which takes it longer than a copy into a bytearray."""
    values: tuple[Any, ...] = fence
    for seq, scope, body in records:
        values += seq, scope, bytearray(body) if len(body) < LARGE_RECORD else body
    return values


@cache
def _insert_sql(rows: int, unless_letters: bool = False) -> str:
    """One statement that checks the fence and adds the rows."""
    values = ", ".join(f"(?{n}, ?{n + 1}, ?{n + 2})" for n in range(5, 5 + 3 * rows, 3))
    return f"""
        INSERT OR ROLLBACK INTO treadle_records SELECT id << 32 | column1, column2, column3
        FROM (VALUES {values}) CROSS JOIN treadle_threads
        WHERE {_FENCE} {f"AND NOT {HAS_LETTERS}" if unless_letters else ""}"""


def _info(row: Sequence[Any]) -> ThreadInfo:
    thread_id, status, graph, created_at, updated_at, salt = row
    created, updated = datetime.fromtimestamp(created_at, UTC), datetime.fromtimestamp(updated_at, UTC)
    return ThreadInfo(thread_id, status, graph, created, updated, salt)
