"""A run's stream on its way from a worker to any server: rows of parts, which readers page through.

A part's id is its attempt's epoch, and then its number in that attempt. An attempt that ends in good order
claims the rest of its ids, so any hole in the ids means that parts were lost. That last row is written just
after the run's ending, and its signal tells readers of both.

What streaming costs the database is commits. So a worker writes the parts of all its runs together.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from itertools import islice
from threading import Lock
from time import monotonic, time
from typing import NamedTuple

from treadle.errors import StorageError
from treadle.server.runners.feed import Feed
from treadle.server.runners.fleet import signals
from treadle.server.runners.fleet.tables import patiently
from treadle.server.service.log import logger
from treadle.server.service.parts import Part, gap
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Database, off_loop

_EPOCH = 2**32
_GATHER_SECONDS, _URGENT_SECONDS = 0.1, 0.025
"""The least time between a worker's writes: as a rule, and if a run has ended or has much to say."""
_URGENT_BYTES = 2**16
_MOST_ROWS = 16
"""Of one run in one write."""
_POLL_SECONDS = 2
_LAST_ROW_SECONDS = 5
"""How long after a run's ending its last row may still come."""
_PAGE = 8

_WRITE = f"""
    WITH given AS (
        SELECT * FROM unnest(
            CAST(:run_id AS text[]), CAST(:epoch AS bigint[]), CAST(:first_id AS bigint[]),
            CAST(:last_id AS bigint[]), CAST(:body AS bytea[]), CAST(:expired AS bigint[])
        ) AS given (run_id, epoch, first_id, last_id, body, expired)
    ), trimmed AS (
        DELETE FROM treadle_parts AS old USING given
        WHERE expired > 0 AND old.run_id = given.run_id AND old.last_id <= expired
    ), added AS (
        INSERT INTO treadle_parts SELECT run_id, first_id, last_id, body FROM given
        WHERE body IS NOT NULL AND epoch = (SELECT epoch FROM treadle_runs WHERE run_id = given.run_id)
        ON CONFLICT DO NOTHING)
    SELECT pg_notify('{signals.NEWS}', run_id) FROM given GROUP BY run_id"""
# In one snapshot, so that the run's state and its parts agree.
_READ = f"""
    SELECT {UNFINISHED}, epoch, updated_at, first_id, last_id, body FROM treadle_runs LEFT JOIN (
        SELECT first_id, last_id, body FROM treadle_parts WHERE run_id = :run_id AND last_id > :cursor
        ORDER BY last_id LIMIT {_PAGE}) AS page ON true
    WHERE run_id = :run_id ORDER BY last_id"""
_EXPIRE = f"""
    DELETE FROM treadle_parts WHERE NOT EXISTS (
        SELECT FROM treadle_runs
        WHERE run_id = treadle_parts.run_id AND ({UNFINISHED} OR updated_at > :before))"""


class _Row(NamedTuple):
    run_id: str
    epoch: int
    first_id: int
    last_id: int
    body: bytes | None
    """None if the row is only there to wake the run's readers."""
    expired: int
    """The run's older rows up to this id make room for it."""


class Courier:
    """Writes the parts of all of a worker's runs. It works on the worker's event loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._calling: set[Writer] = set()
        self._is_urgent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def call(self, writer: "Writer", is_urgent: bool) -> None:
        """Have a writer's parts fetched."""
        self._calling.add(writer)
        if is_urgent:
            self._is_urgent.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work(), context=Context())

    async def _work(self) -> None:
        while self._calling:
            writers, self._calling, began = self._calling, set(), monotonic()
            self._is_urgent.clear()
            try:
                if rows := [row for writer in writers for row in writer.rows()]:
                    columns = dict(zip(_Row._fields, map(list, zip(*rows, strict=True)), strict=True))
                    await patiently(off_loop, self._database.query, _WRITE, columns)
            except Exception:  # Readers get a gap, and the runs go on.
                logger.exception("Some events could not be stored.")
            for writer in writers:
                writer.confirm()
            await asyncio.sleep(began + _URGENT_SECONDS - monotonic())
            with suppress(TimeoutError):
                async with asyncio.timeout(began + _GATHER_SECONDS - monotonic()):
                    await self._is_urgent.wait()


class Writer:
    """The parts of one attempt, of which the newest `capacity` bytes are kept."""

    def __init__(self, courier: Courier, run: Run, capacity: int) -> None:
        self._courier = courier
        self._run = run
        self._room = capacity
        self._kept: deque[tuple[int, int]] = deque()
        self._last_id = run.epoch * _EPOCH
        self._feed = Feed(capacity)
        self._loop = asyncio.get_running_loop()
        self._lock = Lock()
        self._waiting_bytes = 0
        self._is_whole: bool | None = None
        """None until it is closed."""
        self._has_given_all = False
        self._done = asyncio.Event()

    def put(self, part: Part) -> None:
        """Any thread may call it."""
        self._feed.put(part)
        with self._lock:
            before = self._waiting_bytes
            after = self._waiting_bytes = before + len(part.data) + 1
        if not before or before < _URGENT_BYTES <= after:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._courier.call, self, after >= _URGENT_BYTES)

    async def close(self, *, is_whole: bool) -> None:
        """Store what is left. `is_whole` says that a later attempt will not repeat any of it."""
        self._feed.close()
        self._is_whole = is_whole
        self._courier.call(self, is_urgent=True)
        await self._done.wait()

    def rows(self) -> Iterator[_Row]:
        with self._lock:
            self._waiting_bytes = 0
        batches = islice(iter(self._feed.take, []), _MOST_ROWS)
        rows = [self._row(batch, self._last_id + len(batch)) for batch in batches]
        expired = max((row.expired for row in rows), default=0)
        yield from (row._replace(expired=expired) for row in rows if row.last_id > expired)
        if len(rows) == _MOST_ROWS:
            self._courier.call(self, is_urgent=True)
        elif self._is_whole is not None and not self._has_given_all:
            self._has_given_all = True
            last = self._row([], (self._run.epoch + 1) * _EPOCH)
            yield last if self._is_whole and self._run.request.stream_mode else last._replace(body=None)

    def confirm(self) -> None:
        """The rows that it gave are stored."""
        if self._has_given_all:
            self._done.set()

    def _row(self, batch: list[Part], last_id: int) -> _Row:
        body = b"".join(b"%b\n%b\n%b\n" % (p.event.encode(), p.data, p.mode.encode()) for p in batch)
        self._room -= len(body)
        expired = 0
        while body and self._room < 0 and self._kept:
            expired, size = self._kept.popleft()
            self._room += size
        self._kept.append((last_id, len(body)))
        first_id, self._last_id = self._last_id + 1, last_id
        return _Row(self._run.run_id, self._run.epoch, first_id, last_id, body, expired)


class _Page(NamedTuple):
    batches: list[list[Part]]
    cursor: int
    is_full: bool = False
    is_last: bool = False


class Readers:
    """All who follow runs on one server. Each holds only a cursor, so a slow one costs no memory."""

    def __init__(self, database: Database, replay_seconds: float) -> None:
        self._database = database
        self._patience = min(_LAST_ROW_SECONDS, replay_seconds)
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
        for *_, first_id, last_id, body in rows:
            if body is not None:
                missed = [gap("expired")] if first_id > cursor + 1 else []
                if batch := [*missed, *_decoded(body, first_id, cursor)]:
                    batches.append(batch)
                cursor = last_id
        is_unfinished, epoch, ended_at = rows[0][:3]
        is_full = len(rows) == _PAGE
        is_last = not (is_full or is_unfinished)
        if is_last and run.request.stream_mode and cursor < (epoch + 1) * _EPOCH:
            if abs(time() - ended_at) < self._patience:
                return _Page(batches, cursor)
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
