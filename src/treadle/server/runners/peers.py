"""Which servers are executing runs from one database, as two do while one replaces the other.

Each has a row, and a run belongs to the server that its own row names. A server removes its row when it
stops, and any other removes it once the server is seen to be dead. So a run whose server has no row is free
to be taken. A server that was only frozen puts its row back, and finds out which runs it has lost.

On SQLite a lock on a file tells of a death at once. On PostgreSQL it takes some seconds of silence, which
are judged as a thread's lease is. Every method blocks.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from os import PathLike
from threading import Event, Thread
from time import monotonic

from treadle.errors import StorageError
from treadle.server.service.tables.sql import Database
from treadle.storage.savers.claims import LEASE_SECONDS, Claim, Watch, beat_seconds, new_holder_name
from treadle.storage.savers.presence import Presence
from treadle.storage.sql.database import is_postgres
from treadle.storage.sql.postgres import PostgresDatabase
from treadle.storage.sql.sqlite import locate

QUEUE = "queue"
"""Stands for a server in the rows of runs that are left to a fleet's workers."""

NOW = "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"
_BEAT = f"""
    INSERT INTO treadle_servers VALUES (%s, {NOW} + {LEASE_SECONDS})
    ON CONFLICT (server_id) DO UPDATE SET expires_at = excluded.expires_at"""
_BURY = "DELETE FROM treadle_servers WHERE server_id = :id AND expires_at = :expires_at"
SESSION_OF_WORKER = "'treadle worker ' || right({}, 16) || ' '"
"""SQL for the name of a worker's session, up to the time of its beat, given its id."""
WORKERS = f"""(
    SELECT worker_id, concurrency, beat IS NOT NULL AS has_session,
        least(abs({NOW} - beat), abs({NOW} - CAST(extract(epoch FROM seen_at) AS float8))) AS silence
    FROM treadle_workers LEFT JOIN (
        SELECT substring(application_name FROM '^.* ') AS session,
            max(CAST(substring(application_name FROM ' ([0-9]+[.]?[0-9]*)$') AS float8)) AS beat
        FROM pg_stat_activity
        WHERE datname = current_database() AND starts_with(application_name, 'treadle worker ') GROUP BY 1
    ) AS beats ON session = {SESSION_OF_WORKER.format("worker_id")}) AS workers"""
"""A fleet's workers, with the seconds since each one's heartbeat. `fleet/heartbeat.py` explains it."""
_FLEET_SECONDS = 30
"""After so long a silence of all its workers, a fleet's runs are free to be taken."""


class Peers(ABC):
    id: str
    """This server's."""

    @abstractmethod
    def others(self) -> set[str]:
        """The ids of the other servers that may be alive. While there are any, ask four times a second."""

    @abstractmethod
    def leave(self) -> None:
        """Let the others take this server's runs."""


def join(db: str | PathLike[str], database: Database) -> Peers:
    return _OnPostgres(db, database) if is_postgres(db) else _OnSqlite(db, database)


class _OnSqlite(Peers):
    def __init__(self, path: str | PathLike[str], database: Database) -> None:
        self._database = database
        self._presence = Presence(locate(path), partial(new_holder_name, LEASE_SECONDS))
        self.id = self._presence.announce()
        self._add_row()

    def others(self) -> set[str]:
        self._presence.announce()
        listed = {
            server_id for (server_id,) in self._database.query("SELECT server_id FROM treadle_servers", {})
        }
        if self.id not in listed:
            self._add_row()
        living = set(filter(self._presence.is_alive, listed - {self.id}))
        for dead in listed - living - {self.id}:
            self._database.query(_BURY, {"id": dead, "expires_at": 0})
        return living

    def leave(self) -> None:
        self._presence.withdraw()
        with suppress(StorageError):
            self._database.query(_BURY, {"id": self.id, "expires_at": 0})

    def _add_row(self) -> None:
        self._database.query("INSERT OR IGNORE INTO treadle_servers VALUES (:id, 0)", {"id": self.id})


class _OnPostgres(Peers):
    def __init__(self, url: str, database: Database) -> None:
        self.id = new_holder_name(LEASE_SECONDS)
        self._database = database
        self._watches: dict[str, Watch] = {}
        self._worker_heard_at = -float("inf")
        self._leaving = Event()
        # With a thread and a connection of its own, so that a busy server does not look like a dead one.
        self._own = PostgresDatabase(url, None, 1)
        try:
            self._own.execute(_BEAT, [self.id])
        except StorageError:
            self._own.close()
            raise
        self._heart = Thread(target=self._beat, name="treadle-server-heartbeat", daemon=True)
        self._heart.start()

    def others(self) -> set[str]:
        sql = f"SELECT server_id, expires_at, expires_at < {NOW} FROM treadle_servers WHERE server_id != :id"
        watches = {}
        for row in self._database.query(sql, {"id": self.id}):
            claim = Claim(*row)
            watch = self._watches.get(claim.holder)
            if watch is None or not watch.is_of(claim):
                watch = Watch(claim)
            if watch.has_lapsed(claim):
                self._database.query(_BURY, {"id": claim.holder, "expires_at": claim.expires_at})
            else:
                watches[claim.holder] = watch
        self._watches = watches
        return {*watches, QUEUE} if self._has_workers() else {*watches}

    def leave(self) -> None:
        self._leaving.set()
        self._heart.join(2)

    def _has_workers(self) -> bool:
        [(has_table,)] = self._database.query("SELECT to_regclass('treadle_workers') IS NOT NULL", {})
        silence = self._database.query(f"SELECT min(silence) FROM {WORKERS}", {})[0][0] if has_table else None
        if silence is None:
            return False
        # A worker that has to connect again looks silent for a moment.
        self._worker_heard_at = max(self._worker_heard_at, monotonic() - silence)
        return monotonic() - self._worker_heard_at < _FLEET_SECONDS

    def _beat(self) -> None:
        while not self._leaving.wait(beat_seconds(LEASE_SECONDS)):
            with suppress(StorageError):
                self._own.execute(_BEAT, [self.id], patience=0)
        with suppress(StorageError):
            self._own.execute("DELETE FROM treadle_servers WHERE server_id = %s", [self.id], patience=1)
        self._own.close()
