"""The service's parts, and the life of a run among them. Nothing here asks who may do what: `access` does."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from os import PathLike
from time import monotonic, time
from uuid import UUID, uuid5
from weakref import WeakValueDictionary

from treadle.errors import AnswerError, StorageError
from treadle.server.service.admission import check_against_thread
from treadle.server.service.assistants import R, applied
from treadle.server.service.callers import Caller
from treadle.server.service.catalog import Catalog
from treadle.server.service.end_users import Rules
from treadle.server.service.errors import ServiceError
from treadle.server.service.execution import Executor
from treadle.server.service.limits import Limits
from treadle.server.service.listing import Listing
from treadle.server.service.log import logger
from treadle.server.service.requests import RunRequest, ThreadCreate, validated
from treadle.server.service.runner import Runner
from treadle.server.service.search import Indexer
from treadle.server.service.tables.assistants import AssistantTable
from treadle.server.service.tables.lifetimes import Lifetime, LifetimeTable
from treadle.server.service.tables.runs import ROLLED_BACK, Run, RunTable
from treadle.server.service.tables.schema import (
    ASSISTANTS,
    DEPLOYS,
    LIFETIMES,
    PRIVACY,
    SCHEMA,
    SEARCH_ON_POSTGRES,
    SEARCH_ON_SQLITE,
)
from treadle.server.service.tables.sql import SHARED_POOL_SIZE, Database, off_loop
from treadle.server.service.tables.threads import Thread, ThreadTable
from treadle.server.service.threads import Threads

_PURGE_SECONDS = 2
_SWEEP_SECONDS = 60
_SUPERSEDING = {"interrupt": "interrupted by a later run", "rollback": ROLLED_BACK}


class Service:
    def __init__(
        self, catalog: Catalog, db: str | PathLike[str], limits: Limits, runner: Callable[[Executor], Runner]
    ) -> None:
        self.catalog = catalog
        self.limits = limits
        self._database = Database(db, SCHEMA, SHARED_POOL_SIZE) if catalog.shared else Database(db, SCHEMA)
        search = SEARCH_ON_SQLITE if self._database.is_sqlite else SEARCH_ON_POSTGRES
        self._database.install(PRIVACY, ASSISTANTS, LIFETIMES, DEPLOYS, search)
        self.assistants = AssistantTable(self._database, limits.assistants)
        self.lifetimes = LifetimeTable(self._database)
        self.threads = Threads(ThreadTable(self._database), catalog)
        self.listing = Listing(self.threads, catalog, self.turn)
        self.indexer = Indexer(self.threads, self.turn)
        self.runs = RunTable(self._database, limits)
        self.executor = Executor(catalog, self.threads, self.runs, limits)
        self.runner = runner(self.executor)
        self._starting: asyncio.Task[None] | None = None
        self._tidying: asyncio.Task[None] | None = None
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._news: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self.is_stopping = False

    async def start(self) -> None:
        """Start once for an event loop. Every request calls this, as a mount has no lifespan."""
        task = self._starting
        failed = task is not None and task.done() and (task.cancelled() or task.exception())
        if task is None or failed or task.get_loop() is not asyncio.get_running_loop():
            task = self._starting = asyncio.create_task(self._start())
        await asyncio.shield(task)

    async def _start(self) -> None:
        self.is_stopping = False
        await off_loop(self._clean_up_after_earlier_versions)
        await off_loop(self._sweep)
        await self.runner.start()
        self._tidying = asyncio.create_task(self._keep_tidy(), context=Context())

    async def stop(self) -> None:
        """Leave unfinished runs for a later process, and drop their readers."""
        self.is_stopping = True
        for news in list(self._news.values()):
            news.set()
        if self._tidying and self._tidying.get_loop() is asyncio.get_running_loop():
            self._tidying.cancel()
        await self.runner.stop()

    async def close(self) -> None:
        await self.stop()
        await off_loop(self._database.close)
        await off_loop(self.catalog.close)

    async def _keep_tidy(self) -> None:
        swept_at, is_behind = monotonic(), False
        while True:
            await asyncio.sleep(0 if is_behind else _PURGE_SECONDS)
            is_behind = False
            self.executor.contexts.expire()
            try:
                if monotonic() - swept_at > _SWEEP_SECONDS:
                    swept_at = monotonic()
                    await off_loop(self._sweep)
                for lifetime in await off_loop(self.lifetimes.due):
                    await self._expire(lifetime)
                if self._database.needs_purge:
                    await off_loop(self._database.purge)
                is_behind = await self.indexer.tend(self.executor.is_idle)
            except Exception as error:
                logger.warning("Could not tidy up: %s", error, exc_info=not isinstance(error, StorageError))

    def _sweep(self) -> None:
        """Forget old stateless runs, and the requests that an earlier version beside this one has kept."""
        self.threads.sweep()
        if self.runs.erase_leftovers():
            self._database.needs_purge = True

    def _clean_up_after_earlier_versions(self) -> None:
        if self.runs.erase_leftovers():
            self.threads.hide_deleted()
            self._database.purge(rebuild=True)

    async def _expire(self, lifetime: Lifetime) -> None:
        """Delete or prune a thread if it has lain unused for its lifetime, and otherwise look again later."""
        async with self.turn(lifetime.thread_id):
            thread = await off_loop(self.threads.table.get, lifetime.thread_id)
            if thread is None or thread.created_at != lifetime.created_at:
                await off_loop(self.lifetimes.forget, lifetime)
                return
            thread = await off_loop(self.threads.refresh, thread) or thread
            ends_at, now = thread.updated_at + lifetime.seconds, time()
            is_out_of_reach = thread.graph is not None and thread.graph not in self.catalog.graphs
            if ends_at > now or thread.status == "busy" or is_out_of_reach:
                soon = now + min(lifetime.seconds, _SWEEP_SECONDS)
                await off_loop(self.lifetimes.claim, lifetime, ends_at if ends_at > now else soon)
            elif lifetime.strategy == "keep_latest":
                if await off_loop(self.lifetimes.claim, lifetime, now + lifetime.seconds):
                    await self.prune(thread)
            elif await off_loop(self.lifetimes.claim, lifetime, now + _SWEEP_SECONDS):
                await self._delete(thread)

    def news_of(self, key: str) -> asyncio.Event:
        """It is set when this server next accepts a run on the thread, or stops."""
        return self._news.setdefault(key, asyncio.Event())

    def for_graph(self, caller: Caller, request: R) -> R:
        """The request, with a saved assistant's graph and settings in place of its id. It blocks."""
        if request.assistant_id in self.catalog.graphs:
            return request
        assistant = self.assistants.find(caller, request.assistant_id)
        return request if assistant is None else applied(assistant, request)

    def turn(self, key: str) -> asyncio.Lock:
        """Held while a thread's queue is changed, so that the runner's order is the table's."""
        return self._locks.setdefault(key, asyncio.Lock())

    async def admit(
        self, thread_id: str | None, caller: Caller, request: RunRequest, run_id: str, seen: str | None = None
    ) -> Run:
        """Accept a run whose request has been checked, on a thread of its own if none is named."""
        key = thread_id or run_id
        if thread_id is not None and caller.owner:  # The operator's ids are keys already.
            key = (await off_loop(self._thread_for, thread_id, caller, request)).thread_id
        async with self.turn(key):
            if thread_id is None:
                run = await off_loop(self._accept_stateless, caller, request, run_id)
            else:
                run = await off_loop(self._accept, thread_id, caller, request, run_id, seen)
            await self.runner.submit(run)
            if news := self._news.pop(run.thread_id, None):
                news.set()
            if reason := _SUPERSEDING.get(request.multitask_strategy):
                queue = await off_loop(self.runs.unfinished, run.thread_id)
                ids = [queued.run_id for queued in queue]
                # Newest first, so that none of them starts because the one before it has stopped.
                for earlier in reversed(queue[: ids.index(run.run_id)] if run.run_id in ids else []):
                    await self.cancel(earlier, reason)
        return run

    def _thread_for(self, thread_id: str, caller: Caller, request: RunRequest) -> Thread:
        if request.if_not_exists == "create":
            validated(ThreadCreate, {"thread_id": thread_id})
            self.threads.create(caller, thread_id, {})
        return self.threads.find(caller, thread_id)

    def _accept(
        self, thread_id: str, caller: Caller, request: RunRequest, run_id: str, seen: str | None
    ) -> Run:
        thread = self._thread_for(thread_id, caller, request)
        self.threads.check_unchanged(thread, seen)
        request = check_against_thread(self.threads, self.catalog, caller, thread, request)
        run = self.runs.add(run_id, thread.thread_id, Caller(thread.owner, caller.grants), request)
        assistant_id = request.metadata.get("assistant_id", run.graph)
        if assistant_id != thread.own_metadata.get("assistant_id", run.graph):
            self.threads.table.add_metadata(thread.thread_id, {"assistant_id": assistant_id})
        return run

    def _accept_stateless(self, caller: Caller, request: RunRequest, run_id: str) -> Run:
        if request.command and request.command.is_answer:
            raise AnswerError("Nothing waits for this answer. Send it to the thread that asked.")
        request = Rules(caller, self.catalog.outline(request.assistant_id)).run(request)
        key, temporary = str(uuid5(UUID(run_id), "thread")), request.on_completion != "keep"
        self.threads.table.add(key, caller.owner, request.assistant_id, {}, temporary=temporary)
        try:
            return self.runs.add(run_id, key, caller, request)
        except ServiceError:
            self.threads.table.delete(key)
            raise

    async def cancel(self, run: Run, reason: str) -> None:
        if marked := await off_loop(self.runs.cancel, run, reason):
            await self.runner.cancel(marked)
            if marked.has_ended:
                if marked.cancel_reason == ROLLED_BACK:
                    await off_loop(self.runs.delete, run.run_id)
                await off_loop(self._database.purge)

    async def delete_thread(self, thread: Thread, seen: str | None = None) -> None:
        async with self.turn(thread.thread_id):
            await off_loop(self.threads.check_unchanged, thread, seen)
            await self._delete(thread)

    async def _delete(self, thread: Thread) -> None:
        queue = await off_loop(self.runs.unfinished, thread.thread_id)
        for run in reversed(queue):
            await self.cancel(run, "its thread was deleted")
        for run in queue:
            await self.wait(run)
        self.executor.contexts.drop(thread.thread_id)
        saver = await off_loop(self.threads.saver, thread)
        await saver.adelete_thread(thread.thread_id)
        await off_loop(self.threads.table.delete, thread.thread_id)
        await off_loop(self._database.purge)

    async def prune(self, thread: Thread) -> None:
        """Drop all of a thread's checkpoints but the latest."""
        saver = await off_loop(self.threads.saver, thread)
        await saver.aprune(thread.thread_id, keep_last=1)

    async def wait(self, run: Run) -> None:
        async for _ in self.runner.follow(run, 0):
            pass
