"""The durable record of runs. A run is accepted once it is here. Every method blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import time
from typing import Any, Literal, TypeAlias

import orjson
from starlette.exceptions import HTTPException

from treadle.server.service import wire
from treadle.server.service.limits import Limits
from treadle.server.service.requests import RunRequest
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Database, Query

RunStatus: TypeAlias = Literal["pending", "running", "success", "error", "interrupted", "timeout"]

_COLUMNS = """run_id, thread_id, owner, graph, created_at, updated_at, status, attempts, epoch, due_at,
    cancel_reason, ending, request"""
_SELECT = f"SELECT {_COLUMNS} FROM treadle_runs"
_INSERT = f"""INSERT INTO treadle_runs ({_COLUMNS})
    VALUES (:run_id, :thread_id, :owner, :graph, :now, :now, 'pending', 0, 0, :due_at, NULL, NULL, :request)
    ON CONFLICT (run_id) DO NOTHING RETURNING 1"""
_LOCK = "UPDATE treadle_served_threads SET owner = owner WHERE thread_id = "
_OTHERS = f"SELECT count(*) FROM treadle_runs WHERE {UNFINISHED} AND run_id != :run_id"


@dataclass(frozen=True, slots=True)
class Run:
    run_id: str
    thread_id: str
    owner: str
    graph: str
    created_at: float
    updated_at: float
    status: RunStatus
    attempts: int
    epoch: int
    """How many attempts have begun, also those that did not count."""
    due_at: float | None
    """When a delayed run will join its thread's line. None once it has."""
    cancel_reason: str | None
    ending: dict[str, Any]
    """An `error`; or the `checkpoint_id` and `interrupts` at its end; a stateless run's `output`."""
    request: RunRequest

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running")

    def to_wire(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "thread_id": self.thread_id,
            "assistant_id": self.graph,
            "created_at": wire.timestamp(self.created_at),
            "updated_at": wire.timestamp(self.updated_at),
            "status": self.status,
            "metadata": self.request.metadata,
            "multitask_strategy": self.request.multitask_strategy,
            "cancel_reason": self.cancel_reason,
            "error": self.ending.get("error"),
            "kwargs": {"stream_mode": self.request.stream_mode},
        }


class RunTable:
    def __init__(self, database: Database, limits: Limits) -> None:
        self.database = self._db = database
        self.on_queued: Callable[[Query, Run], None] = lambda query, run: None
        """Called in the transaction that adds or releases a run, while its thread's row is locked."""
        self._limits = limits

    def add(self, run_id: str, thread_id: str, owner: str, request: RunRequest) -> Run:
        """Queue a run, unless its strategy or a limit forbids that."""
        now = time()
        due_at = now + request.after_seconds if request.after_seconds else None
        graph = request.assistant_id
        run = Run(run_id, thread_id, owner, graph, now, now, "pending", 0, 0, due_at, None, {}, request)
        values = {"run_id": run_id, "thread_id": thread_id, "owner": owner, "graph": run.graph, "now": now}
        values |= {"due_at": due_at, "request": request.model_dump_json(exclude_unset=True)}

        def insert(query: Query) -> None:
            # This locks the thread's row, so servers that share the database count and add in turn.
            touch = "UPDATE treadle_served_threads SET graph = :graph, updated_at = :now"
            if not query(f"{touch} WHERE thread_id = :thread_id RETURNING 1", values):
                raise HTTPException(404, f"Thread {thread_id!r} was deleted.")
            counts = f"SELECT ({_OTHERS} AND thread_id = :thread_id), ({_OTHERS} AND owner = :owner)"
            self._check_room(run, *query(counts, values)[0])
            if query(_INSERT, values):
                self.on_queued(query, run)

        self._db.transact(insert)
        return run

    def release(self, run_id: str) -> None:
        """Move a delayed run to the end of its thread's line."""
        last = self._db.next_serial("treadle_runs", "place")
        sql = f"""UPDATE treadle_runs SET due_at = NULL, place = {last}
            WHERE run_id = :run_id AND due_at IS NOT NULL AND {UNFINISHED} RETURNING {_COLUMNS}"""

        def move(query: Query) -> None:
            query(f"{_LOCK} (SELECT thread_id FROM treadle_runs WHERE run_id = :run_id)", {"run_id": run_id})
            for row in query(sql, {"run_id": run_id}):
                self.on_queued(query, _run(row))

        self._db.transact(move)

    def queue_again(self, thread_id: str) -> None:
        """Call `on_queued` for each of a thread's unfinished runs, in order."""

        def each(query: Query) -> None:
            query(f"{_LOCK} :id", {"id": thread_id})
            sql = f"{_SELECT} WHERE thread_id = :id AND {UNFINISHED} ORDER BY place"
            for row in query(sql, {"id": thread_id}):
                self.on_queued(query, _run(row))

        self._db.transact(each)

    def _check_room(self, run: Run, of_thread: int, of_owner: int) -> None:
        if of_thread and run.request.multitask_strategy == "reject":
            raise thread_is_busy(run.thread_id)
        if of_thread >= self._limits.queued_runs_per_thread:
            problem = f"Thread {run.thread_id!r} already has {of_thread} unfinished runs"
        elif of_owner >= self._limits.queued_runs:
            problem = f"There are already {of_owner} unfinished runs"
        else:
            return
        raise HTTPException(429, f"{problem}. Try again when some have ended.", {"Retry-After": "1"})

    def get(self, run_id: str) -> Run | None:
        return self._one(f"{_SELECT} WHERE run_id = :run_id", run_id=run_id)

    def of_thread(self, thread_id: str, status: RunStatus | None, limit: int, offset: int) -> list[Run]:
        """Newest first."""
        where = "thread_id = :thread_id" + (" AND status = :status" if status else "")
        values = {"thread_id": thread_id, "status": status, "limit": limit, "offset": offset}
        sql = f"{_SELECT} WHERE {where} ORDER BY place DESC LIMIT :limit OFFSET :offset"
        return list(map(_run, self._db.query(sql, values)))

    def unfinished(self, thread_id: str | None = None) -> list[Run]:
        """In the order in which they were accepted."""
        where = UNFINISHED + (" AND thread_id = :thread_id" if thread_id else "")
        rows = self._db.query(f"{_SELECT} WHERE {where} ORDER BY place", {"thread_id": thread_id})
        return list(map(_run, rows))

    def start(self, run_id: str) -> Run | None:
        """Count an attempt at a run. None if it has ended."""
        return self._change(run_id, "status = 'running', attempts = attempts + 1, epoch = epoch + 1")

    def hand_back(self, run_id: str, epoch: int | None = None) -> None:
        """Queue a run again that was stopped in good order, which does not count as an attempt."""
        self._change(run_id, "status = 'pending', attempts = attempts - 1", epoch)

    def cancel(self, run_id: str, reason: str) -> Run | None:
        """End a run that waits, or mark a running one for its executor to end. None if it had ended."""
        ended_if_waiting = "CASE status WHEN 'pending' THEN 'interrupted' ELSE status END"
        return self._change(run_id, f"cancel_reason = :reason, status = {ended_if_waiting}", reason=reason)

    def finish(
        self, run_id: str, status: RunStatus, ending: dict[str, Any], epoch: int | None = None
    ) -> bool:
        """False if it had ended, or if an epoch is given and a later attempt has begun."""
        text = wire.dumps(ending).decode()
        return bool(
            self._change(run_id, "status = :status, ending = :ending", epoch, status=status, ending=text)
        )

    def delete(self, run_id: str) -> None:
        self._db.query("DELETE FROM treadle_runs WHERE run_id = :run_id", {"run_id": run_id})

    def _change(self, run_id: str, changes: str, epoch: int | None = None, **values: Any) -> Run | None:
        fence = "" if epoch is None else "AND epoch = :epoch"
        sql = f"""UPDATE treadle_runs SET {changes}, updated_at = :now
            WHERE run_id = :run_id AND {UNFINISHED} {fence} RETURNING {_COLUMNS}"""
        return self._one(sql, run_id=run_id, epoch=epoch, now=time(), **values)

    def _one(self, sql: str, **values: Any) -> Run | None:
        return next(map(_run, self._db.query(sql, values)), None)


def thread_is_busy(thread_id: str) -> HTTPException:
    return HTTPException(409, f"Thread {thread_id!r} is busy with a run. Wait for it, or cancel it.")


def _run(row: Sequence[Any]) -> Run:
    *plain, ending, request = row
    parsed = [orjson.loads(ending or "{}"), RunRequest.model_validate(orjson.loads(request))]
    return Run(*plain, *parsed)
