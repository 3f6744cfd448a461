"""A run's stream on its way from a worker to any server: rows of parts, which readers page through.

A part's id is its attempt's epoch, and then its number in that attempt. An attempt that ends in good order
claims the rest of its ids, so any hole in the ids means that parts were lost.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from time import time
from typing import NamedTuple

from treadle.errors import StorageError
from treadle.server.runners.feed import Feed
from treadle.server.runners.fleet import signals
from treadle.server.runners.fleet.tables import patiently
from treadle.server.service.parts import Part, gap
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Database, off_loop

_EPOCH = 2**32
_GATHER_SECONDS = 0.025
_POLL_SECONDS = 2
_PAGE = 8

_WRITE = f"""
    WITH trimmed AS (DELETE FROM treadle_parts WHERE run_id = :run_id AND last_id <= :expired),
    added AS (
        INSERT INTO treadle_parts SELECT run_id, :first_id, :last_id, :body FROM treadle_runs
        WHERE run_id = :run_id AND epoch = :epoch AND {UNFINISHED} ON CONFLICT DO NOTHING)
    SELECT pg_notify('{signals.NEWS}', :run_id)"""
# In one snapshot, so a run that is seen to have ended has all its parts there.
_READ = f"""
    SELECT {UNFINISHED}, epoch, first_id, last_id, body FROM treadle_runs LEFT JOIN (
        SELECT first_id, last_id, body FROM treadle_parts WHERE run_id = :run_id AND last_id > :cursor
        ORDER BY last_id LIMIT {_PAGE}) AS page ON true
    WHERE run_id = :run_id ORDER BY last_id"""
_EXPIRE = f"""
    DELETE FROM treadle_parts WHERE NOT EXISTS (
        SELECT FROM treadle_runs
        WHERE run_id = treadle_parts.run_id AND ({UNFINISHED} OR updated_at > :before))"""


class Writer:
    """Stores the parts of one attempt, of which the newest `capacity` bytes are kept."""

    def __init__(self, database: Database, run: Run, capacity: int) -> None:
        self._database = database
        self._run = run
        self._room = capacity
        self._rows: deque[tuple[int, int]] = deque()
        self._last_id = run.epoch * _EPOCH
        self._feed = Feed(capacity)
        self._closing = asyncio.Event()
        self._writing = asyncio.create_task(self._write_all())
        self.put = self._feed.put

    async def close(self, *, is_whole: bool) -> None:
        """Store what is left. `is_whole` says that a later attempt will not repeat any of it."""
        self._feed.close()
        self._closing.set()
        await self._writing
        if is_whole and self._run.request.stream_mode:
            await self._write([], (self._run.epoch + 1) * _EPOCH)

    async def _write_all(self) -> None:
        async for batch in self._feed.read(0):
            if batch:
                await self._write(batch, self._last_id + len(batch))
            if 0 < sum(len(part.data) for part in batch) < 2**15:  # Or each token would be a row.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), _GATHER_SECONDS)

    async def _write(self, batch: list[Part], last_id: int) -> None:
        body = b"".join(b"%b\n%b\n%b\n" % (p.event.encode(), p.data, p.mode.encode()) for p in batch)
        self._room -= len(body)
        expired = 0
        while body and self._room < 0 and self._rows:
            expired, size = self._rows.popleft()
            self._room += size
        self._rows.append((last_id, len(body)))
        values = {"run_id": self._run.run_id, "epoch": self._run.epoch, "expired": expired, "body": body}
        values |= {"first_id": self._last_id + 1, "last_id": last_id}
        self._last_id = last_id
        await patiently(off_loop, self._database.query, _WRITE, values)


class _Page(NamedTuple):
    batches: list[list[Part]]
    cursor: int
    is_full: bool = False
    is_last: bool = False


class Readers:
    """All who follow runs on one server. Each holds only a cursor, so a slow one costs no memory."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[str, set[asyncio.Event]] = {}
        self._closed = False

    def wake(self, run_id: str) -> None:
        for news in self._waiting.get(run_id, ()):
            news.set()

    def close(self) -> None:
        self._closed = True
        for run_id in self._waiting:
            self.wake(run_id)

    async def follow(self, run: Run, after: int) -> AsyncIterator[list[Part]]:
        cursor = after
        if not _EPOCH < after <= (run.epoch + 1) * _EPOCH:
            cursor = _EPOCH
            if after:
                yield [gap("unknown_id")]
        with self._listening(run.run_id) as news:
            while not self._closed:
                news.clear()
                page = await self._page(run, cursor)
                for batch in page.batches:
                    yield batch
                cursor = page.cursor
                if page.is_last:
                    return
                if not page.is_full:
                    try:
                        await asyncio.wait_for(news.wait(), _POLL_SECONDS)
                    except TimeoutError:
                        yield []

    @contextmanager
    def _listening(self, run_id: str) -> Iterator[asyncio.Event]:
        news = asyncio.Event()
        self._waiting.setdefault(run_id, set()).add(news)
        try:
            yield news
        finally:
            self._waiting[run_id].discard(news)
            if not self._waiting[run_id]:
                del self._waiting[run_id]

    async def _page(self, run: Run, cursor: int) -> _Page:
        try:
            rows = await off_loop(self._database.query, _READ, {"run_id": run.run_id, "cursor": cursor})
        except StorageError:  # The run outlasts an outage, and so does its reader.
            return _Page([[]], cursor)
        if not rows:
            return _Page([], cursor, is_last=True)
        batches = []
        for _, _, first_id, last_id, body in rows:
            if body is not None:
                missed = [gap("expired")] if first_id > cursor + 1 else []
                if batch := [*missed, *_decoded(body, first_id, cursor)]:
                    batches.append(batch)
                cursor = last_id
        is_unfinished, epoch = rows[0][:2]
        is_full = len(rows) == _PAGE
        is_last = not (is_full or is_unfinished)
        if is_last and run.request.stream_mode and cursor < (epoch + 1) * _EPOCH:
            batches.append([gap("expired")])
        return _Page(batches, cursor, is_full, is_last)


def expire(database: Database, seconds: float) -> None:
    """Delete the parts of runs that ended so long ago. It blocks."""
    database.query(_EXPIRE, {"before": time() - seconds})


def _decoded(body: bytes, first_id: int, after: int) -> Iterator[Part]:
    lines = body.split(b"\n")
    for number, (event, data, mode) in enumerate(zip(lines[::3], lines[1::3], lines[2::3], strict=False)):
        if first_id + number > after:
            yield Part(event.decode(), data, mode.decode(), first_id + number)
