"""Keeping the table of threads in step with savers that other programs write to as well.

An app may have filled the database with any number of threads. A listing needs a row for each, but not its
log: a saver tells a thread's status and times cheaply. So a changed thread is only noted, its summary is
marked as stale, and the log is read when a page shows the thread. The work goes in short batches, and
listings wait for each other on the event loop, so that runs get the database and the worker threads too.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta

from treadle.server.service.catalog import Catalog
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.tables.threads import GONE, STALE, Sighting, Thread
from treadle.server.service.threads import Threads, stamp_of
from treadle.storage.savers import Saver, ThreadInfo

_BATCH = 128
# A write may become visible after a later one did.
_OVERLAP = timedelta(seconds=5)


class Listing:
    def __init__(
        self, threads: Threads, catalog: Catalog, turn: Callable[[str], AbstractAsyncContextManager[object]]
    ) -> None:
        self._threads = threads
        self._table = threads.table
        self._catalog = catalog
        self._turn = turn
        self._seen_until: dict[Saver, datetime] = {}

    async def catch_up(self) -> None:
        """Note what has changed since the last listing, which for most threads is nothing."""
        async with self._turn("/listing"):
            for saver in self._catalog.savers:
                changed = await off_loop(self._changed_in, saver)
                for start in range(0, len(changed), _BATCH):
                    await off_loop(self._take_in, changed[start : start + _BATCH])
                if changed:
                    self._seen_until[saver] = changed[0].updated_at
            await off_loop(self._look_at_busy)

    def _changed_in(self, saver: Saver) -> list[ThreadInfo]:
        if saver not in self._seen_until:
            return saver.list_threads()
        since, limit = self._seen_until[saver] - _OVERLAP, 16
        while len(newest := saver.list_threads(limit=limit)) == limit and newest[-1].updated_at >= since:
            limit *= 8
        return [info for info in newest if info.updated_at >= since]

    def _take_in(self, infos: list[ThreadInfo]) -> None:
        known = {thread.thread_id: thread for thread in self._table.among([info.thread_id for info in infos])}
        sightings = (self._sighting(info, known.get(info.thread_id)) for info in infos)
        self._table.note([sighting for sighting in sightings if sighting])

    def _look_at_busy(self) -> None:
        """A holder's death changes no timestamp."""
        for thread in self._table.busy_elsewhere():
            if info := self._threads.info(thread):
                self._take_in([info])
            else:
                self._threads.refresh(thread)

    def _sighting(self, info: ThreadInfo, thread: Thread | None) -> Sighting | None:
        savers = self._catalog.savers
        if thread is None:
            holders = [saver for saver in savers if len(savers) == 1 or saver.get_thread(info.thread_id)]
            return _sighting_of(info, self._catalog.writer_of(holders, info.graph))
        if thread.temporary or thread.stamp.removesuffix(STALE) == stamp_of(info):
            return None
        if thread.status == GONE or (len(savers) > 1 and self._threads.info(thread) != info):
            self._threads.refresh(thread)  # This log may be a namesake's.
            return None
        return _sighting_of(info, thread.graph)


def _sighting_of(info: ThreadInfo, graph: str | None) -> Sighting:
    times = info.created_at.timestamp(), info.updated_at.timestamp()
    return Sighting(info.thread_id, graph, info.status, stamp_of(info) + STALE, *times)
