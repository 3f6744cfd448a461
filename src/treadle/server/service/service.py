"""What the routes work with: the catalog, the tables and a runner, and the life of a run among them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import replace
from os import PathLike
from typing import Any
from uuid import UUID, uuid4, uuid5
from weakref import WeakValueDictionary

from starlette.exceptions import HTTPException

from treadle.engine.interface.control import INTERRUPT
from treadle.engine.thread.addresses import is_latest
from treadle.engine.thread.snapshots import present_values
from treadle.errors import AnswerError, ConfigError, StorageError
from treadle.server.runners.local import LocalRunner
from treadle.server.service import wire
from treadle.server.service.admission import check_against_thread, check_request
from treadle.server.service.catalog import Catalog
from treadle.server.service.execution import Executor
from treadle.server.service.limits import Limits
from treadle.server.service.parts import Part
from treadle.server.service.requests import RunRequest, ThreadCreate, validated
from treadle.server.service.runner import Runner
from treadle.server.service.tables.runs import Run, RunTable
from treadle.server.service.tables.schema import SCHEMA
from treadle.server.service.tables.sql import SHARED_POOL_SIZE, Database, off_loop
from treadle.server.service.tables.threads import Thread, ThreadTable
from treadle.server.service.threads import Threads


class CutOff(Exception):
    """The server is stopping before the run has ended. Its readers are dropped, so that they reconnect."""


class Service:
    def __init__(
        self,
        catalog: Catalog,
        db: str | PathLike[str],
        limits: Limits,
        runner: Callable[[Executor], Runner] = LocalRunner,
    ) -> None:
        self.catalog = catalog
        self.limits = limits
        self._database = Database(db, SCHEMA, SHARED_POOL_SIZE) if catalog.shared else Database(db, SCHEMA)
        self.threads = Threads(ThreadTable(self._database), catalog)
        self.runs = RunTable(self._database, limits)
        self.executor = Executor(catalog, self.threads, self.runs, limits)
        self.runner = runner(self.executor)
        self._starting: asyncio.Task[None] | None = None
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def start(self) -> None:
        """Start the runner, once for an event loop. Every request calls this, as a mount has no lifespan."""
        task = self._starting
        failed = task is not None and task.done() and (task.cancelled() or task.exception())
        if task is None or failed or task.get_loop() is not asyncio.get_running_loop():
            task = self._starting = asyncio.create_task(self.runner.start())
        await asyncio.shield(task)

    async def close(self) -> None:
        await self.runner.stop()
        await off_loop(self._database.close)
        await off_loop(self.catalog.close)

    def turn(self, thread_id: str) -> asyncio.Lock:
        """Held while a thread's queue is changed, so that the runner's order is the table's."""
        return self._locks.setdefault(thread_id, asyncio.Lock())

    async def submit(self, thread_id: str | None, owner: str, request: RunRequest) -> Run:
        """Accept a run, on a thread of its own if none is named."""
        check_request(self.catalog, request, thread_id)
        # A run that reaches the table must reach the runner too, even if its request is cancelled.
        return await asyncio.shield(self.admit(thread_id, owner, request, str(uuid4())))

    async def admit(self, thread_id: str | None, owner: str, request: RunRequest, run_id: str) -> Run:
        """Accept a run whose request has been checked."""
        async with self.turn(thread_id or run_id):
            run = await off_loop(self._accept, thread_id, owner, request, run_id)
            await self.runner.submit(run)
            if request.multitask_strategy == "interrupt":
                queue = await off_loop(self.runs.unfinished, run.thread_id)
                ids = [queued.run_id for queued in queue]
                # Newest first, so that none of them starts because the one before it has stopped.
                for earlier in reversed(queue[: ids.index(run.run_id)] if run.run_id in ids else []):
                    await self.cancel(earlier, "interrupted by a later run")
        return run

    def _accept(self, thread_id: str | None, owner: str, request: RunRequest, run_id: str) -> Run:
        if thread_id is None:
            return self._accept_stateless(owner, request, run_id)
        if request.if_not_exists == "create":
            validated(ThreadCreate, {"thread_id": thread_id})
            self.threads.create(thread_id, owner, {})
        thread = self.threads.find(thread_id, owner)
        check_against_thread(self.threads, self.catalog, thread, request)
        return self.runs.add(run_id, thread_id, thread.owner, request)

    def _accept_stateless(self, owner: str, request: RunRequest, run_id: str) -> Run:
        if request.command and request.command.is_answer:
            raise AnswerError("Nothing waits for this answer. Send it to the thread that asked.")
        thread_id, temporary = str(uuid5(UUID(run_id), "thread")), request.on_completion != "keep"
        self.threads.table.add(thread_id, owner, request.assistant_id, {}, temporary=temporary)
        try:
            return self.runs.add(run_id, thread_id, owner, request)
        except HTTPException:
            self.threads.table.delete(thread_id)
            raise

    def find_run(self, thread_id: str, run_id: str, owner: str) -> Run:
        """It blocks."""
        self.threads.find(thread_id, owner, temporary=True)
        run = self.runs.get(run_id)
        if run is None or run.thread_id != thread_id:
            raise HTTPException(404, f"Thread {thread_id!r:.80} has no run {run_id!r:.80}.")
        return run

    async def cancel(self, run: Run, reason: str) -> None:
        if marked := await off_loop(self.runs.cancel, run.run_id, reason):
            await self.runner.cancel(marked)

    async def delete_thread(self, thread: Thread) -> None:
        async with self.turn(thread.thread_id):
            queue = await off_loop(self.runs.unfinished, thread.thread_id)
            for run in reversed(queue):
                await self.cancel(run, "its thread was deleted")
            for run in queue:
                await self.wait(run)
            await self.threads.saver(thread).adelete_thread(thread.thread_id)
            await off_loop(self.threads.table.delete, thread.thread_id)

    async def wait(self, run: Run) -> None:
        async for _ in self.runner.follow(run, 0):
            pass

    async def ended(self, run: Run) -> Run:
        """The run as it is recorded once `follow` has ended."""
        found = await off_loop(self.runs.get, run.run_id)
        if found is not None and not found.has_ended:
            raise CutOff
        error = {"error": "NotFound", "message": "The run was deleted."}
        return found or replace(run, status="error", ending={"error": error})

    async def stream(self, run: Run, after: int | None, modes: Collection[str]) -> AsyncIterator[list[Part]]:
        """The run's whole stream, or what comes after an id, with its opening and closing parts."""
        if after is None:
            opening = {"run_id": run.run_id, "thread_id": run.thread_id, "attempt": max(run.attempts, 1)}
            yield [Part("metadata", wire.dumps(opening), id=0)]
        ends_in_gap = False
        async for batch in self.runner.follow(run, after or 0):
            if wanted := [part for part in batch if not part.mode or part.mode in modes]:
                ends_in_gap = wanted[-1].event == "gap"
            yield wanted
        run = await self.ended(run)
        if "error" in run.ending:
            yield [Part("error", wire.dumps(run.ending["error"]))]
            return
        if ends_in_gap and "values" in modes:
            yield [Part("values", wire.dumps(await off_loop(self.output, run)))]
        yield [Part("end", wire.dumps({"status": run.status}))]

    def output(self, run: Run) -> Any:
        """What `invoke` would have returned for a run that has ended. It blocks."""
        ending = run.ending
        if "error" in ending:
            return {"__error__": ending["error"]}
        if "output" in ending:
            return ending["output"]
        thread = self.threads.table.get(run.thread_id)
        try:
            return {} if thread is None else self._output_in_log(thread, run)
        except (ConfigError, StorageError):
            message = "The run's last checkpoint was pruned, or cannot be read. Ask for the thread's state."
            return {"__error__": {"error": "NotFound", "message": message}}

    def _output_in_log(self, thread: Thread, run: Run) -> Any:
        checkpoint = self.threads.checkpoint(thread, {"checkpoint_id": run.ending.get("checkpoint_id", "")})
        if checkpoint is None:
            return {}
        output = checkpoint.values
        if graph := self.catalog.graphs.get(run.graph):
            if checkpoint.jobs and is_latest(self.threads.log(thread), checkpoint):
                output = present_values(graph._program, checkpoint)
            output = graph._program.output.pick(output)
        if interrupts := run.ending.get("interrupts"):
            return {**(output if isinstance(output, dict) else {}), INTERRUPT: interrupts}
        return output
