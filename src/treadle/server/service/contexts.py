"""The contexts of unfinished turns, for the clients that answer a question without sending theirs again.

A context may hold passwords, so it is never stored once its run has ended. A server that executes its own
runs holds it in memory instead, for a while. Use this on the event loop.
"""

from time import monotonic
from typing import Any, NamedTuple

from treadle.server.service import wire
from treadle.server.service.callers import Caller
from treadle.server.service.tables.runs import Run, RunTable
from treadle.server.service.tables.sql import off_loop

_SECONDS = 3600
_MOST_TURNS, _MOST_BYTES = 1000, 2**16


class _Held(NamedTuple):
    context: Any
    giver: Caller
    run_id: str
    """The last run that had it."""
    until: float


class HeldContexts:
    def __init__(self, runs: RunTable) -> None:
        self._runs = runs
        self._by_thread: dict[str, _Held] = {}
        """Oldest first."""

    async def for_run(self, run: Run) -> Any:
        """The run's own context, or that of the turn which it goes on with. It is held until `drop`."""
        request, held = run.request, self._by_thread.pop(run.thread_id, None)
        context, giver = request.context, run.author
        goes_on = context is None and request.input is None and not request.address
        if held and goes_on and await self._may_have(run, held):
            context, giver = held.context, held.giver
        if context is not None and len(wire.dumps(context)) <= _MOST_BYTES:
            self._by_thread[run.thread_id] = _Held(context, giver, run.run_id, monotonic() + _SECONDS)
            self.expire()
        return context

    async def _may_have(self, run: Run, held: _Held) -> bool:
        if not all(map(run.author.may, held.giver.grants)):
            return False
        # Another server on the database may have begun a new turn meanwhile.
        ids = [run_id for run_id, _ in await off_loop(self._runs.line, run.thread_id, run.owner)]
        return run.run_id in ids and held.run_id in ids[ids.index(run.run_id) :][:2]

    def drop(self, thread_id: str) -> None:
        self._by_thread.pop(thread_id, None)

    def expire(self) -> None:
        while self._by_thread:
            thread_id, held = next(iter(self._by_thread.items()))
            if held.until > monotonic() and len(self._by_thread) <= _MOST_TURNS:
                return
            self.drop(thread_id)
