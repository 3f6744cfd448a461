"""How workers show that they live, and find the workflows of those that do not. Every method blocks."""

from time import monotonic
from typing import NamedTuple

from treadle.storage.savers.claims import LEASE_SECONDS
from treadle.storage.sql.postgres import PostgresDatabase

BEAT_SECONDS = 0.5
SILENCE_SECONDS = LEASE_SECONDS
"""A silent worker's runs are taken from it just as its leases lapse."""

# When the clock steps, everyone looks silent until their next beat. So we time a silence's end here.
_DOUBT_SECONDS = 2 * BEAT_SECONDS
_LIVING = f"""
    SELECT * FROM treadle_workers
    WHERE abs(extract(epoch FROM now() - seen_at)) < {SILENCE_SECONDS - _DOUBT_SECONDS}"""
# The lost are found by what they hold, so it does not matter how long ago their rows were swept away.
_BEAT = f"""
    WITH mine AS (
        INSERT INTO treadle_workers VALUES (%(id)s, %(concurrency)s, now())
        ON CONFLICT (worker_id) DO UPDATE SET seen_at = now() RETURNING *
    ), living AS ({_LIVING} UNION ALL SELECT * FROM mine)
    SELECT min(concurrency), min(worker_id) = %(id)s, ARRAY(
        SELECT executor_id FROM {{queue}}.workflow_status WHERE status = 'PENDING'
        EXCEPT SELECT worker_id FROM living)
    FROM living"""


class Census(NamedTuple):
    concurrency: int
    """The least of any living worker's."""
    leads: bool
    """This is the one worker that tidies up."""
    lost: list[str]


class Heartbeat:
    """It has a connection of its own, and goes by the database's clock."""

    def __init__(self, url: str, queue_schema: str, worker_id: str, concurrency: int) -> None:
        self._db = PostgresDatabase(url, None, 1)
        self._beat = _BEAT.format(queue=queue_schema)
        self._values = {"id": worker_id, "concurrency": concurrency}
        self._last_beat: float | None = None
        self._judges_from = 0.0
        self._missing_since: dict[str, float] = {}

    def beat(self) -> Census:
        census = Census(*self._db.execute(self._beat, self._values)[0])
        now = monotonic()
        if self._last_beat is not None and now - self._last_beat > SILENCE_SECONDS / 2:
            # The database may have been away for everyone, so the others get time to report back.
            self._judges_from = now + SILENCE_SECONDS
        self._last_beat = now
        self._missing_since = {worker: self._missing_since.get(worker, now) for worker in census.lost}
        lost = [worker for worker, since in self._missing_since.items() if now - since >= _DOUBT_SECONDS]
        return census._replace(lost=lost if now >= self._judges_from else [])

    def forget_the_dead(self) -> None:
        self._db.execute("DELETE FROM treadle_workers WHERE seen_at < now() - interval '1 minute'")

    def leave(self) -> None:
        """Let others take whatever this worker still holds, at once."""
        try:
            self._db.execute("DELETE FROM treadle_workers WHERE worker_id = %(id)s", self._values, patience=1)
        finally:
            self._db.close()
