"""One caller's runs."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import replace
from time import monotonic, time
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

import orjson

from treadle.errors import ConfigError, StorageError
from treadle.graph import INTERRUPT, CompiledGraph, Event, Interrupt, Steered
from treadle.server.service import wire
from treadle.server.service.access.assistants import AssistantAccess
from treadle.server.service.access.graphs import GraphAccess
from treadle.server.service.admission import check_request
from treadle.server.service.callers import Caller
from treadle.server.service.end_users import Rules
from treadle.server.service.errors import ConflictError, InvalidRequestError, NotFoundError, StoppingError
from treadle.server.service.events import Chunk, Ended, Failure, Gap, Result
from treadle.server.service.forgeries import as_hearsay
from treadle.server.service.parts import EVENTS, Part, audience_of, event_in
from treadle.server.service.requests import RunRequest, validated
from treadle.server.service.service import Service
from treadle.server.service.tables.runs import ROLLED_BACK, Run, RunStatus, without_secrets
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.tables.threads import Thread
from treadle.server.service.views import View, shown_error

_POLL_SECONDS = {True: 0.5, False: 2.0}
"""By whether the server is one of a fleet."""
_START_SECONDS = 10
"""How long a steered message waits for the first run of its thread to begin."""
_DELETED = Failure("NotFound", "The run was rolled back, or deleted.")
_PRUNED = Failure(
    "NotFound", "The run's last checkpoint was pruned, or cannot be read. Ask for the thread's state."
)


class RunAccess:
    """`session.runs`: the caller's runs.

    A method that takes a `Run` takes one that `start`, `chat`, `get` or `of_thread` gave this caller.

    Whatever waits for a run raises StoppingError if the server stops first.
    """

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._caller = caller

    async def start(
        self, thread_id: str | None, request: RunRequest, *, key: str | None = None, seen: str | None = None
    ) -> Run:
        """Accept a run, which goes on whether or not anyone follows it. With no thread it is stateless.

        `by_key` finds it by its `key`, on any server of a fleet. A key stays with its first run.
        With `seen`, which `threads.version` gave, it is refused if the thread has changed since.
        """
        request = await off_loop(self._checked, thread_id, request)
        if key is None:
            return await self._admit(thread_id, request, str(uuid4()), seen)
        async with self._service.turn(f"/{self._id_for(key)}"):  # No thread's id holds a slash.
            run_id = str(uuid4()) if await self.by_key(key) else self._id_for(key)
            return await self._admit(thread_id, request, run_id, seen)

    async def by_key(self, key: str) -> Run | None:
        """The run that the caller started with this `key`, if there is one."""
        run = await off_loop(self._service.runs.get, self._id_for(key))
        return run and self._shown(run)

    async def latest_labelled(self, label: str, seconds: float) -> Run | None:
        """The caller's newest run that has this value in its metadata, and has changed so recently."""
        run = await off_loop(self._service.runs.latest_labelled, self._caller.owner, label, time() - seconds)
        return run and self._shown(run)

    def _id_for(self, key: str) -> str:
        return str(uuid5(NAMESPACE_OID, ascii((self._caller.owner, key))))

    async def _admit(self, thread_id: str | None, request: RunRequest, run_id: str, seen: str | None) -> Run:
        # A run that reaches the table must reach the runner too, even if its request is cancelled.
        admitting = self._service.admit(thread_id, self._caller, request, run_id, seen)
        return self._shown(await asyncio.shield(admitting))

    async def check(self, thread_id: str | None, request: RunRequest) -> None:
        """Raise what `start` would raise whatever the thread holds, and store nothing."""
        request = await off_loop(self._checked, thread_id, request.model_copy(deep=True))
        if thread_id is None:
            Rules(self._caller, self._service.catalog.outline(request.assistant_id)).run(request)

    def _checked(self, thread_id: str | None, request: RunRequest) -> RunRequest:
        request = self._service.for_graph(self._caller, request)
        check_request(self._service.catalog, self._service.limits, request, thread_id)
        return request

    async def chat(
        self, graph: str, messages: list[Any], thread_id: str | None = None, **options: Any
    ) -> Run:
        """Start a run on some messages, for `events` to follow. A thread that is named is made if need be."""
        assistant = await AssistantAccess(self._service, self._caller).get(graph)
        GraphAccess(self._service.catalog, self._caller).check_chats(assistant.saved.graph_id)
        if thread_id is None and not self._caller.may("write"):
            messages = as_hearsay(messages)
        request = {"assistant_id": graph, "input": {"messages": messages}, "stream_mode": EVENTS}
        return await self.start(
            thread_id, validated(RunRequest, {**request, "if_not_exists": "create", **options})
        )

    async def steer(self, thread_id: str, text: str) -> Steered:
        """Send a person's message into the thread's run. If none is under way, it waits for the next."""
        service, deadline = self._service, monotonic() + _START_SECONDS
        while True:
            thread = await off_loop(service.threads.find, self._caller, thread_id)
            is_due = any(
                is_open for _, is_open in await off_loop(service.runs.line, thread.thread_id, thread.owner)
            )
            if await off_loop(service.threads.info, thread):
                break
            if not is_due or monotonic() > deadline:
                raise ConflictError(
                    f"No run has begun on thread {thread_id!r:.80}. Send this as a run's input."
                )
            await asyncio.sleep(0.05)
        graph = await off_loop(self._graph_of, thread)
        writable = service.threads.outline(thread).writable
        if writable is not None and "messages" not in writable:
            self._caller.require("write", "add messages to this graph")
        return await graph.asteer({"configurable": {"thread_id": thread.thread_id}}, text)

    async def waiting_steers(self, thread_id: str) -> list[Steered]:
        """The messages from `steer` that no run has taken yet."""
        threads = self._service.threads
        thread = await off_loop(threads.find, self._caller, thread_id)
        if not await off_loop(threads.info, thread):
            return []
        readable = threads.outline(thread).readable
        if readable is not None and "messages" not in readable:
            self._caller.require("read", "read this graph's messages")
        graph = await off_loop(self._graph_of, thread)
        return await graph.awaiting_steers({"configurable": {"thread_id": thread.thread_id}})

    def _graph_of(self, thread: Thread) -> CompiledGraph:
        threads = self._service.threads
        if (name := threads.graph_name(thread)) is None:
            raise ConflictError("The thread's graph is not served here, so it cannot be steered.")
        return self._service.catalog.graph(name).with_storage(threads.saver(thread))

    async def get(self, thread_id: str | None, run_id: str) -> Run:
        """A run as it stands now. With no thread's id, it may be of any of the caller's threads."""

        def find() -> Run:
            if thread_id is None:
                run = self._service.runs.get(run_id)
                if run is None or not self._caller.owns(run.owner):
                    raise NotFoundError(f"There is no run {run_id!r:.80}.")
                return self._shown(run)
            thread = self._service.threads.find(self._caller, thread_id, temporary=True)
            run = self._service.runs.get(run_id)
            if run is None or run.thread_id != thread.thread_id:
                raise NotFoundError(f"Thread {thread_id!r:.80} has no run {run_id!r:.80}.")
            return self._shown(run)

        return await off_loop(find)

    async def of_thread(
        self, thread_id: str, status: RunStatus | None = None, limit: int = 10, offset: int = 0
    ) -> list[Run]:
        """One page of a thread's runs, newest first."""
        thread = await off_loop(self._service.threads.find, self._caller, thread_id)
        runs = await off_loop(self._service.runs.of_thread, thread.thread_id, status, limit, offset)
        return [*map(self._shown, runs)]

    async def queued_inputs(self, thread_id: str) -> list[Any]:
        """The input of each of a thread's runs that has yet to begin, as far as the caller may see it."""

        def read() -> list[Any]:
            thread = self._service.threads.find(self._caller, thread_id)
            view = View(self._caller, self._service.threads.outline(thread))
            runs = self._service.runs.unfinished(thread.thread_id)
            return [view.values(run.request.input) for run in runs if not run.epoch]

        return await off_loop(read)

    async def unfinished(self) -> list[Run]:
        """The pending and running runs of all the caller's threads, oldest first."""
        return [*map(self._shown, await off_loop(self._service.runs.unfinished_of, self._caller))]

    async def watch(self, thread_id: str, *, since: str = "") -> AsyncIterator[Run | None]:
        """A thread's runs as they come, from the one named `since`, or under way, or latest.

        None comes every few quiet seconds. It ends when the thread is deleted.
        """
        thread = await off_loop(self._service.threads.find, self._caller, thread_id)
        line = await off_loop(self._service.runs.line, thread.thread_id, thread.owner)
        places = (
            place for place, (run_id, is_unfinished) in enumerate(line) if is_unfinished or run_id == since
        )
        return self._watch(thread, {run_id for run_id, _ in line[max(places, default=0) + 1 :]})

    async def _watch(self, thread: Thread, seen: set[str]) -> AsyncIterator[Run | None]:
        service, key = self._service, thread.thread_id
        while not service.is_stopping:
            news = service.news_of(key)
            ids = [run_id for run_id, _ in await off_loop(service.runs.line, key, thread.owner)]
            fresh = ids[: next((place for place, run_id in enumerate(ids) if run_id in seen), len(ids))]
            seen = set(ids)
            for run_id in reversed(fresh):
                if run := await off_loop(service.runs.get, run_id):
                    yield self._shown(run)
            if not ids and await off_loop(service.threads.table.get, key) is None:
                return
            if not fresh:
                yield None
                with suppress(TimeoutError):  # Runs that another server accepts bring no news here.
                    await asyncio.wait_for(news.wait(), _POLL_SECONDS[service.catalog.shared])
        raise StoppingError("The server is stopping. Connect again.")

    async def is_paused(self, run: Run) -> bool:
        """Whether a run has ended by pausing its thread."""
        found = await off_loop(self._service.runs.get, run.run_id)
        return found is not None and bool(found.ending.get("paused"))

    async def roll_back(self, run: Run, *, wait: bool = False) -> None:
        """Cancel a run, and remove it with all that it wrote. One that has ended stays as it is."""
        await self.cancel(run, ROLLED_BACK, wait=wait)

    async def cancel(self, run: Run, reason: str = "cancelled by a client", *, wait: bool = False) -> None:
        """Stop a run, and keep the steps that it has stored. With `wait`, return once it has stopped."""
        await self._service.cancel(run, reason)
        if wait:
            await self._service.wait(run)

    async def delete(self, run: Run) -> None:
        """Remove the record of a run that has ended. What it wrote to its thread stays."""
        if not run.has_ended:
            raise ConflictError("The run has not ended. Cancel it first.")
        await off_loop(self._service.runs.delete, run.run_id)

    def stream(
        self, run: Run, *, after: int = 0, modes: Collection[str] = ()
    ) -> AsyncIterator[list[Chunk | Gap | Ended]]:
        """Batches of the run's chunks after an id, by default in all the modes that it was started with.

        An empty batch comes every few quiet seconds, for a protocol to keep its connection alive with.
        """
        self._check_modes(run, modes)
        return self._chunks(run, after, modes or run.request.stream_mode)

    def events(self, run: Run, *modes: str) -> AsyncIterator[list[Event | Chunk | Gap | Ended]]:
        """Like `stream`, with the events of `graph.events()`, and among them the chunks of any `modes`.

        The state in them has been through JSON.
        """
        self._check_modes(run, [EVENTS, *modes])
        return self._events(run, modes)

    async def pulses(self, run: Run) -> AsyncIterator[None]:
        """Yields every few quiet seconds, until the run has ended."""
        async for batch in self._service.runner.follow(run, 0):
            if not batch:
                yield None

    async def result(self, run: Run) -> Result:
        """Wait until the run has ended, and say how."""
        found = await off_loop(self._service.runs.get, run.run_id)
        if found and not found.has_ended:
            await self._service.wait(run)
            found = await self._ended(run)
        return await off_loop(self._result, found)

    def _check_modes(self, run: Run, modes: Collection[str]) -> None:
        if missing := set(modes).difference(run.request.stream_mode):
            raise InvalidRequestError(
                f"The run streams {run.request.stream_mode}, not {min(missing)!r:.40}. "
                "Ask for it at the start."
            )

    async def _parts(self, run: Run, after: int, modes: Collection[str]) -> AsyncIterator[list[Part]]:
        wanted = {"", *(audience_of(self._caller, run) + mode for mode in modes)}
        async for batch in self._service.runner.follow(run, after):
            yield [part for part in batch if part.mode in wanted]

    async def _chunks(
        self, run: Run, after: int, modes: Collection[str]
    ) -> AsyncIterator[list[Chunk | Gap | Ended]]:
        ends_in_gap = False
        async for batch in self._parts(run, after, modes):
            ends_in_gap = not batch[-1].mode if batch else ends_in_gap
            yield [_chunk(part) if part.mode else _gap(part) for part in batch]
        found = await self._ended(run)
        ended = self._last_item(found)
        if ends_in_gap and "values" in modes and not ended.failure:
            result = await off_loop(self._result, found)
            if not result.failure:
                yield [Chunk("values", (), await off_loop(wire.dumps, result.output))]
        yield [ended]

    async def _events(
        self, run: Run, modes: Collection[str]
    ) -> AsyncIterator[list[Event | Chunk | Gap | Ended]]:
        async for batch in self._parts(run, 0, [EVENTS, *modes]):
            yield [item for item in map(_event, batch) if item]
        yield [self._last_item(await self._ended(run))]

    async def _ended(self, run: Run) -> Run | None:
        """The run as it is recorded once its runner has no more to tell, or None if it was deleted."""
        found = await off_loop(self._service.runs.get, run.run_id)
        if found is not None and not found.has_ended:
            raise StoppingError("The server is stopping. The run goes on when it is back.")
        return found

    def _last_item(self, run: Run | None) -> Ended:
        if run is None:
            return Ended("interrupted", _DELETED)
        error = self._error(run)
        return Ended(run.status, Failure(error["error"], error["message"]) if error else None)

    def _result(self, run: Run | None) -> Result:
        ended = self._last_item(run)
        if run is None or ended.failure:
            return Result(ended.status, None, failure=ended.failure)
        try:
            output = self._output(run)
        except (ConfigError, StorageError):
            return Result(run.status, None, failure=_PRUNED)
        questions = tuple(Interrupt(**question) for question in run.ending.get("interrupts", ()))
        if questions:
            output = {**(output if isinstance(output, dict) else {}), INTERRUPT: list(questions)}
        return Result(run.status, output, questions, paused=bool(run.ending.get("paused")))

    def _output(self, run: Run) -> Any:
        threads = self._service.threads
        thread = threads.table.get(run.thread_id)
        if thread is None:
            return {}
        thread = replace(thread, graph=run.graph)
        if "output" in run.ending:
            output = run.ending["output"]
        else:
            output = threads.reader(thread).output({"checkpoint_id": run.ending.get("checkpoint_id", "")})
        return View(self._caller, threads.outline(thread)).values(output)

    def _error(self, run: Run) -> dict[str, str] | None:
        error: dict[str, str] | None = run.ending.get("error")
        return error if error is None or self._caller.may("read") else shown_error(error, run.run_id)

    def _shown(self, run: Run) -> Run:
        ending = {"error": error} if (error := self._error(run)) else {}
        thread_id = self._caller.id_of(run.thread_id)
        return replace(run, thread_id=thread_id, ending=ending, request=without_secrets(run.request))


def _event(part: Part) -> Event | Chunk | Gap | None:
    if not part.mode:
        return _gap(part)
    return event_in(part) if part.event == EVENTS else _chunk(part)


def _chunk(part: Part) -> Chunk:
    name, *namespace = part.event.split("|")
    return Chunk(name, tuple(namespace), part.data, part.id)


def _gap(part: Part) -> Gap:
    return Gap(orjson.loads(part.data)["reason"], part.id)
