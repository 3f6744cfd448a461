"""Carrying out one accepted run, in whichever process a runner chooses."""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import Any, TypeAlias

from treadle import flows
from treadle.errors import ConfigError, RunDrainedError, StorageError, ThreadVersionError, TreadleError
from treadle.flows.scope import Scope, current_scope
from treadle.graph import RunControl, RunOptions, Wrapper
from treadle.server.service import parts
from treadle.server.service.callers import NOBODY
from treadle.server.service.catalog import Catalog
from treadle.server.service.caught_errors import ToolErrorLog
from treadle.server.service.confinement import confined
from treadle.server.service.contexts import HeldContexts
from treadle.server.service.errors import DATABASE_FAILED, LACKS_CONTEXT, ConflictError
from treadle.server.service.front_end import lent_by
from treadle.server.service.limits import Limits
from treadle.server.service.log import logger
from treadle.server.service.requests import RunRequest
from treadle.server.service.tables.runs import ROLLED_BACK, Run, RunStatus, RunTable
from treadle.server.service.tables.sql import Statement, off_loop
from treadle.server.service.threads import Threads
from treadle.server.service.typed_input import given_to
from treadle.storage.log.rollback import roll_back

Outcome: TypeAlias = dict[str, Any] | BaseException
"""How an attempt ended: with the run's ending, or with what stopped it."""

_FOR_EVER = 365 * 86400
_ERROR_LENGTH = 2000


class Handle(RunControl):
    """Stops one attempt at a run, before or after it has begun. Use it on the event loop that executes it.

    `drain` lets the present step finish, and leaves the run for a later attempt.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cancelled = False
        self.epoch: int | None = None
        """If it is set, the attempt records nothing once a later one has begun."""
        self.middleware: Sequence[Wrapper] = ()
        """What the runner puts around the attempt's nodes."""
        self.last_writes: Sequence[Statement] = ()
        """What the runner wants in the commit that records the attempt's success."""
        self._scope = Scope()
        self._aborted = False
        self._work: asyncio.Task[Any] | None = None

    def cancel(self) -> None:
        """Stop at once, for good."""
        self.cancelled = True
        self.abort()

    def abort(self) -> None:
        """Stop at once, and leave the run for a later attempt."""
        self._aborted = True
        if self._work is not None:
            self._work.cancel()

    def on_superseded(self) -> None:
        raise ConflictError(
            "The run did not finish its turn: it was cut short, and another program changed the thread "
            "before it could go on. If the thread has steps left, a run with no input does them."
        )

    async def stopped(self, seconds: float) -> None:
        """Wait for the sync nodes of an attempt that was cut short, which run on until they return."""
        deadline = monotonic() + seconds
        while self._aborted and self._scope.stragglers and monotonic() < deadline:
            await asyncio.sleep(0.01)


class Executor:
    def __init__(self, catalog: Catalog, threads: Threads, runs: RunTable, limits: Limits) -> None:
        self.catalog = catalog
        self.threads = threads
        self.runs = runs
        self.limits = limits
        self.contexts = HeldContexts(runs)
        self._under_way = 0

    def is_idle(self) -> bool:
        return not self._under_way

    async def attempt(self, run: Run, emit: parts.Emit, handle: Handle) -> Outcome:
        """Go on from the last attempt's checkpoint. However the graph ends, that is given and not raised."""
        if run.cancel_reason:
            handle.cancel()
        outcome: Outcome
        if handle._aborted:
            outcome = asyncio.CancelledError()
        elif run.attempts > self.limits.attempts:
            outcome = TreadleError(
                f"The process died in each of {self.limits.attempts} attempts at this run."
            )
        else:
            work = handle._work = asyncio.create_task(self._attempt(run, emit, handle))
            self._under_way += 1
            try:
                await asyncio.wait([work])
            finally:
                self._under_way -= 1
                work.cancel()
            outcome = asyncio.CancelledError() if work.cancelled() else work.exception() or work.result()
        return outcome

    async def record(self, run: Run, outcome: Outcome, handle: Handle) -> bool:
        """Says whether the run has ended."""
        if isinstance(outcome, dict):
            return await off_loop(self._finish, run, "success", outcome, handle)
        if handle.cancelled:
            return await self._end_cancelled(run, handle)
        if handle._aborted or (handle.draining and isinstance(outcome, RunDrainedError)):
            await off_loop(self.runs.hand_back, run.run_id, handle.epoch)
            return False
        trace = None if isinstance(outcome, TreadleError) else outcome
        logger.error("A run failed (error id %s): %.2000r", run.run_id, outcome, exc_info=trace)
        return await off_loop(self._finish, run, "error", {"error": _described(outcome)}, handle)

    async def _end_cancelled(self, run: Run, handle: Handle) -> bool:
        marked = await off_loop(self.runs.get, run.run_id)
        is_undone = marked is not None and marked.cancel_reason == ROLLED_BACK
        if is_undone and (thread := await off_loop(self.threads.table.get, run.thread_id)):
            saver = await off_loop(self.threads.saver, thread)
            await flows.arun(roll_back(saver, run.thread_id, run.run_id))
        has_ended = await off_loop(self._finish, run, "interrupted", {}, handle)
        if has_ended and is_undone:
            await off_loop(self.runs.delete, run.run_id)
        return has_ended

    async def _attempt(self, run: Run, emit: parts.Emit, handle: Handle) -> Outcome:
        current_scope.set(handle._scope)
        try:
            graph = self.catalog.graph_for(run.graph, run.owner)
            options = self._options(run)
            options["control"], handle.opens_gates = handle, run.author.may("release")
            options["observers"] = [*parts.observers(run, self.catalog.outline(run.graph), emit)]
            options["middleware"] = [
                *lent_by(run.request.front_end),
                *handle.middleware,
                *confined(run.owner, run.thread_id),
                *([] if run.owner == NOBODY else [ToolErrorLog(run.run_id)]),
            ]
            # In a fleet, the answer would find the context only if it chanced on the same worker.
            if not self.catalog.shared and self.catalog.info(run.graph).context_schema is not None:
                options["context"] = await self.contexts.for_run(run)
            given = run.request.given
            if run.request.converts_input:
                given = await off_loop(given_to, self.catalog, run.graph, run.request)
            prepared = graph.prepare(given, self._config(run), **options)
            output = await flows.arun(prepared.flow())
        except (Exception, SystemExit) as error:  # A node that calls sys.exit() must not end the server.
            return error
        ending = prepared.ending
        if not ending.next:
            self.contexts.drop(run.thread_id)
        return {
            "output": output,
            "checkpoint_id": ending.checkpoint_id,
            "interrupts": ending.interrupts,
            "paused": bool(ending.next),
        }

    def _options(self, run: Run) -> RunOptions:
        """A caller without the grant `steer` may add nodes to pause at, and takes none away."""
        options, graph = options_of(run.request), self.catalog.info(run.graph)
        if not run.author.may("steer"):
            options["interrupt_before"] = _with_gates(run.request.interrupt_before, graph.interrupt_before)
            options["interrupt_after"] = _with_gates(run.request.interrupt_after, graph.interrupt_after)
        return options

    def _config(self, run: Run) -> dict[str, Any]:
        request = run.request
        config = request.config.model_dump()
        config["metadata"] |= {**request.metadata, "run_id": run.run_id}
        configurable = config["configurable"]
        if model := configurable.pop("model", None) or self.catalog.default_model:
            configurable["model"] = self.catalog.model(model)
            config["metadata"]["model"] = model
        if run.owner != NOBODY:
            configurable["owner"] = run.owner
        if request.front_end:
            configurable["front_end"] = request.front_end.model_dump(include={"tools", "context", "props"})
        configurable |= request.address
        configurable |= {"thread_id": run.thread_id, "idempotency_key": run.run_id}
        configurable |= {"on_busy": "wait", "busy_timeout": _FOR_EVER}
        return config

    def _finish(self, run: Run, status: RunStatus, ending: dict[str, Any], handle: Handle) -> bool:
        thread = self.threads.table.get(run.thread_id)
        if thread is None:
            return True
        is_spent = thread.temporary
        if is_spent and ending.get("paused") and run.request.on_completion != "delete":
            self.threads.table.keep(run.thread_id)  # Or its question could never be answered.
            is_spent = False
        if not is_spent:
            ending.pop("output", None)  # The thread has it. A copy for each turn would grow quadratically.
        summary = None if is_spent or status == "error" else self.threads.refreshing(thread)
        if status == "error" and not is_spent:  # The status must be right before the run is seen to end.
            self.threads.refresh(thread)
            self.threads.table.mark_failed(run.thread_id)
        writes = [*([summary] if summary else []), *handle.last_writes]
        if not self.runs.finish(run, status, ending, handle.epoch, after=writes) and handle.epoch is not None:
            return False
        if is_spent:  # Only now: until the run is finished, the log is what keeps it from being repeated.
            self.threads.drop_log(thread)
        self._purge_after(run)
        return True

    def _purge_after(self, run: Run) -> None:
        """A purge waits for the disk. A busy server leaves it to the service's regular one."""
        self.runs.database.needs_purge = True
        props = run.request.front_end and run.request.front_end.props
        may_hold_keys = props or run.request.context or run.request.config.configurable.keys() - {"model"}
        if may_hold_keys and not self._under_way:
            self.runs.database.purge()


def options_of(request: RunRequest) -> RunOptions:
    return {
        "context": request.context,
        "interrupt_before": request.interrupt_before,
        "interrupt_after": request.interrupt_after,
        "durability": request.durability,
    }


def _with_gates(asked: str | list[str] | None, own: frozenset[str]) -> str | list[str] | None:
    return [*asked, *own] if isinstance(asked, list) else asked


def _described(error: BaseException) -> dict[str, str]:
    message = str(error)
    is_of_data = isinstance(error, ThreadVersionError) or message.startswith("Cannot store")
    if isinstance(error, StorageError) and not is_of_data:
        message = DATABASE_FAILED
    if isinstance(error, ConfigError) and message.startswith(LACKS_CONTEXT):
        message = f"{LACKS_CONTEXT}, which the server does not have. Send this again with that `context`."
    return {"error": type(error).__name__, "message": message[:_ERROR_LENGTH]}
