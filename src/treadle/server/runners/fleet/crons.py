"""Runs that recur. The table has what a cron is, and a DBOS schedule only its times and its id."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from time import time
from typing import Any
from uuid import uuid4
from zoneinfo import ZoneInfo

import orjson
from croniter import CroniterError, croniter  # type: ignore[import-untyped]
from starlette.exceptions import HTTPException

from treadle.errors import ConfigError
from treadle.server.runners.fleet.queue import Queue
from treadle.server.service import wire
from treadle.server.service.limits import Limits
from treadle.server.service.requests import CronFilter, CronRequest, CronSearch
from treadle.server.service.tables.sql import Database, Query
from treadle.server.service.tables.threads import NOBODY

_SELECT = "SELECT cron_id, owner, thread_id, created_at, updated_at, request FROM treadle_crons"
_STORE = """
    INSERT INTO treadle_crons VALUES (:cron_id, :owner, :thread_id, :created_at, :updated_at, :request)
    ON CONFLICT (cron_id) DO UPDATE SET updated_at = :updated_at, request = :request"""


@dataclass(frozen=True, slots=True)
class Cron:
    cron_id: str
    owner: str
    thread_id: str | None
    created_at: float
    updated_at: float
    request: CronRequest

    def is_on_at(self, moment: datetime) -> bool:
        return self.request.enabled and (self.request.end_time is None or moment <= self.request.end_time)

    @property
    def next_time(self) -> datetime | None:
        moment = _next_time(self.request)
        return moment if self.is_on_at(moment) else None

    def to_wire(self) -> dict[str, Any]:
        request = self.request
        return {
            "cron_id": self.cron_id,
            "assistant_id": request.assistant_id,
            "thread_id": self.thread_id,
            "user_id": self.owner or None,
            "created_at": wire.timestamp(self.created_at),
            "updated_at": wire.timestamp(self.updated_at),
            "next_run_date": (moment := self.next_time) and wire.timestamp(moment.timestamp()),
            "end_time": request.end_time and request.end_time.isoformat(timespec="microseconds"),
            "payload": request.to_run().model_dump(mode="json", exclude_unset=True),
            **request.model_dump(include={"schedule", "timezone", "enabled", "metadata", "on_run_completed"}),
        }


class Crons:
    """Every method blocks."""

    def __init__(self, database: Database, queue: Queue, limits: Limits) -> None:
        self._db = database
        self._queue = queue
        self._limits = limits

    def add(self, thread_id: str | None, owner: str, request: CronRequest) -> Cron:
        [(count,)] = self._db.query("SELECT count(*) FROM treadle_crons WHERE owner = :it", {"it": owner})
        if count >= self._limits.crons:
            raise HTTPException(429, f"There are already {count} crons. Delete some.")
        cron = Cron(str(uuid4()), owner, thread_id, now := time(), now, request)
        self._change(cron.cron_id, lambda _: cron)
        return cron

    def get(self, cron_id: str) -> Cron | None:
        return _get(self._db.query, cron_id)

    def update(self, cron_id: str, owner: str, edit: Callable[[Cron], CronRequest]) -> Cron:
        def edited(found: Cron | None) -> Cron:
            cron = _owned(found, cron_id, owner)
            return replace(cron, request=edit(cron), updated_at=time())

        return _owned(self._change(cron_id, edited), cron_id, owner)

    def delete(self, cron_id: str, owner: str) -> None:
        _owned(self.get(cron_id), cron_id, owner)
        self._change(cron_id, lambda _: None)

    def tidy(self, cron_id: str) -> None:
        """Drop the schedule of a cron that is past its end, or that went with its thread."""
        self._change(cron_id, lambda found: found)

    def matching(self, owner: str, wanted: CronFilter) -> list[Cron]:
        equal = {"owner": None if owner == NOBODY else owner, "thread_id": wanted.thread_id}
        where = " AND ".join(f"{name} = :{name}" for name, value in equal.items() if value is not None)
        return [
            cron
            for cron in map(_cron, self._db.query(f"{_SELECT} WHERE {where or 'true'}", equal))
            if wanted.assistant_id in (None, cron.request.assistant_id)
            and wanted.enabled in (None, cron.request.enabled)
            and _contains(cron.request.metadata, wanted.metadata)
        ]

    def search(self, owner: str, search: CronSearch) -> list[dict[str, Any]]:
        found = [cron.to_wire() for cron in self.matching(owner, search)]
        found.sort(
            key=lambda cron: (cron[search.sort_by] is None, cron[search.sort_by] or "", cron["cron_id"]),
            reverse=search.sort_order == "desc",
        )
        return [wire.selected(cron, search.select) for cron in found[search.offset :][: search.limit]]

    def _change(self, cron_id: str, change: Callable[[Cron | None], Cron | None]) -> Cron | None:
        """Change a cron and its schedule, one process at a time. If the schedule fails, the cron stays."""

        def both(query: Query) -> Cron | None:
            query("SELECT pg_advisory_xact_lock(hashtextextended(:id, 0))", {"id": cron_id})
            cron = change(_get(query, cron_id))
            if cron is None:
                query("DELETE FROM treadle_crons WHERE cron_id = :id", {"id": cron_id})
            else:
                values = {name: getattr(cron, name) for name in Cron.__slots__}
                query(_STORE, values | {"request": cron.request.model_dump_json(exclude_unset=True)})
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


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _contains(whole[key], value) for key, value in part.items())
    return bool(whole == part)


def _owned(cron: Cron | None, cron_id: str, owner: str) -> Cron:
    if cron is None or owner not in (NOBODY, cron.owner):
        raise HTTPException(404, f"There is no cron {cron_id!r:.80}.")
    return cron


def _get(query: Query, cron_id: str) -> Cron | None:
    return next(map(_cron, query(f"{_SELECT} WHERE cron_id = :id", {"id": cron_id})), None)


def _cron(row: Sequence[Any]) -> Cron:
    cron_id, owner, thread_id, created_at, updated_at, request = row
    parsed = CronRequest.model_validate(orjson.loads(request))
    return Cron(cron_id, owner, thread_id, created_at, updated_at, parsed)
