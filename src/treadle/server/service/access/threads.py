"""One caller's threads."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any
from uuid import uuid4

from pydantic import ValidationError

from treadle import flows
from treadle.errors import AnswerError, ConfigError, InvalidUpdateError, StorageError, ThreadBusyError
from treadle.graph import CompiledGraph, Config, StateSnapshot
from treadle.server.service import inspection, timeline, wire
from treadle.server.service.branches import Branches
from treadle.server.service.callers import NOBODY, Caller
from treadle.server.service.confinement import confined
from treadle.server.service.conversation import messages_in
from treadle.server.service.end_users import Rules
from treadle.server.service.errors import ConflictError, InvalidRequestError, NotFoundError
from treadle.server.service.forgeries import unanswered
from treadle.server.service.log import report
from treadle.server.service.requests import (
    HistoryQuery,
    StateQuery,
    StateUpdate,
    ThreadCreate,
    ThreadPatch,
    ThreadSearch,
    Ttl,
    contains,
    describe,
    validated,
)
from treadle.server.service.service import Service
from treadle.server.service.sizes import check_update
from treadle.server.service.tables.runs import thread_is_busy
from treadle.server.service.tables.sql import each_off_loop, off_loop
from treadle.server.service.tables.threads import Thread
from treadle.server.service.views import View
from treadle.storage.log.copies import fork_thread

_PAGE = 200


class ThreadAccess:
    """`session.threads`: the caller's threads.

    A method that takes a thread's id raises NotFoundError unless the caller has such a thread.
    """

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._threads = service.threads
        self._caller = caller

    async def create(self, request: ThreadCreate | None = None) -> str:
        """Make a thread, and give its id."""
        request = request or ThreadCreate()
        thread_id, is_chosen = request.thread_id or str(uuid4()), request.thread_id is not None
        is_new = await off_loop(self._threads.create, self._caller, thread_id, request.metadata, is_chosen)
        if not is_new and request.if_exists == "raise":
            raise ConflictError(f"The thread id {thread_id!r} is taken. Choose another, or leave it out.")
        if is_new and request.ttl:
            await self.set_ttl(thread_id, request.ttl)
        return thread_id

    async def copy(self, thread_id: str) -> str:
        """Make a thread with the same owner, metadata, ttl, history and open questions. Gives its id."""
        thread, new_id = await self._find(thread_id), str(uuid4())
        saver = await off_loop(self._threads.saver, thread)
        has_history = (await off_loop(lambda: self._threads.reader(thread).state())).created_at
        # The row comes first, or a listing could take the new log for one of the operator's.
        await off_loop(self._threads.table.add, new_id, thread.owner, thread.graph, thread.own_metadata)
        try:
            if has_history:
                await flows.arun(fork_thread(saver, thread.thread_id, new_id))
        except Exception:
            await off_loop(self._threads.table.delete, new_id)
            raise
        if ttl := await off_loop(self._service.lifetimes.of, thread):
            await self.set_ttl(new_id, ttl)
        return new_id

    async def assistant_id(self, thread_id: str) -> str | None:
        """The assistant that last ran on it, or its graph if that assistant is gone."""
        thread = await self._find(thread_id)
        saved = thread.own_metadata.get("assistant_id")
        if isinstance(saved, str) and saved.isprintable():
            assistant = await off_loop(self._service.assistants.find, self._caller, saved)
            if assistant and assistant.saved.graph_id == thread.graph:
                return saved
        return await off_loop(self._threads.graph_name, thread)

    async def graph_name(self, thread_id: str) -> str | None:
        """The name under which its graph is served, if it is."""
        return await off_loop(self._threads.graph_name, await self._find(thread_id))

    async def set_ttl(self, thread_id: str, ttl: Ttl) -> None:
        """Say how long the thread may go unused, and what becomes of it then."""
        await off_loop(self._service.lifetimes.set, await self._find(thread_id), ttl)

    async def ttl(self, thread_id: str) -> Ttl | None:
        """What `set_ttl` was given, if anything."""
        return await off_loop(self._service.lifetimes.of, await self._find(thread_id))

    async def prune(self, thread_id: str) -> None:
        """Drop all of its checkpoints but the latest."""
        thread = await self._find(thread_id)
        if thread.has_runs:
            raise thread_is_busy(thread_id)
        await self._service.prune(thread)

    async def get(self, thread_id: str) -> Thread:
        """The thread, with its present state."""
        return await off_loop(lambda: self._shown(self._threads.current(self._caller, thread_id), True))

    async def search(self, search: ThreadSearch | None = None, *, text: str = "") -> list[Thread]:
        """One page of the threads that match.

        `text` is looked for in their ids and conversations. The previews then quote a match.
        """
        search = search or ThreadSearch()
        await self._service.listing.catch_up()
        if text:
            await self._service.indexer.before_a_search(self._caller.owner)
        if search.values:
            page = islice(self._with_values(search, text), search.offset, search.offset + search.limit)
            return await off_loop(list, page)
        found = await off_loop(self._threads.search, self._caller, search, text)
        if text:
            keys = [thread.thread_id for thread in found]
            quotes = await off_loop(self._threads.table.passages.excerpts, keys, text)
            found = [replace(each, preview=quotes.get(each.thread_id, each.preview)) for each in found]
        return await off_loop(lambda: [self._shown(thread, False) for thread in found])

    async def unindexed(self) -> int:
        """How many threads a search for text can find only by their titles and previews, for now."""
        return await off_loop(self._threads.table.count_unindexed, self._caller.owner)

    async def summary(self, thread_id: str) -> Thread:
        """The thread as a search gives it. While it has runs, its title and preview may be behind."""
        thread = await self._find(thread_id)
        if not thread.has_runs:
            thread = await off_loop(self._threads.current, self._caller, thread_id)
        return self._shown(thread, False)

    async def version(self, thread_id: str) -> str:
        """A text that changes with every write. A method that takes it as `seen` refuses once it has."""
        return await off_loop(self._threads.version, await self._find(thread_id))

    async def with_states(self, threads: Iterable[Thread]) -> AsyncIterator[Thread]:
        """Threads that `search` gave, each with its state. Together, those may not fit in memory."""
        for thread in threads:
            with suppress(NotFoundError):
                yield await self.get(thread.thread_id)

    async def count(self, search: ThreadSearch) -> int:
        """How many threads match, on all pages."""
        await self._service.listing.catch_up()
        if search.values:
            return await off_loop(sum, (1 for _ in self._with_values(search, "")))
        return await off_loop(self._threads.count, self._caller, search)

    def _with_values(self, search: ThreadSearch, text: str) -> Iterator[Thread]:
        """States have no index, so each is read. Only the keys that the caller may see can match."""
        for offset in range(0, self._threads.count(self._caller, search), _PAGE):
            page = search.model_copy(update={"offset": offset, "limit": _PAGE})
            for found in self._threads.search(self._caller, page, text):
                thread = self._shown(found, True)
                values = wire.fields_of(thread.state.values if thread.state else None) or {}
                named = {key: values[key] for key in search.values if key in values}
                if contains(wire.plain(named), search.values):
                    yield replace(thread, state=None)

    async def add_metadata(self, thread_id: str, metadata: dict[str, Any]) -> None:
        """Set these keys of the thread's metadata, and keep the others."""
        thread = await self._find(thread_id)
        validated(ThreadPatch, {"metadata": thread.own_metadata | metadata})
        await off_loop(self._threads.table.add_metadata, thread.thread_id, metadata)

    async def delete(self, thread_id: str, *, seen: str | None = None) -> None:
        """Cancel its runs, wait until they have stopped, and remove all that is stored of it."""
        await self._service.delete_thread(await self._find(thread_id), seen)

    async def state(self, thread_id: str, query: StateQuery | None = None) -> StateSnapshot:
        """The present state, or that of the checkpoint that the query names."""
        asked = query or StateQuery()

        def read() -> StateSnapshot:
            thread = self._threads.find(self._caller, thread_id)
            state = self._threads.reader(thread).state(asked.address, subgraphs=asked.subgraphs)
            return self._view(thread, is_present=not asked.address.get("checkpoint_id")).state(state)

        return await off_loop(read)

    async def open_calls(self, thread_id: str, query: StateQuery) -> set[str]:
        """The ids of the calls that new input would leave with no result. A tool node closes its own."""

        def read() -> set[str]:
            thread = self._threads.find(self._caller, thread_id)
            outline, state = self._threads.outline(thread), self._threads.reader(thread).state(query.address)
            closers = {*outline.tool_nodes, *outline.inner}
            last = self._service.runs.of_thread(thread.thread_id, None, 1, 0)
            is_at_gate = not state.interrupts and all(run.status == "success" for run in last)
            if thread.has_runs or not (is_at_gate or closers.isdisjoint(state.next)):
                return set()
            return {
                call_id for _, call_id in unanswered(messages_in(self._view(thread).values(state.values)))
            }

        return await off_loop(read)

    async def history(
        self, thread_id: str, query: HistoryQuery | None = None
    ) -> AsyncIterator[StateSnapshot]:
        """Its states, newest first, each read when it is asked for. Each is whole, so keep few."""
        asked = query or HistoryQuery()

        def read() -> Iterator[StateSnapshot]:
            thread = self._threads.find(self._caller, thread_id)
            reader = self._threads.reader(thread)
            states = reader.history(asked.address, before=asked.before.checkpoint_id, filter=asked.metadata)
            yield from map(self._view(thread).state, islice(states, asked.limit))

        async for state in each_off_loop(read()):
            yield state

    async def inspect(
        self, thread_id: str, checkpoint_id: str = "", tip: str = "", limit: int = 100
    ) -> inspection.Inspection:
        """The thread at a checkpoint of the branch that ends at `tip`, with the last `limit` steps."""

        def read() -> inspection.Inspection:
            thread = self._threads.find(self._caller, thread_id)
            view = self._view(thread, is_present=not checkpoint_id)
            return inspection.inspect(self._threads.reader(thread), view, checkpoint_id, tip, limit)

        return await off_loop(read)

    async def branches(self, thread_id: str) -> Branches:
        thread = await self._find(thread_id)
        return await off_loop(lambda: Branches(self._threads.reader(thread).tree()._replace(notes={})))

    async def timeline(
        self, thread_id: str, namespace: str, task_id: str, limit: int, before: str
    ) -> list[dict[str, Any]]:
        """The steps of the present branch, or of a task's call of a subgraph, newest first."""

        def read() -> list[dict[str, Any]]:
            thread = self._threads.find(self._caller, thread_id)
            branches = Branches((reader := self._threads.reader(thread)).tree())
            present = branches.lineage(branches.tips[-1] if branches.tips else None)
            found = branches.of_call(namespace, task_id) if namespace else present
            ids = [each.id for each in found if branches.has_a_row(each)]
            page = ids[ids.index(before) + 1 :] if before in ids else ids
            return timeline.rows(reader, self._view(thread), branches, page[:limit])

        return await off_loop(read)

    async def update_state(self, thread_id: str, edit: StateUpdate) -> Config:
        """Edit the state, and give the new checkpoint's config. It is refused while the thread has runs."""
        thread = await self._find(thread_id)
        async with self._service.turn(thread.thread_id):
            thread = await off_loop(self._threads.again, self._caller, thread)
            if thread.has_runs:
                raise thread_is_busy(thread_id)
            name = await off_loop(self._graph_to_edit, thread)
            edit = await off_loop(self._allowed, thread, name, edit)
            graph = self._service.catalog.graph_for(name, thread.owner)
            graph = graph.with_settings(
                middleware=(
                    *self._service.catalog.middleware(name),
                    *confined(thread.owner, thread.thread_id),
                )
            )
            stored = await self._apply(graph, thread, edit)
            await off_loop(self._threads.refresh, replace(thread, graph=name))
        config: Config = self._view(thread).config(stored)
        return config

    def _graph_to_edit(self, thread: Thread) -> str:
        graphs = self._service.catalog.graphs
        if name := self._threads.graph_name(thread) or thread.graph:
            return name
        if len(graphs) > 1:
            raise InvalidRequestError(
                "The thread has no graph yet. Run one on it, or create it with a graph_id."
            )
        return next(iter(graphs))

    def _allowed(self, thread: Thread, name: str, edit: StateUpdate) -> StateUpdate:
        outline = self._service.catalog.outline(name)
        check_update(self._service.limits, outline, edit.values)
        stored, present = self._threads.state_at(thread, edit.address), self._threads.state_at(thread, {})
        return Rules(self._caller, outline, stored, present).edit(edit)

    async def _apply(self, graph: CompiledGraph, thread: Thread, edit: StateUpdate) -> Config:
        owner = {} if thread.owner == NOBODY else {"owner": thread.owner}  # Routers run here, as in a run.
        configurable = {**edit.address, **owner, "thread_id": thread.thread_id, "on_busy": "reject"}
        try:
            return await graph.aupdate_state({"configurable": configurable}, edit.values, edit.as_node)
        except ValidationError as error:
            raise InvalidUpdateError(f"The values do not fit the state: {describe(error.errors())}") from None
        except (AnswerError, ThreadBusyError):
            raise
        except (TypeError, ValueError, LookupError) as error:  # These come from a reducer or a router.
            if self._caller.may("read") or (isinstance(error, ConfigError) and not error.__cause__):
                raise InvalidUpdateError(f"The graph refused the values: {error}") from None
            error_id = report("An edit was refused", error)
            raise InvalidUpdateError(
                f"The graph refused the values. The server's log says why, under the error id {error_id}."
            ) from None

    async def _find(self, thread_id: str) -> Thread:
        return await off_loop(self._threads.find, self._caller, thread_id)

    def _view(self, thread: Thread, is_present: bool = False) -> View:
        def error_id(state: StateSnapshot | None) -> str | None:
            since = datetime.fromisoformat(state.created_at).timestamp() if state and state.created_at else 0
            return self._service.runs.failed_since(thread.thread_id, since, last=is_present)

        return View(self._caller, self._threads.outline(thread), error_id)

    def _shown(self, thread: Thread, with_state: bool) -> Thread:
        state = None
        if with_state and thread.stamp:
            with suppress(StorageError):  # One unreadable thread must not hide the others.
                state = self._view(thread, is_present=True).state(self._threads.reader(thread).state())
        return replace(thread, thread_id=self._caller.id_of(thread.thread_id), state=state)
