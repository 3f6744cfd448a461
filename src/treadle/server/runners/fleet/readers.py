"""How a server follows runs: from the table first, and from their workers for what is not there yet."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from time import monotonic, time
from typing import Any, NamedTuple

from treadle.errors import StorageError
from treadle.server.runners.feed import BATCH_BYTES
from treadle.server.runners.fleet.relay import Relay
from treadle.server.runners.fleet.streams import IDS_PER_EPOCH, POLL_SECONDS, decoded
from treadle.server.service.parts import Part, gap
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Database, off_loop

_GATHER_SECONDS = 0.075
"""The time between a reader's requests to a worker, unless it is behind."""
_LAST_ROW_SECONDS = 5
"""How long after a run's ending its last row may still come."""
_PAGE = 8

# In one snapshot, so that the run's state and its parts agree.
_READ = f"""
    SELECT {UNFINISHED}, epoch, updated_at, first_id, last_id, body FROM treadle_runs LEFT JOIN (
        SELECT first_id, last_id, body FROM treadle_parts WHERE run_id = :run_id AND last_id > :cursor
        ORDER BY last_id LIMIT {_PAGE}) AS page ON true
    WHERE run_id = :run_id ORDER BY last_id"""


class _Page(NamedTuple):
    batches: list[list[Part]]
    cursor: int
    epoch: int = 0
    """The epoch of the run's newest attempt, whose worker is the one to ask for more."""
    is_full: bool = False
    is_last: bool = False


class Readers:
    """All who follow runs on one server. Each holds only a cursor, so a slow one costs no memory."""

    def __init__(self, database: Database, replay_seconds: float) -> None:
        self.relay = Relay(on_news=self.wake)
        self._database = database
        self._patience = min(_LAST_ROW_SECONDS, replay_seconds)
        self._waiting: dict[str, set[asyncio.Future[None]]] = {}
        self._closed = False

    def wake(self, run_id: str) -> None:
        """Have a run's readers look at the table."""
        for news in self._waiting.get(run_id, ()):
            if not news.done():
                news.set_result(None)

    async def close(self) -> None:
        self._closed = True
        for run_id in self._waiting:
            self.wake(run_id)
        await self.relay.close()

    async def follow(self, run: Run, after: int) -> AsyncIterator[list[Part]]:
        cursor = after
        if not IDS_PER_EPOCH < after <= (run.epoch + 1) * IDS_PER_EPOCH:
            cursor = IDS_PER_EPOCH
            if after:
                yield [gap("unknown_id")]
        while not self._closed:
            with self._listening(run.run_id) as news:
                page = await self._page(run, cursor)
                for batch in page.batches:
                    yield batch
                cursor = page.cursor
                if page.is_last:
                    return
                if not page.is_full:
                    async for batch, last_id in self._relayed(run, page, news):
                        cursor = last_id
                        yield batch

    async def _relayed(
        self, run: Run, page: _Page, news: "asyncio.Future[None]"
    ) -> AsyncIterator[tuple[list[Part], int]]:
        """The batches that follow a page, each with its last id, until it is time for another page."""
        cursor, deadline = page.cursor, monotonic() + POLL_SECONDS
        while not news.done() and (seconds := deadline - monotonic()) > 0:
            answer: asyncio.Future[Any] = self.relay.ask(run.run_id, page.epoch, cursor)
            await asyncio.wait([answer, news], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                break
            first_id, body = answer.result()
            if first_id > cursor + 1 and cursor > page.cursor:
                return  # The table may have what the worker has dropped.
            batch = _batch(body, first_id, cursor)
            cursor = batch[-1].id or cursor
            yield batch, cursor
            if len(body) < BATCH_BYTES:
                await asyncio.wait([news], timeout=_GATHER_SECONDS)
        if cursor == page.cursor and not news.done():
            yield [], cursor

    @contextmanager
    def _listening(self, run_id: str) -> Iterator["asyncio.Future[None]"]:
        news: asyncio.Future[None] = asyncio.Future()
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
                if batch := _batch(body, first_id, cursor):
                    batches.append(batch)
                cursor = last_id
        is_unfinished, epoch, ended_at = rows[0][:3]
        is_full = len(rows) == _PAGE
        is_last = not (is_full or is_unfinished)
        if is_last and run.request.stream_mode and cursor < (epoch + 1) * IDS_PER_EPOCH:
            if abs(time() - ended_at) < self._patience:
                return _Page(batches, cursor)
            batches.append([gap("expired")])
        return _Page(batches, cursor, epoch, is_full, is_last)


def _batch(body: bytes, first_id: int, cursor: int) -> list[Part]:
    missed = [gap("expired")] if first_id > cursor + 1 else []
    return [*missed, *decoded(body, first_id, cursor)]
