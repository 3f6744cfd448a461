"""The runner that executes runs in the server's own process."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from time import monotonic, time
from typing import Any

from treadle.errors import StorageError
from treadle.server.runners.feed import Feed
from treadle.server.service.execution import Executor, Handle
from treadle.server.service.log import logger
from treadle.server.service.parts import Part, gap
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.sql import off_loop

_POLL_SECONDS = 0.25
_FEED_OVERHEAD = 1500


@dataclass(slots=True)
class _Entry:
    run_id: str
    feed: Feed
    is_inherited: bool
    """Whether another process accepted the run."""
    handle: Handle = field(default_factory=Handle)
    timer: asyncio.Task[None] | None = None
    """The task that waits until a delayed run is due."""


class LocalRunner:
    crons = None

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._limits = executor.limits
        self._reset()

    def _reset(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lanes: dict[str, deque[_Entry]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(self._limits.concurrent_runs)
        self._replays: dict[str, tuple[float, Feed]] = {}
        self._replay_bytes = 0
        self._stopping = False

    async def start(self) -> None:
        self._reset()
        for run in await off_loop(self._executor.runs.unfinished):
            if run.graph in self._executor.catalog.graphs:  # The database may have other servers.
                self._queue(run, is_inherited=True)

    async def submit(self, run: Run) -> None:
        if not self._stopping:
            self._queue(run, is_inherited=False)

    async def cancel(self, run: Run) -> None:
        if entry := self._entries.get(run.run_id):
            entry.handle.cancel()
            if run.has_ended:
                entry.feed.close()
                if entry.timer:
                    entry.timer.cancel()
                    self._retire(entry)
        elif not run.has_ended:  # Nothing here would ever end it.
            await off_loop(self._executor.runs.finish, run, "interrupted", {})

    def follow(self, run: Run, after: int) -> AsyncIterator[list[Part]]:
        self._forget_old_replays()
        if entry := self._entries.get(run.run_id):
            return entry.feed.read(after)
        if replay := self._replays.get(run.run_id):
            return replay[1].read(after)
        return self._watch_table(run)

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
        for entry in self._entries.values():
            entry.feed.close()

    def _queue(self, run: Run, is_inherited: bool) -> None:
        feed = Feed(self._limits.stream_bytes, continued=is_inherited)
        entry = self._entries[run.run_id] = _Entry(run.run_id, feed, is_inherited)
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
        with suppress(StorageError):  # The table's order matters only after a restart.
            await off_loop(self._executor.runs.release, run.run_id)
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
                if entry.is_inherited and await self._is_running_elsewhere(thread_id):
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                async with self._slots:
                    if not self._stopping and await self._executor.execute(
                        entry.run_id, entry.feed.put, entry.handle
                    ):
                        self._retire(lane.popleft())
                        if not self._stopping:
                            await entry.handle.stopped(self._limits.stop_seconds)
            except Exception as error:
                trace = None if isinstance(error, StorageError) else error
                logger.error(
                    "Run %s could not be recorded; trying again: %s", entry.run_id, error, exc_info=trace
                )
                await asyncio.sleep(1)
        del self._lanes[thread_id]

    async def _is_running_elsewhere(self, thread_id: str) -> bool:
        """The process that accepted a run may still be at it, as when one server replaces another."""
        threads = self._executor.threads
        info = await off_loop(lambda: (thread := threads.table.get(thread_id)) and threads.info(thread))
        return info is not None and info.status == "busy"

    def _retire(self, entry: _Entry) -> None:
        del self._entries[entry.run_id]
        entry.feed.close()
        self._replays[entry.run_id] = monotonic() + self._limits.replay_seconds, entry.feed
        self._replay_bytes += entry.feed.size + _FEED_OVERHEAD
        self._forget_old_replays()

    def _forget_old_replays(self) -> None:
        while self._replays:
            run_id, (expiry, feed) = next(iter(self._replays.items()))
            if expiry > monotonic() and self._replay_bytes <= self._limits.replay_bytes:
                return
            del self._replays[run_id]
            self._replay_bytes -= feed.size + _FEED_OVERHEAD

    async def _watch_table(self, run: Run) -> AsyncIterator[list[Part]]:
        """Follow a run whose parts this process never had, or has no longer."""
        yield [gap("expired")]
        found: Run | None = run
        while found and not found.has_ended and not self._stopping:
            await asyncio.sleep(_POLL_SECONDS)
            found = await off_loop(self._executor.runs.get, run.run_id)
            yield []
