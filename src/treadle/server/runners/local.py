"""The runner that executes runs in the server's own process.

Another server may share the database, as while one replaces the other. So a run belongs to the server that
accepted it, until that one stops, dies or passes it on; the others look for such runs all the time. The
table decides everything: a run starts only if it is still this server's and is first in its thread's line,
and an attempt that has been superseded records nothing.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from os import PathLike
from time import monotonic, time
from typing import Any

from treadle.errors import StorageError, ThreadBusyError
from treadle.server.runners import peers
from treadle.server.runners.feed import Feed
from treadle.server.runners.handover import Handover
from treadle.server.runners.replays import Replays
from treadle.server.service.execution import Executor, Handle, Outcome
from treadle.server.service.log import logger
from treadle.server.service.parts import Part, gap
from treadle.server.service.tables.runs import Holding, Run, RunTable
from treadle.server.service.tables.sql import off_loop

_POLL_SECONDS = 0.25
_ALONE_SECONDS = 1
"""How often a server that has no peers looks for runs that are nobody's."""
_SETTLE_SECONDS = 1
"""How long a run that has just been accepted is left to whoever is about to start it."""


class _Attempt(Handle):
    def __init__(self, runs: RunTable) -> None:
        super().__init__()
        self.run: Run | None = None
        self._runs = runs
        self._begun_at = 0.0

    def begin(self, run: Run) -> None:
        self.run, self.epoch, self._begun_at = run, run.epoch, monotonic()

    def on_hold(self) -> None:
        """A server that froze before it had the lease must not use it for a run that has moved on."""
        if self.run and monotonic() - self._begun_at > _SETTLE_SECONDS:
            present = self._runs.get(self.run.run_id)
            if present is None or present.epoch != self.epoch:
                raise ThreadBusyError("Another server has the run now.")


@dataclass(slots=True)
class _Entry:
    run_id: str
    feed: Feed
    handle: _Attempt
    is_inherited: bool
    """Whether another process accepted the run."""
    has_left: bool = False
    """Whether the run went to another process before it had ended."""
    timer: asyncio.Task[None] | None = None
    """The task that waits until a delayed run is due."""


class LocalRunner:
    crons = None

    def __init__(self, db: str | PathLike[str], executor: Executor) -> None:
        self._db = db
        self._executor = executor
        self._runs = executor.runs
        self._limits = executor.limits
        self._handover = Handover(executor)
        self._reviewing: asyncio.Task[None] | None = None
        self._peers: peers.Peers | None = None
        self._reset()

    def _reset(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lanes: dict[str, deque[_Entry]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(self._limits.concurrent_runs)
        self._replays = Replays(self._limits)
        self._others: set[str] = set()
        self._has_news = asyncio.Event()
        self._stopping = False

    async def start(self) -> None:
        self._reset()
        if self._peers:  # It was started before, on an event loop that ended without stopping it.
            await off_loop(self._peers.leave)
        await off_loop(self._handover.announce)
        self._peers = await off_loop(peers.join, self._db, self._runs.database)
        self._runs.server_id = self._peers.id
        await self._review(self._peers, settled_by=float("inf"))
        self._reviewing = asyncio.create_task(self._keep_reviewing(self._peers), context=Context())

    async def submit(self, run: Run) -> None:
        self._queue(run, is_inherited=False)

    async def cancel(self, run: Run) -> None:
        if entry := self._entries.get(run.run_id):
            entry.handle.cancel()
            if run.has_ended:
                self._retire(entry)
        elif not run.has_ended:  # Its own server will see the mark. If it has none, this one ends it.
            self._has_news.set()

    async def follow(self, run: Run, after: int) -> AsyncIterator[list[Part]]:
        found: Run | None = run
        has_told_of_gap = False
        while True:
            entry = self._entries.get(run.run_id)
            if feed := entry.feed if entry else self._replays.get(run.run_id):
                async for batch in feed.read(after):
                    yield batch
                if self._stopping or not (entry and entry.has_left):
                    return
                has_told_of_gap = False
            elif not has_told_of_gap:  # This process never had its parts, or has them no longer.
                yield [gap("expired")]
                has_told_of_gap = True
            elif found is None or found.has_ended or self._stopping:
                return
            else:
                await asyncio.sleep(_POLL_SECONDS)
                found = await off_loop(self._runs.get, run.run_id)
                yield []

    async def stop(self) -> None:
        self._stopping = True
        for entry in self._entries.values():
            if entry.timer:
                entry.timer.cancel()
        for halt in (Handle.drain, Handle.abort):
            for entry in self._entries.values():
                halt(entry.handle)
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=self._limits.drain_seconds)
        if self._reviewing and self._reviewing.get_loop() is asyncio.get_running_loop():
            self._reviewing.cancel()
            await asyncio.wait([self._reviewing])
        if self._peers:
            leaving, self._peers = self._peers, None
            await off_loop(leaving.leave)
        for entry in self._entries.values():
            entry.feed.close()

    async def _keep_reviewing(self, among: peers.Peers) -> None:
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if self._others else _ALONE_SECONDS):
                        await self._has_news.wait()
                self._has_news.clear()
                self._replays.forget_old()
                try:
                    await self._review(among, settled_by=time() - _SETTLE_SECONDS)
                except Exception as error:
                    logger.warning("%s", error, exc_info=not isinstance(error, StorageError))
        finally:
            if not self._stopping:  # The event loop is ending, and nothing here will run any more.
                among.leave()

    async def _review(self, among: peers.Peers, settled_by: float) -> None:
        """Act on what other servers have done to this one's runs, and take up those that are nobody's."""
        entries = [*self._entries.values()]
        holdings = {holding.run_id: holding for holding in await off_loop(self._runs.holdings)}
        self._others = await off_loop(among.others)
        for entry in entries:
            self._follow_table(entry, holdings.get(entry.run_id))
        free = [holding for holding in holdings.values() if self._is_free(holding, settled_by)]
        for holding in free:
            if not self._stopping and (run := await off_loop(self._runs.take, holding)):
                self._queue(run, is_inherited=True)

    def _follow_table(self, entry: _Entry, holding: Holding | None) -> None:
        if holding is None:
            if entry.handle.run is None:  # Otherwise it may be this server that is just ending it.
                self._retire(entry)
        elif holding.server_id != self._runs.server_id:
            entry.handle.abort()
            self._let_go(entry)
        elif holding.is_cancelled and not entry.handle.cancelled:
            entry.handle.cancel()

    def _is_free(self, holding: Holding, settled_by: float) -> bool:
        if holding.run_id in self._entries or holding.server_id in self._others:
            return False
        # Servers of earlier versions put no id on their runs.
        if holding.server_id in (None, self._runs.server_id) and holding.updated_at > settled_by:
            return False
        is_for_another = bool(self._others) and self._handover.has_declined(holding.run_id)
        return holding.is_cancelled or (holding.graph in self._executor.catalog.graphs and not is_for_another)

    def _queue(self, run: Run, is_inherited: bool) -> None:
        if self._stopping or run.run_id in self._entries:
            return
        feed = Feed(self._limits.stream_bytes, continued=is_inherited and run.epoch > 0)
        entry = self._entries[run.run_id] = _Entry(run.run_id, feed, _Attempt(self._runs), is_inherited)
        if run.due_at is None:
            self._line_up(run.thread_id, entry)
        else:
            entry.timer = self._spawn(self._line_up_when_due(run, run.due_at, entry))

    def _line_up(self, thread_id: str, entry: _Entry) -> None:
        if thread_id not in self._lanes:
            self._lanes[thread_id] = deque()
            self._spawn(self._work_through(thread_id))
        self._lanes[thread_id].append(entry)

    async def _line_up_when_due(self, run: Run, due_at: float, entry: _Entry) -> None:
        await asyncio.sleep(due_at - time())
        with suppress(StorageError):  # It then keeps its old place in the table, which holds up no other run.
            await off_loop(self._runs.release, run.run_id)
        entry.timer = None
        self._line_up(run.thread_id, entry)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # The work outlives the request that began it, and must not carry its context into other runs.
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _work_through(self, thread_id: str) -> None:
        lane = self._lanes[thread_id]
        while lane and not self._stopping:
            entry = lane[0]
            try:
                if self._entries.get(entry.run_id) is not entry:
                    lane.popleft()
                elif entry.is_inherited and await self._is_running_elsewhere(thread_id):
                    await asyncio.sleep(_POLL_SECONDS)
                elif not await self._execute(entry):
                    await self._wait_in_line(thread_id, entry)
            except Exception as error:
                trace = None if isinstance(error, StorageError) else error
                logger.error(
                    "Run %s could not be recorded; trying again: %s", entry.run_id, error, exc_info=trace
                )
                await asyncio.sleep(1)
        del self._lanes[thread_id]

    async def _execute(self, entry: _Entry) -> bool:
        """Make one attempt. False if the table would not let the run start."""
        executor, handle = self._executor, entry.handle
        async with self._slots:
            if self._stopping:
                return True
            run = await off_loop(self._runs.start_in_turn, entry.run_id)
            if run is None:
                return False
            handle.begin(run)
            outcome = await executor.attempt(run, entry.feed.put, handle)
            if not handle.cancelled and await self._is_for_another(run, outcome):
                await off_loop(self._runs.pass_on, run)
                self._let_go(entry)
            elif await executor.record(run, outcome, handle):
                self._retire(entry)
            elif not self._stopping:
                self._let_go(entry)
            if not self._stopping:
                await handle.stopped(self._limits.stop_seconds)
        return True

    async def _is_for_another(self, run: Run, outcome: Outcome) -> bool:
        if not isinstance(outcome, Exception):
            return False
        if self._peers and not self._others:  # One may have started since the last review.
            self._others = await off_loop(self._peers.others)
        return bool(self._others) and await self._handover.declines(run, outcome)

    async def _wait_in_line(self, thread_id: str, entry: _Entry) -> None:
        lane, line = self._lanes[thread_id], await off_loop(self._runs.holdings, thread_id)
        self._follow_table(entry, _find(line, entry.run_id))
        first = next((holding.run_id for holding in line if not holding.is_delayed), None)
        earlier = next((other for other in lane if other is self._entries.get(first or "")), entry)
        if earlier is not entry:  # It was taken up after this one had been accepted.
            lane.remove(earlier)
            lane.appendleft(earlier)
        elif _find(line, entry.run_id) is None:
            self._retire(entry)
        elif first != entry.run_id:
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_running_elsewhere(self, thread_id: str) -> bool:
        """A server of an earlier version may still be at a run that it accepted."""
        threads = self._executor.threads
        info = await off_loop(lambda: (thread := threads.table.get(thread_id)) and threads.info(thread))
        return info is not None and info.status == "busy"

    def _retire(self, entry: _Entry) -> None:
        if self._drop(entry):
            self._replays.add(entry.run_id, entry.feed)

    def _let_go(self, entry: _Entry) -> None:
        if self._drop(entry):
            entry.has_left = True

    def _drop(self, entry: _Entry) -> bool:
        if self._entries.get(entry.run_id) is not entry:
            return False
        del self._entries[entry.run_id]
        entry.feed.close()
        if entry.timer:
            entry.timer.cancel()
        return True


def _find(line: Iterable[Holding], run_id: str) -> Holding | None:
    return next((holding for holding in line if holding.run_id == run_id), None)
