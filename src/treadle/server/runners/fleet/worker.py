"""A process that executes queued runs, and takes over those of workers that have gone silent."""

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from datetime import datetime
from functools import partial
from threading import Event, Thread
from time import monotonic
from typing import Any, TypeVar
from uuid import NAMESPACE_URL, uuid5

from treadle import flows
from treadle.errors import ConfigError, StorageError, TreadleError
from treadle.server.runners.fleet import signals, streams
from treadle.server.runners.fleet.attempts import Attempts
from treadle.server.runners.fleet.heartbeat import BEAT_SECONDS, Census, Heartbeat
from treadle.server.runners.fleet.queue import DUE, RUN, TICK
from treadle.server.runners.fleet.relay import OFF
from treadle.server.runners.fleet.runner import FleetRunner
from treadle.server.runners.fleet.tables import patiently
from treadle.server.runners.fleet.writers import Courier
from treadle.server.service.catalog import Catalog, Graphs, Models
from treadle.server.service.limits import Limits
from treadle.server.service.log import logger
from treadle.server.service.service import Service
from treadle.server.service.tables.sql import off_loop

T = TypeVar("T")

_TIDY_SECONDS = 15


class _LetGo(BaseException):
    """Leaves a workflow that is now another worker's. DBOS would record a result or an Exception."""


class Worker:
    """`models` gives names that servers allow a meaning of their own. Any other name is used as it is."""

    def __init__(
        self, graphs: Graphs, db: str, *, concurrency: int, limits: Limits, models: Models = ()
    ) -> None:
        if concurrency < 1:
            raise ConfigError(f"concurrency must be at least 1, not {concurrency}.")
        self._url = db
        catalog = Catalog(graphs, db, models, shared=True, any_model=True)
        self.id = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(8).hex()}"
        self._service = Service(catalog, db, limits, partial(FleetRunner, db, relay=OFF))
        runner = self._service.runner
        assert isinstance(runner, FleetRunner)
        self._queue, self._crons, self._adopt = runner.queue, runner.crons, runner.adopt
        self._second_look: asyncio.TimerHandle | None = None
        self._database = self._service.runs.database
        courier = Courier(self._database)
        self._links, self._server_came = courier.links, asyncio.Event()
        self._attempts = Attempts(self._service.executor, self._queue, courier, self.id, concurrency)
        self._heartbeat = Heartbeat(db, self._queue.schema, self.id, concurrency)
        self._census = Census(concurrency, False, [])
        self._stopping, self._hurrying, self._leaving = asyncio.Event(), asyncio.Event(), Event()

    def stop(self) -> None:
        """Let steps finish, and hand their runs on. A second call does not wait. Call it on the loop."""
        (self._hurrying if self._stopping.is_set() else self._stopping).set()

    async def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Work until `stop` is called."""
        self._census = await off_loop(self._heartbeat.beat)
        # On a thread of its own, so that a node which blocks the loop does not look like a dead worker.
        beating = Thread(target=self._beat, name="treadle-worker-heartbeat", daemon=True)
        beating.start()
        await off_loop(self._queue.configure, self._census.concurrency)
        await self._links.refresh()
        handlers: dict[str, Callable[[str], object]] = {
            signals.WORK: self._hear_of_work,
            signals.CANCEL: self._attempts.cancel,
            signals.SERVERS: lambda _: self._server_came.set(),
        }
        receiver = signals.Receiver(self._url, handlers)
        self._queue.consume(self.id, self._workflows())
        duties = [
            asyncio.create_task(_regularly(self._attempts.review, BEAT_SECONDS)),
            asyncio.create_task(_regularly(partial(_at_length, self._take_over), BEAT_SECONDS / 2)),
            asyncio.create_task(self._keep_house()),
            asyncio.create_task(_regularly(self._look_for_servers, 0.05)),
        ]
        try:
            on_ready()
            await self._stopping.wait()
        finally:
            self._stopping.set()
            patience = self._service.limits.drain_seconds
            closing = asyncio.create_task(_at_length(self._queue.stop_consuming, patience))
            await self._attempts.drain(self._hurrying)
            await asyncio.wait([closing], timeout=3)
            for task in (*duties, closing):
                task.cancel()
            receiver.close()
            await self._links.close()
            self._leaving.set()
            await _at_length(beating.join, 1)
            with suppress(StorageError):
                await _at_length(self._heartbeat.leave)
            await self._service.close()

    def _workflows(self) -> dict[str, Callable[..., Any]]:
        async def run(run_id: str) -> None:
            if task := asyncio.current_task():  # Only when it is done has DBOS freed the place.
                task.add_done_callback(lambda _: self._queue.wake())
            if not await self._attempts.see_through(run_id):
                raise _LetGo

        async def due(run_id: str) -> None:
            await patiently(off_loop, self._service.runs.release, run_id)

        async def tick(moment: datetime, cron_id: str) -> None:
            await asyncio.create_task(patiently(self._start_cron_run, moment, cron_id), context=Context())

        return {RUN: run, DUE: due, TICK: tick}

    async def _start_cron_run(self, moment: datetime, cron_id: str) -> None:
        cron = await off_loop(self._crons.get, cron_id)
        if cron is None or not cron.is_on_at(moment):
            await off_loop(self._crons.tidy, cron_id)
            return
        request = cron.request.to_run()
        request.metadata = {**request.metadata, "cron_id": cron_id}
        # A tick that is repeated after a crash then finds its run there already.
        run_id = str(uuid5(NAMESPACE_URL, f"{cron_id}/{moment.timestamp()}"))
        try:
            if await off_loop(self._service.runs.get, run_id) is None:
                thread_id = cron.thread_id and cron.author.id_of(cron.thread_id)
                request = await off_loop(self._service.for_graph, cron.author, request)
                await self._service.admit(thread_id, cron.author, request, run_id)
        except StorageError:
            raise
        except TreadleError as refusal:
            logger.warning("Cron %s skips its run of %s: %s", cron_id, moment, refusal)

    def _hear_of_work(self, _: str) -> None:
        self._look_for_work()
        if self._second_look:
            self._second_look.cancel()
        loop = asyncio.get_running_loop()
        self._second_look = loop.call_later(2 * signals.WORK_SECONDS, self._look_for_work)

    def _look_for_work(self) -> None:
        if not self._attempts.is_full:
            self._queue.wake()

    async def _look_for_servers(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(BEAT_SECONDS):
                await self._server_came.wait()
        self._server_came.clear()
        await self._links.refresh()

    def _beat(self) -> None:
        while not self._leaving.wait(BEAT_SECONDS):
            try:
                self._census = self._heartbeat.beat()
            except StorageError as error:
                logger.warning("%s", error)

    def _take_over(self) -> None:
        lost = self._census.lost
        if lost and not self._stopping.is_set():
            workers = lost.copy()
            lost.clear()  # What a census says is acted on once.
            if count := self._queue.take_from(workers):
                logger.warning("Took %d run(s) from silent workers: %s.", count, ", ".join(workers))
                self._queue.wake()

    async def _keep_house(self) -> None:
        concurrency, next_tidy = self._census.concurrency, monotonic()

        def chores() -> None:
            nonlocal concurrency, next_tidy
            # DBOS has one figure for all the workers of a queue.
            if concurrency != (least := self._census.concurrency):
                self._queue.configure(least)
                concurrency = least
            if self._census.leads and monotonic() >= next_tidy and not self._queue.sweep():
                next_tidy = monotonic() + min(_TIDY_SECONDS, self._service.limits.replay_seconds)
                streams.expire(self._database, self._service.limits.replay_seconds)
                self._heartbeat.forget_the_dead()
                self._adopt()

        await _regularly(partial(_at_length, chores), BEAT_SECONDS)


async def _regularly(duty: Callable[[], Coroutine[Any, Any, object]], seconds: float) -> None:
    while True:
        try:
            await duty()
        except Exception as error:
            logger.warning("%s", error, exc_info=not isinstance(error, StorageError))
        await asyncio.sleep(seconds)


async def _at_length(function: Callable[..., T], *args: Any) -> T:
    """Make a call that may block for long, on a thread that runs do not need and exit does not wait for."""

    def flow() -> flows.Flow[T]:
        result: T = yield flows.Call(function, *args)
        return result

    return await flows.arun(flow())
