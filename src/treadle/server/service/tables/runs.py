"""The durable record of runs. A run is accepted once it is here. Every method blocks.

A request may hold tokens and passwords, and is stored only so that its run can go on after a restart. The
statement that ends a run therefore also erases all of the request that is not needed to list the run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import time
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import orjson

from treadle.server.service import wire
from treadle.server.service.callers import GRANTS, NOBODY, Caller
from treadle.server.service.errors import ConflictError, NotFoundError, TooManyError
from treadle.server.service.limits import Limits
from treadle.server.service.requests import STORED, RunRequest
from treadle.server.service.tables.schema import ERASED, NOT_ERASED, UNFINISHED
from treadle.server.service.tables.sql import Database, Query, Statement

R = TypeVar("R", bound=RunRequest)
RunStatus: TypeAlias = Literal["pending", "running", "success", "error", "interrupted", "timeout"]
"""How far a run has come, or how it ended."""

ROLLED_BACK = "rolled back"
"""The reason for a cancellation after which the run and all that it wrote are removed."""

_COLUMNS = """run_id, thread_id, owner, graph, created_at, updated_at, status, attempts, epoch, due_at,
    cancel_reason, ending, request"""
_SELECT = f"SELECT {_COLUMNS} FROM treadle_runs"
_INSERT = f"""INSERT INTO treadle_runs ({_COLUMNS}, server_id)
    VALUES (:run_id, :thread_id, :owner, :graph, :now, :now, 'pending', 0, 0, :due_at, NULL, NULL, :request,
        :server_id)
    ON CONFLICT (run_id) DO NOTHING RETURNING 1"""
_LOCK = "UPDATE treadle_served_threads SET owner = owner WHERE thread_id = "
_KEPT = {"assistant_id", "metadata", "stream_mode", "stream_subgraphs", "multitask_strategy", "on_completion"}
_PAGE = 500
_RECENT = 10_000
"""How many of the newest runs are searched for what has no index."""
_STARTED = "status = 'running', attempts = attempts + 1, epoch = epoch + 1, server_id = :server_id"
_HANDED_BACK = "status = 'pending', attempts = attempts - 1"
_IS_FIRST = f"""NOT EXISTS (
    SELECT 1 FROM treadle_runs AS earlier WHERE earlier.thread_id = treadle_runs.thread_id
    AND {UNFINISHED} AND due_at IS NULL AND earlier.place < treadle_runs.place)"""
_OTHERS = f"SELECT count(*) FROM treadle_runs WHERE {UNFINISHED} AND run_id != :run_id"


@dataclass(frozen=True, slots=True)
class Run:
    """A run that the server has accepted."""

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
    """Once the run has ended, it has no input, command, config or context."""
    author: Caller
    """The thread's owner, with the grants of the caller who started the run."""

    @property
    def has_ended(self) -> bool:
        """Whether it is neither pending nor running."""
        return self.status not in ("pending", "running")


class Holding(NamedTuple):
    """Whose an unfinished run is."""

    run_id: str
    server_id: str | None
    graph: str
    updated_at: float
    is_cancelled: bool
    is_delayed: bool


class RunTable:
    def __init__(self, database: Database, limits: Limits) -> None:
        self.database = self._db = database
        self.on_queued: Callable[[Query, Run], None] = lambda query, run: None
        """Called in the transaction that adds or releases a run, while its thread's row is locked."""
        self.server_id: str | None = None
        """Whose the runs are that are added or started here. The runner sets it."""
        self._limits = limits

    def add(self, run_id: str, thread_id: str, author: Caller, request: RunRequest) -> Run:
        """Queue a run, unless its strategy or a limit forbids that."""
        now = time()
        due_at = now + request.after_seconds if request.after_seconds else None
        graph, owner = request.assistant_id, author.owner
        run = Run(
            run_id, thread_id, owner, graph, now, now, "pending", 0, 0, due_at, None, {}, request, author
        )
        values = {"run_id": run_id, "thread_id": thread_id, "owner": owner, "graph": run.graph, "now": now}
        values |= {"due_at": due_at, "request": stored(request, author), "server_id": self.server_id}

        def insert(query: Query) -> None:
            # This locks the thread's row, so servers that share the database count and add in turn.
            touch = "UPDATE treadle_served_threads SET graph = :graph, updated_at = :now"
            if not query(f"{touch} WHERE thread_id = :thread_id RETURNING 1", values):
                raise NotFoundError(f"Thread {author.id_of(thread_id)!r} was deleted.")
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
        thread_id = run.author.id_of(run.thread_id)
        if of_thread and run.request.multitask_strategy == "reject":
            raise thread_is_busy(thread_id)
        if of_thread >= self._limits.queued_runs_per_thread:
            problem = f"Thread {thread_id!r} already has {of_thread} unfinished runs"
        elif of_owner >= self._limits.queued_runs:
            problem = f"There are already {of_owner} unfinished runs"
        else:
            return
        raise TooManyError(f"{problem}. Try again when some have ended.")

    def get(self, run_id: str) -> Run | None:
        return self._one(f"{_SELECT} WHERE run_id = :run_id", run_id=run_id)

    def of_thread(self, thread_id: str, status: RunStatus | None, limit: int, offset: int) -> list[Run]:
        """Newest first."""
        where = "thread_id = :thread_id" + (" AND status = :status" if status else "")
        values = {"thread_id": thread_id, "status": status, "limit": limit, "offset": offset}
        sql = f"{_SELECT} WHERE {where} ORDER BY place DESC LIMIT :limit OFFSET :offset"
        return list(map(_run, self._db.query(sql, values)))

    def latest_labelled(self, owner: str, label: str, since: float) -> Run | None:
        """An owner's newest run since some moment that has this text in its metadata."""
        sql = f"""{_SELECT} WHERE place > (SELECT max(place) FROM treadle_runs) - {_RECENT}
            AND owner = :owner AND updated_at > :since AND request LIKE :pattern
            ORDER BY place DESC LIMIT 1"""
        return self._one(sql, owner=owner, since=since, pattern=f'%"{label}"%')

    def unfinished(self, thread_id: str | None = None) -> list[Run]:
        """In the order in which they were accepted."""
        where = UNFINISHED + (" AND thread_id = :thread_id" if thread_id else "")
        rows = self._db.query(f"{_SELECT} WHERE {where} ORDER BY place", {"thread_id": thread_id})
        return list(map(_run, rows))

    def unfinished_of(self, caller: Caller) -> list[Run]:
        where = UNFINISHED + ("" if caller.owner == NOBODY else " AND owner = :owner")
        rows = self._db.query(f"{_SELECT} WHERE {where} ORDER BY place", {"owner": caller.owner})
        return list(map(_run, rows))

    def line(self, thread_id: str, owner: str) -> list[tuple[str, bool]]:
        """The ids of the newest runs in a thread's line, newest first, and whether each is unfinished."""
        sql = f"""SELECT run_id, {UNFINISHED} FROM treadle_runs
            WHERE thread_id = :thread_id AND owner = :owner AND due_at IS NULL
            ORDER BY place DESC LIMIT :most"""
        values = {"thread_id": thread_id, "owner": owner, "most": self._limits.queued_runs_per_thread + 1}
        return [(run_id, bool(is_unfinished)) for run_id, is_unfinished in self._db.query(sql, values)]

    def holdings(self, thread_id: str | None = None) -> list[Holding]:
        """Those of all unfinished runs, or of one thread's, in the order of their lines."""
        where = UNFINISHED + (" AND thread_id = :thread_id" if thread_id else "")
        # Sorted here, or the database might walk all the runs that there ever were in order of place.
        sql = f"""SELECT place, run_id, server_id, graph, updated_at, cancel_reason IS NOT NULL,
            due_at IS NOT NULL FROM treadle_runs WHERE {where}"""
        return [Holding(*row[1:]) for row in sorted(self._db.query(sql, {"thread_id": thread_id}))]

    def take(self, holding: Holding) -> Run | None:
        """Make a run this server's, unless another is first. An attempt at it can then record nothing."""
        is_free = """coalesce(server_id, '') = :holder AND (
            :holder = :server_id OR :holder NOT IN (SELECT server_id FROM treadle_servers))"""
        changes = "server_id = :server_id, epoch = CASE status WHEN 'running' THEN epoch + 1 ELSE epoch END"
        return self._change(holding.run_id, changes, where=is_free, holder=holding.server_id or "")

    def start(self, run_id: str) -> Run | None:
        """Count an attempt at a run. None if it has ended."""
        return self._change(run_id, _STARTED)

    def start_in_turn(self, run_id: str) -> Run | None:
        """Like `start`, but also None if the run is not this server's, or not first in its thread's line."""
        return self._change(run_id, _STARTED, where=f"server_id = :server_id AND {_IS_FIRST}")

    def hand_back(self, run_id: str, epoch: int | None = None) -> None:
        """Queue a run again that was stopped in good order, which does not count as an attempt."""
        self._change(run_id, _HANDED_BACK, epoch, where="status = 'running'")

    def pass_on(self, run: Run) -> None:
        """Like `hand_back`, and any server may take it."""
        self._change(run.run_id, f"{_HANDED_BACK}, server_id = ''", run.epoch, where="status = 'running'")

    def cancel(self, run: Run, reason: str) -> Run | None:
        """End a run that waits, or mark a running one for its executor to end. None if it had ended."""
        # A run that waits for a later attempt has written things, which only an executor can take back.
        is_undone = f"(:reason = '{ROLLED_BACK}' OR coalesce(cancel_reason, '') = '{ROLLED_BACK}')"
        ends = f"status = 'pending' AND (epoch = 0 OR NOT {is_undone})"
        changes = f"""cancel_reason = CASE WHEN {is_undone} THEN '{ROLLED_BACK}' ELSE :reason END,
            status = CASE WHEN {ends} THEN 'interrupted' ELSE status END,
            request = CASE WHEN {ends} THEN :request ELSE request END"""
        return self._change(run.run_id, changes, reason=reason, request=_erased(run))

    def finish(
        self,
        run: Run,
        status: RunStatus,
        ending: dict[str, Any],
        epoch: int | None = None,
        after: Sequence[Statement] = (),
    ) -> bool:
        """False if it had ended, or if an epoch is given and a later attempt has begun.

        `after` are writes to make first in the same commit, such as an update of the thread's row.
        """
        changes = "status = :status, ending = :ending, request = :request"
        values = {"status": status, "ending": wire.dumps(ending).decode(), "request": _erased(run)}
        return bool(self._change(run.run_id, changes, epoch, after=after, **values))

    def erase_leftovers(self) -> int:
        """Erase the requests of runs that an earlier version ended, and count them."""

        def erase(query: Query) -> int:
            runs = list(map(_run, query(f"{_SELECT} WHERE {NOT_ERASED} LIMIT {_PAGE}", {})))
            for run in runs:
                values = {"run_id": run.run_id, "request": _erased(run)}
                query("UPDATE treadle_runs SET request = :request WHERE run_id = :run_id", values)
            return len(runs)

        count = 0
        while self._db.query(f"SELECT 1 FROM treadle_runs WHERE {NOT_ERASED} LIMIT 1", {}):
            count += self._db.transact(erase)
        return count

    def failed_since(self, thread_id: str, moment: float, *, last: bool) -> str | None:
        """The id of the first or last run of a thread that has failed since some moment."""
        sql = f"""SELECT run_id FROM treadle_runs WHERE thread_id = :thread_id AND status = 'error'
            AND updated_at >= :moment ORDER BY place {"DESC" if last else "ASC"} LIMIT 1"""
        return next((row[0] for row in self._db.query(sql, {"thread_id": thread_id, "moment": moment})), None)

    def delete(self, run_id: str) -> None:
        self._db.query("DELETE FROM treadle_runs WHERE run_id = :run_id", {"run_id": run_id})

    def _change(
        self,
        run_id: str,
        changes: str,
        epoch: int | None = None,
        *,
        where: str = "true",
        after: Sequence[Statement] = (),
        **values: Any,
    ) -> Run | None:
        fence = "" if epoch is None else "AND epoch = :epoch"
        sql = f"""UPDATE treadle_runs SET {changes}, updated_at = :now
            WHERE run_id = :run_id AND {UNFINISHED} {fence} AND {where} RETURNING {_COLUMNS}"""
        values |= {"run_id": run_id, "epoch": epoch, "now": time(), "server_id": self.server_id}
        rows = self._db.update_after(after, sql, values) if after else self._db.query(sql, values)
        return next(map(_run, rows), None)

    def _one(self, sql: str, **values: Any) -> Run | None:
        return next(map(_run, self._db.query(sql, values)), None)


def thread_is_busy(thread_id: str) -> ConflictError:
    return ConflictError(f"Thread {thread_id!r} is busy with a run. Wait for it, or cancel it.")


def without_secrets(request: RunRequest) -> RunRequest:
    """Only what is needed to list a run and to follow it."""
    kept = {name: getattr(request, name) for name in _KEPT & request.model_fields_set}
    return RunRequest.model_construct(**kept)


def stored(request: RunRequest, author: Caller) -> str:
    """A request as JSON, with its author's grants."""
    text = request.model_dump_json(exclude_unset=True)
    if author.owner == NOBODY or not author.grants:
        return text
    return f'{text[:-1]},"grants":{orjson.dumps(author.grants).decode()}}}'


def restored(kind: type[R], text: str, owner: str) -> tuple[R, Caller]:
    """The reverse of `stored`."""
    data = wire.loads(text)
    author = Caller(owner, data.pop("grants", GRANTS if owner == NOBODY else ()))
    return kind.model_validate(data, context=STORED), author


def _erased(run: Run) -> str:
    return f"{ERASED}:null,{stored(without_secrets(run.request), run.author)[1:]}"


def _run(row: Sequence[Any]) -> Run:
    *plain, ending, request = row
    parsed = [wire.loads(ending or "{}"), *restored(RunRequest, request, owner=plain[2])]
    return Run(*plain, *parsed)
