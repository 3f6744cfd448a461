"""Threads in PostgreSQL, which any number of machines may share.

Each operation is one autocommit statement, so a frozen client holds no lock. Each write begins by
updating the thread's row: that checks the fence against the newest version of the row, and makes a
takeover wait. The row also carries the head, because a takeover that waited cannot see the records that
were added meanwhile. Every commit is synced, or a run could go on after a restart had lost its last step.
"""

import os
import weakref
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

from treadle.errors import StorageError
from treadle.storage.log.backend import Lease, Letter, Record, ThreadInfo, ThreadStatus, to_record
from treadle.storage.savers.claims import LEASE_SECONDS, Claim, new_holder_name
from treadle.storage.savers.inboxes import HAS_LETTERS, PLAIN_STATUS, PLUSES
from treadle.storage.savers.leases import LeasingSaver
from treadle.storage.savers.rules import MAX_SEQ, check_listing, lease_lost, new_salt
from treadle.storage.savers.served import deletions
from treadle.storage.sql.database import PostgresAddress, Schema
from treadle.storage.sql.postgres import Connection, PostgresDatabase, digest, fetch

_INBOX_TABLE = """
    CREATE TABLE treadle_inbox (
        salt text, id text, thread_id text NOT NULL, place bigint GENERATED ALWAYS AS IDENTITY,
        body bytea NOT NULL, PRIMARY KEY (salt, id))"""
_SCHEMA = Schema(
    "threads",
    2,
    [
        # The id is a digest of thread_id, which may be too long for an index entry.
        """CREATE TABLE treadle_threads (
            id bytea PRIMARY KEY, thread_id text NOT NULL, salt text NOT NULL, graph text,
            status text NOT NULL, created_at timestamptz NOT NULL, updated_at timestamptz NOT NULL,
            epoch bigint NOT NULL, holder text, expires_at timestamptz, head bigint NOT NULL
        ) WITH (fillfactor = 70)""",
        "CREATE INDEX treadle_threads_by_update ON treadle_threads (updated_at)",
        """CREATE TABLE treadle_records (
            thread bytea, seq bigint, scope text COLLATE "C" NOT NULL, body bytea NOT NULL,
            PRIMARY KEY (thread, seq))""",
        "CREATE INDEX treadle_records_by_scope ON treadle_records (thread, scope, seq)",
        _INBOX_TABLE,
    ],
    langgraph_column=("checkpoints", "checkpoint_ns"),
    older=(1,),
)

# A plan that was cached while the tables were small would otherwise go on scanning them as they grow.
_BY_INDEX = dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off")

_EXPIRY = "clock_timestamp() + make_interval(secs => %(seconds)s)"
# The holder is part of the fence, because a restored backup gives out the same epochs again.
_FENCE = "id = %(id)s AND salt = %(salt)s AND epoch = %(epoch)s AND holder = %(holder)s"
_GIVEN = "unnest(%(seqs)b::bigint[], %(scopes)b::text[], %(bodies)b::bytea[]) AS given (seq, scope, body)"
_ADD = f"INSERT INTO treadle_records SELECT id, given.* FROM fenced, {_GIVEN}"
_STATUS = f"CASE WHEN holder IS NULL THEN {PLAIN_STATUS} WHEN expires_at > now() THEN 'busy' ELSE 'error' END"
# These are for the leases of a `QuietSaver`, which explains them.
_QUIET_MARK, _QUIET_SECONDS = "q", 30
_DOUBTED_HOLDER = f"""CASE WHEN right(holder, 1) = '{_QUIET_MARK}'
    AND abs(extract(epoch FROM expires_at - now()) - {_QUIET_SECONDS}) > {LEASE_SECONDS} THEN holder END"""
_PULSE = "SELECT set_config('application_name', %s || extract(epoch FROM now()), false)"
_HAS_PULSE = f"""
    SELECT FROM pg_stat_activity
    WHERE datname = current_database() AND starts_with(application_name, %s) AND {LEASE_SECONDS} >
        abs(extract(epoch FROM now()) - substring(application_name FROM ' ([0-9]+[.]?[0-9]*)$')::float8)"""
_INFO = f"""
    SELECT thread_id, {_STATUS}, {_DOUBTED_HOLDER}, graph, created_at, updated_at, salt
    FROM treadle_threads"""
_ALL_DOUBTED = f"SELECT DISTINCT {_DOUBTED_HOLDER} FROM treadle_threads WHERE holder IS NOT NULL"
_LIST = f"""
    {_INFO} WHERE %(status)s::text IS NULL
    OR %(status)s = CASE WHEN {_DOUBTED_HOLDER} = ANY(%(silent)b::text[]) THEN 'error' ELSE {_STATUS} END
    ORDER BY updated_at DESC, id LIMIT %(limit)s OFFSET %(offset)s"""

# An abandoned claim expires at the epoch.
_CLAIM = f"""
    SELECT holder, expires_at, expires_at <= now(), {_DOUBTED_HOLDER} FROM treadle_threads
    WHERE id = %(id)s AND holder != %(holder)s AND expires_at > 'epoch'"""
_ABANDON = "UPDATE treadle_threads SET expires_at = 'epoch' WHERE id = %(id)s AND holder = %(holder)s"
_TAKE = f"""
    INSERT INTO treadle_threads AS t
    SELECT %(id)s, %(thread_id)s, %(salt)s, %(graph)s::text, 'idle', now(), now(), 1, %(holder)s, {_EXPIRY}, 0
    ON CONFLICT (id) DO UPDATE SET
        epoch = t.epoch + 1, holder = excluded.holder, expires_at = {_EXPIRY},
        graph = coalesce(excluded.graph, t.graph),
        updated_at = CASE WHEN excluded.graph IS NULL THEN t.updated_at ELSE now() END,
        status = CASE WHEN t.holder IS NULL THEN t.status ELSE 'error' || {PLUSES.format("t.status")} END
    WHERE t.holder IS NULL OR t.holder = excluded.holder OR t.expires_at = 'epoch'
        OR (t.holder, t.expires_at) = (%(lapsed_holder)s::text, %(lapsed_expiry)s::timestamptz)
    RETURNING {HAS_LETTERS}, epoch, salt, head,
        (SELECT body FROM treadle_records WHERE thread = t.id AND seq = t.head AND scope = '')"""
# Every commit renews a lease, so a beat writes only to those that are 30% spent, or that end too
# late because the clock was set back.
_RENEW = f"""
    UPDATE treadle_threads SET expires_at = {_EXPIRY} WHERE id IN (
        SELECT id FROM treadle_threads WHERE id = ANY(%(ids)b) AND holder = %(holder)s
        AND extract(epoch FROM expires_at - clock_timestamp()) / %(seconds)s NOT BETWEEN 0.7 AND 1
        FOR UPDATE SKIP LOCKED)"""
_APPEND = f"""
    WITH fenced AS (
        UPDATE treadle_threads SET head = greatest(head, %(head)s), expires_at = {_EXPIRY}
        WHERE {_FENCE} RETURNING id, status
    ), added AS ({_ADD})
    SELECT {HAS_LETTERS} FROM fenced"""
_FREE = f"""
    WITH fenced AS (
        UPDATE treadle_threads SET
            head = greatest(head, %(head)s), holder = NULL, expires_at = NULL,
            status = coalesce(%(status)s::text || {PLUSES.format("status")}, status),
            updated_at = CASE WHEN %(changed)s THEN now() ELSE updated_at END
        WHERE {_FENCE} AND greatest(head, %(head)s) > 0 RETURNING id, status
    ), dropped AS (
        DELETE FROM treadle_threads WHERE {_FENCE} AND greatest(head, %(head)s) = 0 RETURNING id
    ), added AS ({_ADD})
    SELECT {HAS_LETTERS} FROM fenced UNION ALL SELECT false FROM dropped"""
_REWRITE = f"""
    WITH fenced AS (
        UPDATE treadle_threads SET head = %(head)s, expires_at = {_EXPIRY} WHERE {_FENCE} RETURNING id
    ), removed AS (
        DELETE FROM treadle_records r USING fenced
        WHERE thread = id AND NOT EXISTS (SELECT FROM unnest(%(seqs)b::bigint[]) kept WHERE kept = r.seq)
    ), added AS (
        {_ADD} ON CONFLICT (thread, seq) DO UPDATE SET scope = excluded.scope, body = excluded.body)
    SELECT FROM fenced"""
_COUNT_STORED = f"SELECT count(*) FROM treadle_records NATURAL JOIN {_GIVEN} WHERE thread = %(id)s"
_READ = "SELECT seq, scope, body FROM treadle_records WHERE thread = %(id)s AND "
_READ_ALL = _READ + "seq < %(before)s ORDER BY seq DESC LIMIT %(limit)s"
# Written as a range, so that only the index by scope gives this order.
_READ_SCOPE = f"""{_READ} scope >= %(scope)s AND (scope, seq) < (%(scope)s, %(before)s)
    ORDER BY scope DESC, seq DESC LIMIT %(limit)s"""

# The row is locked before the letter gets its place, so letters are committed in the order of their places.
_POST = f"""
    WITH locked AS (
        SELECT salt, thread_id, {_STATUS} AS shown, {_DOUBTED_HOLDER} AS doubted
        FROM treadle_threads WHERE id = %(id)s FOR UPDATE
    ), added AS (
        INSERT INTO treadle_inbox (salt, id, thread_id, body)
        SELECT salt, %(letter)s, thread_id, %(body)s FROM locked ON CONFLICT DO NOTHING RETURNING 1
    ), counted AS (
        UPDATE treadle_threads SET status = status || '+' WHERE id = %(id)s AND EXISTS (SELECT FROM added))
    SELECT shown, doubted FROM locked"""
_SALT_IF_LETTERS = f"SELECT salt FROM treadle_threads WHERE id = %(id)s AND {HAS_LETTERS}"
_DISCARD = f"""
    WITH removed AS (
        DELETE FROM treadle_inbox WHERE salt = ({_SALT_IF_LETTERS} FOR UPDATE) AND id = ANY(%(ids)b::text[])
        RETURNING 1)
    UPDATE treadle_threads SET status = left(status, length(status) - (SELECT count(*) FROM removed)::int)
    WHERE id = %(id)s"""


class _Expiry(NamedTuple):
    """A rival starts its watch again when either changes.

    A live holder may leave its lease unwritten for many beats, so that wait must not count once the lease
    looks overdue, as it may after a step of the clock.
    """

    at: datetime
    is_overdue: bool


class PostgresSaver(LeasingSaver):
    """Keeps threads in the PostgreSQL database at `url`, over at most `pool_size` + 1 connections."""

    def __init__(
        self, url: PostgresAddress, *, pool_size: int = 10, lease_seconds: float = LEASE_SECONDS
    ) -> None:
        super().__init__(lease_seconds)
        self._has_written = self._has_posted = False
        self._holder = self._new_holder()
        self._db = PostgresDatabase(url, _SCHEMA, pool_size, _BY_INDEX)
        # Heartbeats have a connection of their own, so that a busy pool cannot starve them.
        self._heartbeat_db = PostgresDatabase(self._db.address, None, 1, _BY_INDEX)
        weakref.finalize(self, self._db.disconnect)
        weakref.finalize(self, self._heartbeat_db.disconnect)

    def __repr__(self) -> str:
        return f"PostgresSaver({self._db.name!r})"

    def append(self, lease: Lease, records: Sequence[Record], *, sync: bool = False) -> None:
        self._write(_APPEND, lease, self._values(lease, records))

    def rewrite(self, lease: Lease, records: Sequence[Record]) -> None:
        if not self._db.execute(_REWRITE, self._values(lease, records)):
            raise lease_lost(lease)

    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]:
        end = MAX_SEQ + 1 if before is None else min(before, MAX_SEQ + 1)
        values = {"id": digest(thread_id), "scope": scope, "before": end, "limit": limit}
        return list(map(to_record, self._db.execute(_READ_ALL if scope is None else _READ_SCOPE, values)))

    def get_thread(self, thread_id: str) -> ThreadInfo | None:
        rows = self._db.execute(f"{_INFO} WHERE id = %s", [digest(str(thread_id))])
        return self._info(rows[0]) if rows else None

    def list_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        check_listing(status, limit, offset)
        doubted = self._db.execute(_ALL_DOUBTED) if status in ("busy", "error") else []
        silent = [holder for (holder,) in doubted if self._is_silent(holder)]
        values = {"status": status, "silent": silent, "limit": limit, "offset": offset}
        return list(map(self._info, self._db.execute(_LIST, values)))

    def post(self, thread_id: str, letter: Letter) -> ThreadStatus | None:
        if not self._has_posted:
            self._db.install(_has_inbox, [_INBOX_TABLE])  # A database of version 1 has none.
            self._db.execute(_SCHEMA.raise_version)
            self._has_posted = True
        rows = self._db.execute(_POST, {"id": digest(thread_id), "letter": letter.id, "body": letter.body})
        return self._status(*rows[0]) if rows else None

    def inbox(self, thread_id: str) -> list[Letter]:
        salts = self._db.execute(_SALT_IF_LETTERS, {"id": digest(thread_id)})
        query = "SELECT place, id, body FROM treadle_inbox WHERE salt = %s"
        return [Letter(*row[1:]) for salt in salts for row in sorted(self._db.execute(query, salt))]

    def discard(self, thread_id: str, ids: Sequence[str]) -> None:
        self._db.execute(_DISCARD, {"id": digest(thread_id), "ids": list(ids)})

    def close(self) -> None:
        super().close()
        self._db.close()
        self._heartbeat_db.close()

    def _take(self, thread_id: str, graph: str | None, lapsed: Claim | None) -> Lease | None:
        if not self._has_written:
            self._db.execute(_SCHEMA.raise_version)
            self._has_written = True
        values = {
            "id": digest(thread_id),
            "thread_id": thread_id,
            "salt": new_salt(),
            "graph": graph,
            "holder": self._holder,
            "seconds": self._lease_seconds,
            "lapsed_holder": lapsed and lapsed.holder,
            "lapsed_expiry": lapsed and cast(_Expiry, lapsed.expires_at).at,
        }
        rows = self._db.execute(_TAKE, values)
        if not rows:
            return None
        [(has_letters, epoch, salt, head, body)] = rows
        self._saw(thread_id, has_letters)
        return Lease(thread_id, epoch, salt, head, None if body is None else Record(head, "", body))

    def _claim_on(self, thread_id: str) -> Claim | None:
        rows = self._db.execute(_CLAIM, {"id": digest(thread_id), "holder": self._holder})
        if not rows:
            return None
        [(holder, expires_at, has_expired, doubted)] = rows
        is_overdue = has_expired or self._is_silent(doubted)
        return Claim(holder, _Expiry(expires_at, is_overdue), is_overdue)

    def _is_silent(self, doubted_holder: str | None) -> bool:
        return doubted_holder is not None and not self._db.execute(_HAS_PULSE, [_session_of(doubted_holder)])

    def _status(self, status: ThreadStatus, doubted_holder: str | None) -> ThreadStatus:
        return "error" if status == "busy" and self._is_silent(doubted_holder) else status

    def _info(self, row: Sequence[Any]) -> ThreadInfo:
        thread_id, status, doubted, graph, created_at, updated_at, salt = row
        status = self._status(status, doubted)
        return ThreadInfo(
            thread_id, status, graph, created_at.astimezone(UTC), updated_at.astimezone(UTC), salt
        )

    def _new_holder(self) -> str:
        return new_holder_name(self._lease_seconds)

    def _free(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record]) -> None:
        ending = {"status": status, "changed": bool(status or records)}
        self._write(_FREE, lease, self._values(lease, records) | ending)

    def _abandon(self, thread_id: str) -> None:
        self._db.execute(_ABANDON, {"id": digest(thread_id), "holder": self._holder}, patience=0)

    def _renew(self, thread_ids: list[str]) -> None:
        values = {
            "ids": list(map(digest, thread_ids)),
            "holder": self._holder,
            "seconds": self._lease_seconds,
        }
        self._heartbeat_db.execute(_RENEW, values)

    def _erase_traces(self, thread_id: str) -> None:
        tables = self._db.execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
        for statement in deletions([name for (name,) in tables], "%s"):
            self._db.execute(statement, [thread_id])

    def _in_child(self) -> None:
        super()._in_child()
        self._holder = self._new_holder()

    def _values(self, lease: Lease, records: Sequence[Record]) -> dict[str, Any]:
        self._check_not_inherited(lease)
        return {
            "id": digest(lease.thread_id),
            "salt": lease.salt,
            "epoch": lease.epoch,
            "holder": self._holder,
            "seconds": self._lease_seconds,
            "head": records[-1].seq if records else 0,
            "seqs": [record.seq for record in records],
            "scopes": [record.scope for record in records],
            "bodies": [record.body for record in records],
        }

    def _write(self, sql: str, lease: Lease, values: dict[str, Any]) -> None:
        """Run a fenced statement that adds records, once, even if the reply to its commit is lost."""
        from psycopg.errors import UniqueViolation

        attempts = 0

        def attempt(connection: Connection) -> None:
            nonlocal attempts
            attempts += 1
            refusal: Exception
            try:
                if rows := fetch(connection, sql, values):
                    self._saw(lease.thread_id, rows[0][0])
                    return
                refusal = lease_lost(lease)
            except UniqueViolation:
                refusal = StorageError(f"Thread {lease.thread_id!r} already has a record with that seq.")
            # The refusal may be due to an earlier attempt of this very call, which did commit.
            if attempts == 1 or fetch(connection, _COUNT_STORED, values) != [(len(values["seqs"]),)]:
                raise refusal
            self._saw(lease.thread_id, True)  # The reply that would have told is lost.

        self._db.run(attempt)


class QuietSaver(PostgresSaver):
    """A saver that seldom writes to renew a lease, though its threads are free as soon after its death.

    Its leases last 30 s. At each beat it also shows a pulse, which is no write: it puts the time into the
    name of its session. Once one of its leases has gone unwritten for 4 s, other savers doubt it, and look
    for that pulse in `pg_stat_activity`. So it cannot work behind a pooler in transaction mode.
    """

    def __init__(self, url: PostgresAddress, *, pool_size: int) -> None:
        super().__init__(url, pool_size=pool_size, lease_seconds=_QUIET_SECONDS)

    def _new_holder(self) -> str:
        return os.urandom(7).hex() + _QUIET_MARK

    def _renew(self, thread_ids: list[str]) -> None:
        self._heartbeat_db.execute(_PULSE, [_session_of(self._holder)])
        super()._renew(thread_ids)


def _session_of(holder: str) -> str:
    return f"treadle holder {holder} "


def _has_inbox(connection: Connection) -> bool:
    query = "SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'treadle_inbox'"
    return bool(fetch(connection, query))
