"""A worker's part in each run that DBOS gives it.

DBOS decides which worker should have a run. Each attempt then takes the run's next epoch, and only the
newest may write parts or an ending, just as only the holder of the thread's lease may write checkpoints.
"""

import asyncio
from contextvars import Context
from time import monotonic
from typing import NamedTuple, TypeVar

import psycopg

from treadle.errors import StorageError, ThreadBusyError
from treadle.flows import Flow, Sleep
from treadle.graph import Task, Wrapper
from treadle.server.runners.fleet import signals
from treadle.server.runners.fleet.heartbeat import SILENCE_SECONDS
from treadle.server.runners.fleet.queue import Queue
from treadle.server.runners.fleet.tables import patiently
from treadle.server.runners.fleet.writers import Courier, Writer
from treadle.server.runners.handover import Handover
from treadle.server.service.execution import Executor, Handle, Outcome
from treadle.server.service.log import logger
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import off_loop
from treadle.storage.log.backend import Lease
from treadle.storage.savers.rules import lease_lost

T = TypeVar("T")

_TRIES_APART = 2
"""A run's last tries never share a worker with another's, so one that kills workers takes none with it."""
_PAUSE_SECONDS = 0.5

_STANDING = f"""
    SELECT workflow_uuid, graph, attempts, epoch, cancel_reason IS NOT NULL, run_id IS NULL
    FROM {{queue}}.workflow_status AS flow
    LEFT JOIN (SELECT * FROM treadle_runs WHERE {UNFINISHED}) AS run ON run_id = workflow_uuid
    WHERE workflow_uuid = ANY(:run_ids) AND flow.status = 'PENDING' AND executor_id = :worker_id"""


class _Standing(NamedTuple):
    """Where a run stands whose workflow is this worker's."""

    graph: str
    attempts: int
    epoch: int
    is_cancelled: bool
    has_ended: bool


class _Superseded(Exception):
    pass


class _Claim(Handle):
    def __init__(self, attempts: "Attempts", run_id: str) -> None:
        super().__init__()
        self.run_id = run_id
        self.is_suspect = False
        self.has_begun_a_node = False
        self.confirmed_at = monotonic()
        """When the run was last known to be this worker's."""
        self.middleware = [_WhenSure(self)]
        self._attempts = attempts

    def holds(self, standing: _Standing | None) -> bool:
        return standing is not None and standing.epoch == self.epoch

    def on_hold(self) -> None:
        """A worker that froze before it had the lease must not use it for a run that has moved on."""
        asked_at = monotonic()
        if not self.holds(self._attempts._standings([self.run_id]).get(self.run_id)):
            raise _Superseded("Another worker has the run now.")
        self.confirmed_at = asked_at


class _WhenSure(Wrapper):
    """A worker that thaws begins no node or tool until `review` has found that the run is still its own."""

    def __init__(self, claim: _Claim) -> None:
        self._claim = claim

    def wrap_task(self, task: Task, work: Flow[T]) -> Flow[T]:
        while monotonic() - self._claim.confirmed_at > SILENCE_SECONDS / 2:
            yield Sleep(0.05)
        self._claim.has_begun_a_node = True
        return (yield from work)


class Attempts:
    def __init__(
        self, executor: Executor, queue: Queue, courier: Courier, worker_id: str, concurrency: int
    ) -> None:
        self._executor = executor
        self._database = executor.runs.database
        self._queue = queue
        self._worker_id = worker_id
        self._concurrency = concurrency
        self._handover = Handover(executor)
        self._courier = courier
        self._turns: dict[str, asyncio.Task[bool]] = {}
        self._claims: set[_Claim] = set()
        self._missing_graphs: set[str] = set()
        self._draining = False

    async def see_through(self, run_id: str) -> bool:
        """Execute a run until it has ended. False if its workflow becomes another's first."""
        # A worker that was frozen may be given a run again that it has not yet let go of.
        turn = asyncio.create_task(self._take_turn(run_id, self._turns.get(run_id)), context=Context())
        self._turns[run_id] = turn
        try:
            return await turn
        finally:
            if self._turns.get(run_id) is turn:
                del self._turns[run_id]

    @property
    def is_full(self) -> bool:
        return len(self._claims) >= self._concurrency

    def cancel(self, run_id: str) -> None:
        for claim in self._claims:
            if claim.run_id == run_id:
                claim.cancel()

    async def review(self) -> None:
        """Stop the attempts that were cancelled or taken over, whether or not a signal said so."""
        if claims := [claim for claim in self._claims if claim.epoch is not None]:
            asked_at = monotonic()
            standings = await off_loop(self._standings, [claim.run_id for claim in claims])
            for claim in claims:
                if not claim.holds(standings.get(claim.run_id)):
                    claim.abort()
                elif standings[claim.run_id].is_cancelled:
                    claim.cancel()
                else:
                    claim.confirmed_at = asked_at

    async def drain(self, hurry: asyncio.Event) -> None:
        """Hand each run on when its step is done. Past the limit, or in a hurry, cut the steps short."""
        self._draining = True
        for claim in self._claims:
            claim.drain()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._executor.limits.drain_seconds
        while self._turns and loop.time() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)
        for claim in self._claims:
            claim.abort()
        if self._turns:
            await asyncio.wait(self._turns.values(), timeout=2)

    async def _take_turn(self, run_id: str, earlier: "asyncio.Task[bool] | None") -> bool:
        if earlier is not None:
            await asyncio.wait([earlier])
        has_paused = False
        while True:
            try:
                standing = (await off_loop(self._standings, [run_id])).get(run_id)
                if standing is None or standing.has_ended:
                    return standing is not None
                if not self._draining and self._can_take(run_id, standing):
                    if await self._attempt(run_id, standing):
                        return True
                elif self._draining or has_paused:
                    await off_loop(self._queue.hand_on, run_id)
                    await signals.send(self._database, signals.WORK)
                    return False
                else:  # Or a run that no worker can take would go round as fast as the queue allows.
                    has_paused = True
                    await asyncio.sleep(_PAUSE_SECONDS)
            except Exception as error:
                trace = None if isinstance(error, StorageError) else error
                logger.error("Run %s could not go on; trying again: %s", run_id, error, exc_info=trace)
                await asyncio.sleep(1)

    def _can_take(self, run_id: str, standing: _Standing) -> bool:
        if standing.is_cancelled:
            return True
        if standing.graph not in self._executor.catalog.graphs:
            if standing.graph not in self._missing_graphs:
                self._missing_graphs.add(standing.graph)
                logger.warning("This worker has no graph %r, so its runs wait for another.", standing.graph)
            return False
        is_blocked = self._is_suspect(standing) and any(claim.is_suspect for claim in self._claims)
        return not (self.is_full or is_blocked or self._handover.has_declined(run_id))

    def _is_suspect(self, standing: _Standing) -> bool:
        return standing.attempts >= max(1, self._executor.limits.attempts - _TRIES_APART)

    async def _attempt(self, run_id: str, standing: _Standing) -> bool:
        executor, claim = self._executor, _Claim(self, run_id)
        claim.is_suspect = self._is_suspect(standing)
        self._claims.add(claim)
        try:
            run = await off_loop(executor.runs.start, run_id)
            if run is None:
                return False
            claim.epoch = run.epoch
            writer, is_whole = Writer(self._courier, run, executor.limits.stream_bytes), False
            try:
                outcome = await executor.attempt(run, writer.put, claim)
                if isinstance(outcome, dict):
                    claim.last_writes = writer.last_writes()
                has_ended, is_whole = await self._settle(run, outcome, claim)
            finally:
                await writer.close(is_whole=is_whole)
            if claim.cancelled or not self._draining:
                await claim.stopped(executor.limits.stop_seconds)
            return has_ended
        finally:
            self._claims.discard(claim)

    async def _settle(self, run: Run, outcome: Outcome, claim: _Claim) -> tuple[bool, bool]:
        """Says whether the run has ended, and whether a later attempt would repeat none of its parts."""
        if not claim.cancelled:
            if _is_cut_off(outcome, run.thread_id):
                logger.warning("Run %s was cut off, and goes on from its checkpoint: %s", run.run_id, outcome)
                return False, False
            if await patiently(self._handover.declines, run, outcome):
                await patiently(off_loop, self._executor.runs.hand_back, run.run_id, run.epoch)
                return False, not claim.has_begun_a_node
        has_ended = await patiently(self._executor.record, run, outcome, claim)
        return has_ended, has_ended or not isinstance(outcome, asyncio.CancelledError)

    def _standings(self, run_ids: list[str]) -> dict[str, _Standing]:
        rows = self._database.query(
            _STANDING.format(queue=self._queue.schema), {"run_ids": run_ids, "worker_id": self._worker_id}
        )
        return {run_id: _Standing(*rest) for run_id, *rest in rows}


def _is_cut_off(outcome: object, thread_id: str) -> bool:
    """Losing the thread or the database is no fault of the run's, so it is not how the run ends."""
    if isinstance(outcome, ThreadBusyError):
        return outcome.args == lease_lost(Lease(thread_id, 0, "", 0)).args
    if isinstance(outcome, StorageError):
        cause = outcome.__cause__  # During a failover, the old primary may be there and read-only.
        return isinstance(cause, psycopg.OperationalError | psycopg.errors.ReadOnlySqlTransaction)
    return isinstance(outcome, _Superseded)
