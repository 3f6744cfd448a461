"""Threads as the server shows them: its own table, kept in step with savers that others write to as well.

Every method blocks.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from threading import Lock
from time import time
from typing import Any, cast

from starlette.exceptions import HTTPException

from treadle.engine.interface.config import Config
from treadle.engine.program.nodes import Program
from treadle.engine.thread import snapshots
from treadle.engine.thread.addresses import locate, namespace_of, reader_at
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.errors import InvalidUpdateError, StorageError
from treadle.messages import AIMessage, BaseMessage, HumanMessage, to_message
from treadle.server.service import wire
from treadle.server.service.catalog import Catalog
from treadle.server.service.requests import ThreadSearch
from treadle.server.service.tables.threads import NOBODY, Summary, Thread, ThreadTable
from treadle.storage.log.reader import Log
from treadle.storage.log.saver import Saver
from treadle.storage.log.thread_info import ThreadInfo

_TITLE_LENGTH, _PREVIEW_LENGTH = 80, 160
_PAGE = 256
# A write may become visible after a later one did.
_OVERLAP = timedelta(seconds=5)
_TEMPORARY_SECONDS = 600


class Threads:
    def __init__(self, table: ThreadTable, catalog: Catalog) -> None:
        self.table = table
        self._catalog = catalog
        self._seen_until: dict[Saver, datetime] = {}
        self._catching_up = Lock()

    def find(self, thread_id: str, owner: str, *, temporary: bool = False) -> Thread:
        """The thread, if the owner may see it. Another's looks the same as none."""
        thread = self.table.get(thread_id) or self._adopt(thread_id)
        if thread is None or owner not in (NOBODY, thread.owner) or (thread.temporary and not temporary):
            raise _no_thread(thread_id)
        return thread

    def current(self, thread_id: str, owner: str) -> Thread:
        """Like `find`, with the summary brought up to date."""
        if thread := self.refresh(self.find(thread_id, owner)):
            return thread
        raise _no_thread(thread_id)

    def create(self, thread_id: str, owner: str, metadata: Mapping[str, Any]) -> bool:
        """False if the id is taken, by anyone."""
        if (known := self.table.get(thread_id) or self._adopt(thread_id)) and self.refresh(known):
            return False
        graph = metadata.get("graph_id")
        served = isinstance(graph, str) and graph in self._catalog.graphs
        return self.table.add(thread_id, owner, graph if served else None, metadata)

    def search(self, owner: str, search: ThreadSearch, text: str = "") -> list[Thread]:
        self._catch_up()
        while True:
            page = [self.refresh(thread) for thread in self.table.search(owner, search, text)]
            if None not in page:  # Otherwise some were deleted elsewhere, and others move up.
                return [thread for thread in page if thread and search.status in (None, thread.status)]

    def count(self, owner: str, search: ThreadSearch) -> int:
        self._catch_up()
        return self.table.count(owner, search)

    def delete(self, thread: Thread) -> None:
        """Remove a thread that has no unfinished runs. It waits while another program holds it."""
        self.saver(thread).delete_thread(thread.thread_id)
        self.table.delete(thread.thread_id)

    def sweep(self) -> None:
        """Forget a few stateless runs that nobody will ask about any more."""
        for thread in self.table.spent(time() - _TEMPORARY_SECONDS, limit=4):
            self.delete(thread)

    def saver(self, thread: Thread) -> Saver:
        return self._catalog.saver(thread.graph)

    def info(self, thread: Thread) -> ThreadInfo | None:
        return self.saver(thread).get_thread(thread.thread_id)

    def program(self, thread: Thread) -> Program:
        """The engine reads a thread without its program too, as it must if that graph is not served here."""
        graph = self._catalog.graphs.get(thread.graph or "")
        return graph._program if graph else cast(Program, None)

    def log(self, thread: Thread) -> Log:
        info = self.info(thread)
        return Log(self.saver(thread), thread.thread_id, info.salt if info else "")

    def state(
        self, thread: Thread, address: Mapping[str, str] | None = None, subgraphs: bool = False
    ) -> snapshots.StateSnapshot:
        return snapshots.get_state(
            self.program(thread), self.saver(thread), config_of(thread, address), subgraphs
        )

    def checkpoint(self, thread: Thread, address: Mapping[str, str] | None = None) -> Checkpoint | None:
        log = self.log(thread)
        entry = locate(log, config_of(thread, address))
        return (
            None
            if entry is None
            else reader_at(log, self.program(thread), namespace_of(entry)).checkpoint(entry)
        )

    def refresh(self, thread: Thread) -> Thread | None:
        """The thread with the summary of its present log, or None if that was deleted elsewhere."""
        info = self.info(thread)
        if info is None:
            # A log that was only ever seen held may be that of a run which stored nothing.
            if thread.stamp and not thread.has_runs and not thread.stamp.endswith("busy"):
                self.table.delete(thread.thread_id)
                return None
            if not thread.stamp:
                return thread
            summary = Summary("", "idle", thread.updated_at, "", "", ())
        elif _stamp(info) != thread.stamp or info.status == "busy":
            summary = self._summary(thread, info)
        else:
            return thread
        self.table.summarize(thread.thread_id, thread.graph, summary)
        return self.table.get(thread.thread_id)

    def _summary(self, thread: Thread, info: ThreadInfo) -> Summary:
        try:
            state = self.state(thread)
        except StorageError as error:  # One unreadable thread must not hide the others.
            preview = _shortened(str(error), _PREVIEW_LENGTH)
            return Summary(_stamp(info), info.status, info.updated_at.timestamp(), "", preview, ())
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
            _stamp(info), info.status, info.updated_at.timestamp(), title, preview, state.interrupts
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

    def _catch_up(self) -> None:
        """Summarize what has changed since the last listing, which for most threads is nothing."""
        with self._catching_up:
            for saver in self._catalog.savers:
                changed = self._changed_in(saver)
                for start in range(0, len(changed), _PAGE):
                    self._take_in(changed[start : start + _PAGE])
                if changed:
                    self._seen_until[saver] = changed[0].updated_at
            for thread in self.table.busy_elsewhere():  # A holder's death changes no timestamp.
                self.refresh(thread)

    def _changed_in(self, saver: Saver) -> list[ThreadInfo]:
        if saver not in self._seen_until:
            return saver.list_threads()
        since, limit = self._seen_until[saver] - _OVERLAP, 16
        while len(newest := saver.list_threads(limit=limit)) == limit and newest[-1].updated_at >= since:
            limit *= 8
        return [info for info in newest if info.updated_at >= since]

    def _take_in(self, infos: list[ThreadInfo]) -> None:
        stamps = self.table.stamps([info.thread_id for info in infos])
        for info in infos:
            if stamps.get(info.thread_id) != _stamp(info):
                thread = self.table.get(info.thread_id) or self._adopt(info.thread_id)
                if thread and not thread.temporary:
                    self.refresh(thread)


def config_of(thread: Thread, address: Mapping[str, str] | None = None) -> Config:
    return {"configurable": {**(address or {}), "thread_id": thread.thread_id}}


def _no_thread(thread_id: str) -> HTTPException:
    return HTTPException(404, f"There is no thread {thread_id!r:.80}. Create it with POST /threads.")


def _stamp(info: ThreadInfo) -> str:
    return f"{info.salt} {info.updated_at.timestamp()} {info.status}"


def _said(item: Any, *kinds: type[BaseMessage]) -> str:
    try:
        message = to_message(item)
    except InvalidUpdateError:  # A key called "messages" may hold anything.
        return ""
    return message.text if isinstance(message, kinds) else ""


def _shortened(text: str, length: int) -> str:
    line = " ".join(wire.valid_text(text[: 8 * length]).replace("\0", " ").split())
    return line if len(line) <= length else line[: length - 1].rstrip() + "…"
