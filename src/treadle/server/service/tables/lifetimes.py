"""How long threads may lie unused. Every method blocks.

Programs that know nothing of this table also delete threads. So a row names its thread's time of creation,
and never applies to a later thread with the same id.
"""

from time import time
from typing import NamedTuple

from treadle.server.service.requests import Ttl
from treadle.server.service.tables.sql import Database
from treadle.server.service.tables.threads import Thread

_PAGE = 100
_SET = """INSERT INTO treadle_lifetimes VALUES (:thread_id, :created_at, :seconds, :strategy, :due_at)
    ON CONFLICT (thread_id) DO UPDATE
    SET created_at = :created_at, seconds = :seconds, strategy = :strategy, due_at = :due_at"""
_COLUMNS = "thread_id, created_at, seconds, strategy, due_at"
_UNCHANGED = "thread_id = :thread_id AND due_at = :due_at"


class Lifetime(NamedTuple):
    thread_id: str
    created_at: float
    seconds: float
    strategy: str
    due_at: float
    """The earliest that it can end. Using the thread does not move this, so that runs cost no more."""


class LifetimeTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def set(self, thread: Thread, ttl: Ttl) -> None:
        seconds = 60 * ttl.ttl
        lifetime = Lifetime(thread.thread_id, thread.created_at, seconds, ttl.strategy, time() + seconds)
        self._db.query(_SET, lifetime._asdict())

    def of(self, thread: Thread) -> Ttl | None:
        sql = "SELECT seconds, strategy FROM treadle_lifetimes WHERE thread_id = :id AND created_at = :at"
        rows = self._db.query(sql, {"id": thread.thread_id, "at": thread.created_at})
        return next((Ttl(ttl=seconds / 60, strategy=strategy) for seconds, strategy in rows), None)

    def due(self) -> list[Lifetime]:
        sql = f"SELECT {_COLUMNS} FROM treadle_lifetimes WHERE due_at <= :now ORDER BY due_at LIMIT {_PAGE}"
        return [*map(Lifetime._make, self._db.query(sql, {"now": time()}))]

    def claim(self, lifetime: Lifetime, until: float) -> bool:
        """Put off the next look at a lifetime. False if it has been changed, or another server was first."""
        sql = f"UPDATE treadle_lifetimes SET due_at = :until WHERE {_UNCHANGED} RETURNING 1"
        return bool(self._db.query(sql, lifetime._asdict() | {"until": until}))

    def forget(self, lifetime: Lifetime) -> None:
        self._db.query(f"DELETE FROM treadle_lifetimes WHERE {_UNCHANGED}", lifetime._asdict())
