"""How workers show that they live, and find the workflows of those that do not. Every method blocks.

A heartbeat writes nothing. A worker has a row, and at each beat it puts the database's time into the name of
its session, which every other session can read in `pg_stat_activity`. That name goes when the connection
does, which may be only for a moment, so each worker also remembers when it last heard of the others.

The row has a time too, that of the worker's arrival. While some worker shows life only there, as those of
earlier releases do, all write their beats there as well.
"""

from time import monotonic
from typing import NamedTuple

from treadle.server.runners.peers import SESSION_OF_WORKER, WORKERS
from treadle.storage.sql.postgres import PostgresDatabase

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 4.0
"""After so long, a silent worker's runs are taken from it."""

# When the database's clock steps, everyone looks silent until their next beat. So the last part of a silence
# is timed on this process's own steady clock.
_DOUBT_SECONDS = 2 * BEAT_SECONDS
_FORGET_SECONDS = 60

_BEAT = f"""SELECT set_config(
    'application_name', {SESSION_OF_WORKER.format("%(id)s::text")} || extract(epoch FROM now()), false)"""
_SIGN = """
    INSERT INTO treadle_workers VALUES (%(id)s, %(concurrency)s, now())
    ON CONFLICT (worker_id) DO UPDATE SET seen_at = now()"""
# The lost are found by what they hold, so it does not matter how long ago their rows were swept away.
_CENSUS = f"""
    SELECT coalesce(worker_id, executor_id), concurrency, executor_id IS NOT NULL, has_session IS TRUE,
        coalesce(silence, 'infinity')
    FROM {WORKERS} FULL JOIN (
        SELECT DISTINCT executor_id FROM {{queue}}.workflow_status WHERE status = 'PENDING'
    ) AS holders ON executor_id = worker_id"""


class Census(NamedTuple):
    concurrency: int
    """The least of any living worker's."""
    leads: bool
    """This is the one worker that tidies up."""
    lost: list[str]


class _Sighting(NamedTuple):
    worker_id: str
    concurrency: int | None
    """None if it has no row."""
    has_work: bool
    has_session: bool
    silence: float

    @property
    def is_living(self) -> bool:
        return self.silence < SILENCE_SECONDS - _DOUBT_SECONDS


class Heartbeat:
    """It has a connection of its own, and goes by the database's clock."""

    def __init__(self, url: str, queue_schema: str, worker_id: str, concurrency: int) -> None:
        self._db = PostgresDatabase(url, None, 1)
        self._census = _CENSUS.format(queue=queue_schema)
        self._id, self._concurrency = worker_id, concurrency
        self._values = {"id": worker_id, "concurrency": concurrency}
        self._last_beat: float | None = None
        self._judges_from = 0.0
        self._lost_at: dict[str, float] = {}
        """When each of the others will count as lost, if no more is heard of it."""

    def beat(self) -> Census:
        self._db.execute(_BEAT, self._values)
        seen = [_Sighting(*row) for row in self._db.execute(self._census)]
        living = {each.worker_id: each for each in seen if each.is_living}
        if self._id not in living or not all(each.has_session for each in living.values()):
            self._db.execute(_SIGN, self._values)
        now = monotonic()
        if self._last_beat is not None and now - self._last_beat > SILENCE_SECONDS / 2:
            # The database may have been away for everyone, so the others get time to report back.
            self._judges_from = now + SILENCE_SECONDS
        self._last_beat = now
        others = [each for each in seen if each.worker_id != self._id]
        self._lost_at = {each.worker_id: self._deadline(each, now) for each in others}
        lost = [each.worker_id for each in others if each.has_work and self._lost_at[each.worker_id] <= now]
        least = min([self._concurrency, *(each.concurrency for each in living.values() if each.concurrency)])
        return Census(least, self._id == min([self._id, *living]), lost if now >= self._judges_from else [])

    def _deadline(self, worker: _Sighting, now: float) -> float:
        if worker.is_living:
            return now - worker.silence + SILENCE_SECONDS
        known = self._lost_at.get(worker.worker_id, now + _DOUBT_SECONDS)
        has_left = worker.concurrency is None
        return min(known, now + _DOUBT_SECONDS) if has_left else known

    def forget_the_dead(self) -> None:
        if dead := [worker for worker, at in self._lost_at.items() if at < monotonic() - _FORGET_SECONDS]:
            self._db.execute("DELETE FROM treadle_workers WHERE worker_id = ANY(%s)", [dead])

    def leave(self) -> None:
        """Let others take whatever this worker still holds, at once."""
        try:
            self._db.execute("DELETE FROM treadle_workers WHERE worker_id = %(id)s", self._values, patience=1)
        finally:
            self._db.close()
