"""The runner of a server that leaves its runs to workers."""

from collections.abc import AsyncIterator
from time import monotonic

from treadle.server.runners import peers
from treadle.server.runners.fleet import signals
from treadle.server.runners.fleet.crons import CronTable
from treadle.server.runners.fleet.queue import Queue
from treadle.server.runners.fleet.readers import Readers
from treadle.server.runners.fleet.relay import place_for
from treadle.server.runners.fleet.tables import RELAYS, SCHEMA
from treadle.server.runners.handover import Handover
from treadle.server.service.execution import Executor
from treadle.server.service.parts import Part
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Query, off_loop

_NEVER_QUEUED = f"""
    SELECT thread_id FROM treadle_runs WHERE {UNFINISHED} AND NOT EXISTS (
        SELECT FROM {{queue}}.workflow_status WHERE workflow_uuid IN (run_id, concat('due-', run_id)))
    EXCEPT SELECT thread_id FROM treadle_runs JOIN treadle_servers USING (server_id)
    WHERE {UNFINISHED} AND expires_at > {peers.NOW}"""
_NEVER_SCHEDULED = (
    "SELECT cron_id FROM treadle_crons EXCEPT SELECT schedule_name FROM {queue}.workflow_schedules"
)


class FleetRunner:
    """A run's workflow is made in the transaction that accepts it, so neither exists without the other."""

    def __init__(self, url: str, executor: Executor, relay: str | None = None) -> None:
        self._place = place_for(relay, url)
        executor.runs.database.install(SCHEMA, RELAYS)
        self._url = url
        self._runs = executor.runs
        self._database = self._runs.database
        self._replay_seconds = executor.limits.replay_seconds
        self._readers = Readers(self._database, self._replay_seconds)
        self._receiver: signals.Receiver | None = None
        self.queue = Queue(url)
        self._runs.on_queued, self._runs.server_id = self._enqueue, peers.QUEUE
        self._signal_at = 0.0
        Handover(executor).announce()
        self.crons = CronTable(self._database, self.queue, executor.limits)

    async def start(self) -> None:
        await off_loop(self.adopt)
        if self._receiver:
            self._receiver.close()
        readers = self._readers = Readers(self._database, self._replay_seconds)
        await readers.relay.open(self._place)
        self._receiver = signals.Receiver(self._url, {signals.NEWS: readers.wake}, readers.relay.register)

    async def submit(self, run: Run) -> None:
        """Its workflow, and the signal to the workers, were part of that transaction."""

    async def cancel(self, run: Run) -> None:
        """DBOS is not told, as it would start the thread's next run before this one had stopped."""
        await signals.send(self._database, signals.NEWS if run.has_ended else signals.CANCEL, run.run_id)

    def follow(self, run: Run, after: int) -> AsyncIterator[list[Part]]:
        return self._readers.follow(run, after)

    async def stop(self) -> None:
        if self._receiver:
            self._receiver.close()
        await self._readers.close()
        await off_loop(self.queue.close)

    def _enqueue(self, query: Query, run: Run) -> None:
        self.queue.enqueue(query, run)
        # PostgreSQL commits the transactions that notify one at a time, fsync and all, so few of them do.
        if run.due_at is None and (now := monotonic()) >= self._signal_at:
            self._signal_at = now + signals.WORK_SECONDS
            query(f"SELECT pg_notify('{signals.WORK}', '')", {})

    def adopt(self) -> None:
        """Queue what a server without workers left unfinished, or what another queue had. It blocks."""
        for (thread_id,) in self._database.query(_NEVER_QUEUED.format(queue=self.queue.schema), {}):
            self._runs.queue_again(thread_id)
        for (cron_id,) in self._database.query(_NEVER_SCHEDULED.format(queue=self.queue.schema), {}):
            self.crons.tidy(cron_id)
