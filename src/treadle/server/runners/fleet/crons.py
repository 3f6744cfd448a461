"""Runs that recur. The table has what a cron is, and a DBOS schedule only its times and its id."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from time import time
from typing import Any
from uuid import uuid4
from zoneinfo import ZoneInfo

from croniter import CroniterError, croniter  # type: ignore[import-untyped]

from treadle.errors import ConfigError
from treadle.server.runners.fleet.queue import Queue
from treadle.server.service.callers import NOBODY, Caller
from treadle.server.service.crons import Cron
from treadle.server.service.errors import NotFoundError, TooManyError
from treadle.server.service.limits import Limits
from treadle.server.service.requests import CronFilter, CronRequest, contains
from treadle.server.service.tables.runs import restored, stored
from treadle.server.service.tables.sql import Database, Query

_PLAIN_COLUMNS = ("cron_id", "owner", "thread_id", "created_at", "updated_at")
_SELECT = f"SELECT {', '.join(_PLAIN_COLUMNS)}, request FROM treadle_crons"
_STORE = """
    INSERT INTO treadle_crons VALUES (:cron_id, :owner, :thread_id, :created_at, :updated_at, :request)
    ON CONFLICT (cron_id) DO UPDATE SET updated_at = :updated_at, request = :request"""


class CronTable:
    """Every method blocks."""

    def __init__(self, database: Database, queue: Queue, limits: Limits) -> None:
        self._db = database
        self._queue = queue
        self._limits = limits

    def add(self, thread_id: str | None, author: Caller, request: CronRequest) -> Cron:
        owner = author.owner
        [(count,)] = self._db.query("SELECT count(*) FROM treadle_crons WHERE owner = :it", {"it": owner})
        if count >= self._limits.crons:
            raise TooManyError(f"There are already {count} crons. Delete some.")
        cron = _timed(Cron(str(uuid4()), owner, thread_id, now := time(), now, request, author))
        self._change(cron.cron_id, lambda _: cron)
        return cron

    def get(self, cron_id: str) -> Cron | None:
        return _get(self._db.query, cron_id)

    def update(self, cron_id: str, caller: Caller, edit: Callable[[Cron], CronRequest]) -> Cron:
        def edited(found: Cron | None) -> Cron:
            cron = _owned(found, cron_id, caller)
            author = Caller(cron.owner, caller.grants)
            return _timed(replace(cron, request=edit(cron), author=author, updated_at=time()))

        return _owned(self._change(cron_id, edited), cron_id, caller)

    def delete(self, cron_id: str, caller: Caller) -> None:
        _owned(self.get(cron_id), cron_id, caller)
        self._change(cron_id, lambda _: None)

    def tidy(self, cron_id: str) -> None:
        """Drop the schedule of a cron that is past its end, or that went with its thread."""
        self._change(cron_id, lambda found: found)

    def matching(self, caller: Caller, wanted: CronFilter) -> list[Cron]:
        where = "" if caller.owner == NOBODY else "WHERE owner = :owner"
        return [
            cron
            for cron in map(_cron, self._db.query(f"{_SELECT} {where}", {"owner": caller.owner}))
            if wanted.thread_id in (None, cron.thread_id and caller.id_of(cron.thread_id))
            and wanted.assistant_id in (None, cron.request.assistant_id)
            and wanted.enabled in (None, cron.request.enabled)
            and contains(cron.request.metadata, wanted.metadata)
        ]

    def _change(self, cron_id: str, change: Callable[[Cron | None], Cron | None]) -> Cron | None:
        """Change a cron and its schedule, one process at a time. If the schedule fails, the cron stays."""

        def both(query: Query) -> Cron | None:
            query("SELECT pg_advisory_xact_lock(hashtextextended(:id, 0))", {"id": cron_id})
            cron = change(_get(query, cron_id))
            if cron is None:
                query("DELETE FROM treadle_crons WHERE cron_id = :id", {"id": cron_id})
            else:
                values = {name: getattr(cron, name) for name in _PLAIN_COLUMNS}
                query(_STORE, values | {"request": stored(cron.request, cron.author)})
            if cron is not None and cron.next_time:
                self._queue.schedule(cron_id, cron.request.schedule, cron.request.timezone)
            else:
                self._queue.unschedule(cron_id)
            return cron

        return self._db.transact(both)


def _next_time(request: CronRequest) -> datetime:
    try:
        zone = ZoneInfo(request.timezone) if request.timezone else UTC
    except (KeyError, ValueError, OSError):
        raise ConfigError(f"{request.timezone!r} is no time zone. Give one like 'Europe/Oslo'.") from None
    try:
        times = croniter(request.schedule, datetime.now(zone), second_at_beginning=True)
        moment: datetime = times.get_next(datetime)
    except (CroniterError, ValueError):
        raise ConfigError(
            f"The schedule {request.schedule!r} never comes, or is no cron expression. "
            "Give minute, hour, day, month and weekday, as in '30 9 * * 1-5'."
        ) from None
    return moment


def _owned(cron: Cron | None, cron_id: str, caller: Caller) -> Cron:
    if cron is None or not caller.owns(cron.owner):
        raise NotFoundError(f"There is no cron {cron_id!r:.80}.")
    return cron


def _get(query: Query, cron_id: str) -> Cron | None:
    return next(map(_cron, query(f"{_SELECT} WHERE cron_id = :id", {"id": cron_id})), None)


def _cron(row: Sequence[Any]) -> Cron:
    cron_id, owner, thread_id, created_at, updated_at, request = row
    return _timed(
        Cron(cron_id, owner, thread_id, created_at, updated_at, *restored(CronRequest, request, owner))
    )


def _timed(cron: Cron) -> Cron:
    moment = _next_time(cron.request)
    return replace(cron, next_time=moment if cron.is_on_at(moment) else None)
