"""How a worker keeps, offers and stores the parts of its runs. `streams.py` has the whole picture."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from threading import Lock
from time import monotonic
from typing import Any, NamedTuple

from treadle.server.runners.feed import Feed
from treadle.server.runners.fleet import signals
from treadle.server.runners.fleet.links import Links
from treadle.server.runners.fleet.streams import IDS_PER_EPOCH, encoded
from treadle.server.runners.fleet.tables import patiently
from treadle.server.service.log import logger
from treadle.server.service.parts import Part
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.sql import Database, Statement, off_loop

_GATHER_SECONDS, _URGENT_SECONDS = 0.1, 0.025
"""The least time between a worker's writes: as a rule, and if a run has ended or has much to say."""
_URGENT_BYTES = 2**19
"""So much is stored without waiting for the run's ending, whose commit must stay small."""
_MOST_ROWS = 16
"""The most rows that one write stores for one run."""

_GIVEN = """unnest(
    CAST(:run_id AS text[]), CAST(:epoch AS bigint[]), CAST(:first_id AS bigint[]),
    CAST(:last_id AS bigint[]), CAST(:body AS bytea[]), CAST(:expired AS bigint[])
    ) AS given (run_id, epoch, first_id, last_id, body, expired)"""
_ADD = """
    INSERT INTO treadle_parts SELECT run_id, first_id, last_id, body FROM {given}
    WHERE body IS NOT NULL AND epoch = (SELECT epoch FROM treadle_runs WHERE run_id = given.run_id)
    ON CONFLICT DO NOTHING"""
_WRITE = f"""
    WITH given AS (SELECT * FROM {_GIVEN}), added AS ({_ADD.format(given="given")}), trimmed AS (
        DELETE FROM treadle_parts AS old USING given
        WHERE expired > 0 AND old.run_id = given.run_id AND old.last_id <= expired)
    SELECT pg_notify('{signals.NEWS}', run_id) FROM given GROUP BY run_id"""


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
    """Stores the parts that cannot go with an ending, those of all a worker's runs in one commit.

    It works on the worker's event loop.
    """

    def __init__(self, database: Database) -> None:
        self.links = Links(database, on_missing=self._call_all)
        self.writers: set[Writer] = set()
        self._database = database
        self._calling: set[Writer] = set()
        self._is_urgent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def call(self, writer: "Writer", is_urgent: bool) -> None:
        """Have a writer's waiting parts stored by the next write."""
        self._calling.add(writer)
        if is_urgent:
            self._is_urgent.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work(), context=Context())

    def _call_all(self) -> None:
        for writer in self.writers:
            self.call(writer, is_urgent=False)

    async def _work(self) -> None:
        while self._calling:
            writers, self._calling, began = self._calling, set(), monotonic()
            self._is_urgent.clear()
            try:
                if rows := [row for writer in writers for row in writer.rows()]:
                    await patiently(off_loop, self._database.query, _WRITE, _columns(rows))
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
        self._last_id = run.epoch * IDS_PER_EPOCH
        self._feed = Feed(capacity, first_id=self._last_id + 1)
        self._loop = asyncio.get_running_loop()
        self._lock = Lock()
        self._waiting_bytes = 0
        self._is_whole: bool | None = None
        """Whether no later attempt will repeat any of these parts. None while more may come."""
        self._is_being_stored = self._has_given_all = False
        self._done = asyncio.Event()
        courier.writers.add(self)
        courier.links.offer(run, self._feed)

    def put(self, part: Part) -> None:
        """Any thread may call it."""
        self._feed.put(part)
        with self._lock:
            before = self._waiting_bytes
            after = self._waiting_bytes = before + len(part.event) + len(part.data) + len(part.mode) + 3
        if before < _URGENT_BYTES <= after or not (before or self._courier.links.reach_all):
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._courier.call, self, after >= _URGENT_BYTES)

    def last_writes(self) -> list[Statement]:
        """Statements that store the remaining parts, for the commit that ends the run.

        There are none if the parts are many or if the courier is in use, and then `close` stores them.
        """
        self._feed.close()
        is_small = self._waiting_bytes < min(_URGENT_BYTES, self._room)
        # A reader would take it for a gap if these rows overtook the courier's.
        if self._is_being_stored or not (is_small and self._courier.links.reach_all):
            return []
        self._is_whole = True
        rows = [row for row in self.rows() if row.body is not None]
        self.confirm()
        return [(_ADD.format(given=_GIVEN), _columns(rows))] if rows else []

    async def close(self, *, is_whole: bool) -> None:
        """Store what is left. `is_whole` says that a later attempt will not repeat any of it."""
        self._feed.close()
        try:
            if not self._has_given_all:
                self._is_whole = is_whole
                self._courier.call(self, is_urgent=True)
                await self._done.wait()
        finally:
            self._courier.writers.discard(self)
            self._courier.links.withdraw(self._run)

    def rows(self) -> list[_Row]:
        """The next rows to store. Call `confirm` when that is done."""
        with self._lock:
            self._waiting_bytes = 0
        self._is_being_stored, rows = True, list[_Row]()
        while len(rows) < _MOST_ROWS:
            first_id, batch = self._feed.take(self._last_id)
            if not batch:
                break
            rows.append(self._row(encoded(batch), first_id, first_id + len(batch) - 1))
        if len(rows) == _MOST_ROWS:
            with self._lock:
                self._waiting_bytes += _URGENT_BYTES  # There may be any amount more.
            self._courier.call(self, is_urgent=True)
        elif self._is_whole is not None and not self._has_given_all:
            self._has_given_all = True
            last = self._row(b"", self._last_id + 1, (self._run.epoch + 1) * IDS_PER_EPOCH)
            rows.append(
                last if self._is_whole and self._run.request.stream_mode else last._replace(body=None)
            )
        expired = max((row.expired for row in rows), default=0)
        return [row._replace(expired=expired) for row in rows if row.last_id > expired]

    def confirm(self) -> None:
        self._is_being_stored = False
        if self._has_given_all:
            self._done.set()

    def _row(self, body: bytes, first_id: int, last_id: int) -> _Row:
        self._room -= len(body)
        expired = 0
        while body and self._room < 0 and self._kept:
            expired, size = self._kept.popleft()
            self._room += size
        self._kept.append((last_id, len(body)))
        self._last_id = last_id
        return _Row(self._run.run_id, self._run.epoch, first_id, last_id, body, expired)


def _columns(rows: Sequence[_Row]) -> dict[str, list[Any]]:
    return dict(zip(_Row._fields, map(list, zip(*rows, strict=True)), strict=True))
