"""Threads as the server knows them: its own table, kept in step with savers that others write to as well.

The table alone knows a thread's owner, metadata and runs, and a log that cannot be found proves little: its
graph may be served under another name, or with another saver, for just one deploy. So nothing here deletes a
row because its log is missing. The row is hidden, and comes back with its log. Every method blocks.
"""

from collections.abc import Callable, Mapping
from functools import cache
from time import time
from typing import Any

from treadle.errors import InvalidUpdateError, StorageError, ThreadVersionError
from treadle.graph import StateSnapshot, ThreadReader
from treadle.messages import AIMessage, BaseMessage, HumanMessage, to_message
from treadle.server.service import wire
from treadle.server.service.callers import NOBODY, OPERATOR, Caller
from treadle.server.service.catalog import Catalog
from treadle.server.service.errors import DATABASE_FAILED, ConflictError, NotFoundError
from treadle.server.service.outline import Outline, strictest
from treadle.server.service.requests import ThreadSearch
from treadle.server.service.tables.passages import one_line
from treadle.server.service.tables.sql import Statement
from treadle.server.service.tables.threads import GONE, STALE, Summary, Thread, ThreadTable
from treadle.server.service.views import View
from treadle.storage.savers import Saver, ThreadInfo

_TITLE_LENGTH, _PREVIEW_LENGTH = 80, 160
_PAGE = 256
_TEMPORARY_SECONDS = 600


class Threads:
    def __init__(self, table: ThreadTable, catalog: Catalog) -> None:
        self.table = table
        self._catalog = catalog

    def find(self, caller: Caller, thread_id: str, *, temporary: bool = False) -> Thread:
        """The thread that the caller knows by this id. Another owner's looks the same as none."""
        thread = self._row(caller, thread_id)
        if thread and thread.status == GONE:
            thread = self.refresh(thread)
        if thread is None or not caller.owns(thread.owner) or (thread.temporary and not temporary):
            raise _no_thread(thread_id)
        return thread

    def again(self, caller: Caller, thread: Thread) -> Thread:
        """A thread that was found a while ago, as it is now."""
        found = self.table.get(thread.thread_id)
        if found is None or found.owner != thread.owner:
            raise _no_thread(caller.id_of(thread.thread_id))
        return found

    def current(self, caller: Caller, thread_id: str) -> Thread:
        """Like `find`, with the summary brought up to date."""
        if thread := self.refresh(self.find(caller, thread_id)):
            return thread
        raise _no_thread(thread_id)

    def create(
        self, caller: Caller, thread_id: str, metadata: Mapping[str, Any], is_chosen: bool = True
    ) -> bool:
        """False if the caller has such a thread. `is_chosen` is false for an id that the server made up."""
        if is_chosen and (known := self._row(caller, thread_id)):
            if self.refresh(known):
                return False
            self.table.delete_if_gone(known.thread_id)
        graph = metadata.get("graph_id")
        served = isinstance(graph, str) and graph in self._catalog.graphs
        key = caller.key_of(thread_id) if is_chosen else thread_id
        return self.table.add(key, caller.owner, graph if served else None, metadata)

    def _row(self, caller: Caller, thread_id: str) -> Thread | None:
        if caller.owner != NOBODY:
            return self.table.of_owner(caller, thread_id)
        return self.table.get(thread_id) or self._adopt(thread_id)

    def search(self, caller: Caller, search: ThreadSearch, text: str = "") -> list[Thread]:
        """`Listing.catch_up` comes first, here and for `count`."""
        while True:
            page = [self.refresh(thread) for thread in self.table.search(caller, search, text)]
            if None not in page:  # Otherwise some were deleted elsewhere, and others move up.
                return [thread for thread in page if thread and search.status in (None, thread.status)]

    def count(self, caller: Caller, search: ThreadSearch) -> int:
        return self.table.count(caller, search)

    def drop_log(self, thread: Thread) -> None:
        """Empty a stateless run's log. `delete_thread` would take the run's record and result with it."""
        saver = self.saver(thread)
        if lease := saver.acquire(thread.thread_id):
            try:
                saver.rewrite(lease, [])
            finally:
                saver.release(lease, None)

    def sweep(self) -> None:
        """Forget the stateless runs that nobody will ask about any more."""
        while spent := self.table.spent(time() - _TEMPORARY_SECONDS, limit=_PAGE):
            for thread in spent:
                if self.info(thread):
                    self.drop_log(thread)
                self.table.delete(thread.thread_id)

    def hide_deleted(self) -> None:
        """Drop the summaries, which quote input, of threads whose logs an earlier version deleted."""
        logged = {info.thread_id for saver in self._catalog.savers for info in saver.list_threads()}
        for key in self.table.summarized():
            if key not in logged and (thread := self.table.get(key)):
                self.refresh(thread)

    def saver(self, thread: Thread) -> Saver:
        """The one that holds the thread's log. That is its graph's, unless graphs have changed names."""
        usual, savers = self._catalog.saver(thread.graph), self._catalog.savers
        if len(savers) == 1 or not thread.stamp or usual.get_thread(thread.thread_id):
            return usual
        infos = ((saver, saver.get_thread(thread.thread_id)) for saver in savers)
        return next((saver for saver, info in infos if info and thread.stamp.startswith(info.salt)), usual)

    def info(self, thread: Thread) -> ThreadInfo | None:
        return self.saver(thread).get_thread(thread.thread_id)

    def graph_name(self, thread: Thread) -> str | None:
        """The name under which the thread's graph is served now, if it is."""
        name = thread.graph
        if name not in self._catalog.graphs and (info := self.info(thread)):
            name = self._catalog.writer_of([self.saver(thread)], info.graph)
        return name if name in self._catalog.graphs else None

    def outline(self, thread: Thread) -> Outline:
        catalog = self._catalog
        if thread.graph in catalog.graphs:
            return catalog.outline(thread.graph)
        saver = self.saver(thread)
        return strictest(catalog.outline(name) for name in catalog.graphs if catalog.saver(name) is saver)

    def owners_view(self, thread: Thread) -> View:
        return View(Caller(thread.owner) if thread.owner else OPERATOR, self.outline(thread))

    def version(self, thread: Thread) -> str:
        return ThreadReader(self.saver(thread), thread.thread_id).version()

    def check_unchanged(self, thread: Thread, seen: str | None) -> None:
        """Refuse to act for someone who has seen another version of the thread than the present one."""
        if seen is not None and seen != self.version(thread):
            raise ConflictError("The thread has changed since you saw it, so nothing was done. Look again.")

    def reader(self, thread: Thread) -> ThreadReader:
        """It shows everything, so what it reads goes to a caller only through a `View`."""
        graph = self._catalog.graphs.get(self.graph_name(thread) or "")
        return ThreadReader(self.saver(thread), thread.thread_id, graph)

    def state_at(self, thread: Thread, address: Mapping[str, str]) -> Callable[[], StateSnapshot]:
        """A function that reads the thread's state when it is first called."""
        return cache(lambda: self.reader(thread).state(address))

    def refresh(self, thread: Thread) -> Thread | None:
        """The thread with the summary of its present log, or None if that is gone."""
        info = self.info(thread)
        if info is None:
            return self._without_log(thread)
        if thread.status == GONE and not thread.stamp.startswith(info.salt):
            self.table.delete_if_gone(thread.thread_id)  # Another program has made a thread with the same id.
            self._adopt(thread.thread_id)
            return None
        if stamp_of(info) == thread.stamp and info.status != "busy":
            return thread
        self.table.summarize(thread, self._summary(thread, info))
        return self.table.get(thread.thread_id)

    def refreshing(self, thread: Thread) -> Statement | None:
        """Like `refresh`, but the statement that stores the summary is left to go with another write."""
        info = self.info(thread)
        if info is None or thread.status == GONE:
            self.refresh(thread)
            return None
        return self.table.summarizing(thread, self._summary(thread, info))

    def _without_log(self, thread: Thread) -> Thread | None:
        if thread.status == GONE:
            return None
        if not thread.stamp or (thread.graph and thread.graph not in self._catalog.graphs):
            return thread
        salt, *rest = thread.stamp.split()
        # A log that was only ever seen held may be that of a run which stored nothing.
        is_gone = not thread.has_runs and "busy" not in rest
        stamp, status = (salt, GONE) if is_gone else ("", "idle")
        self.table.summarize(thread, Summary(stamp, status, thread.updated_at, "", "", ()))
        self.table.passages.replace(thread.thread_id, stamp, [Caller(thread.owner).id_of(thread.thread_id)])
        return None if is_gone else self.table.get(thread.thread_id)

    def _summary(self, thread: Thread, info: ThreadInfo) -> Summary:
        """It quotes only what the thread's owner may see."""
        view = self.owners_view(thread)
        try:
            state = view.state(self.reader(thread).state())
        except ThreadVersionError:  # A server with the newer code will summarize it.
            stamp, updated_at = stamp_of(info) + STALE, info.updated_at.timestamp()
            return Summary(stamp, info.status, updated_at, thread.title, thread.preview, ())
        except StorageError as error:  # One unreadable thread must not hide the others.
            preview = _shortened(str(error), _PREVIEW_LENGTH) if view.is_whole else DATABASE_FAILED
            return Summary(stamp_of(info), info.status, info.updated_at.timestamp(), "", preview, ())
        messages = state.values.get("messages") if isinstance(state.values, dict) else None
        if isinstance(messages, list | tuple):
            first = next(filter(None, (_said(item, HumanMessage) for item in messages)), "")
            last = next(
                filter(None, (_said(item, HumanMessage, AIMessage) for item in reversed(messages))), ""
            )
        else:
            first, last = "", wire.dumps(state.values).decode() if state.values else ""
        title, preview = _shortened(first, _TITLE_LENGTH), _shortened(last, _PREVIEW_LENGTH)
        return Summary(
            stamp_of(info), info.status, info.updated_at.timestamp(), title, preview, state.interrupts
        )

    def _adopt(self, thread_id: str) -> Thread | None:
        """Take note of a thread that was made outside the server."""
        found = {saver: info for saver in self._catalog.savers if (info := saver.get_thread(thread_id))}
        if not found:
            return None
        info = next(iter(found.values()))
        graph = self._catalog.writer_of(found, info.graph)
        self.table.add(thread_id, NOBODY, graph, {}, created_at=info.created_at.timestamp())
        return self.table.get(thread_id)


def _no_thread(thread_id: str) -> NotFoundError:
    return NotFoundError(f"There is no thread {thread_id!r:.80}. Create it first.")


def stamp_of(info: ThreadInfo) -> str:
    """It changes whenever the thread's log does."""
    return f"{info.salt} {info.updated_at.timestamp()} {info.status}"


def _said(item: Any, *kinds: type[BaseMessage]) -> str:
    try:
        message = to_message(item)
    except InvalidUpdateError:  # A key called "messages" may hold anything.
        return ""
    return message.text if isinstance(message, kinds) else ""


def _shortened(text: str, length: int) -> str:
    line = one_line(text[: 8 * length])
    return line if len(line) <= length else line[: length - 1].rstrip() + "…"
