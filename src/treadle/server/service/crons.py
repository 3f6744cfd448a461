"""Runs that recur: what a runner must offer for them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from treadle.server.service.callers import Caller
from treadle.server.service.requests import CronFilter, CronRequest


@dataclass(frozen=True, slots=True)
class Cron:
    """A schedule on which runs are started."""

    cron_id: str
    owner: str
    thread_id: str | None
    created_at: float
    updated_at: float
    request: CronRequest
    author: Caller
    """Its runs are this caller's, who made it or last changed it."""
    next_time: datetime | None = None

    def is_on_at(self, moment: datetime) -> bool:
        """Whether it is enabled, and has not ended by then."""
        return self.request.enabled and (self.request.end_time is None or moment <= self.request.end_time)


class Crons(Protocol):
    """Every method blocks."""

    def add(self, thread_id: str | None, author: Caller, request: CronRequest) -> Cron: ...

    def update(self, cron_id: str, caller: Caller, edit: Callable[[Cron], CronRequest]) -> Cron: ...

    def delete(self, cron_id: str, caller: Caller) -> None: ...

    def matching(self, caller: Caller, wanted: CronFilter) -> list[Cron]: ...
