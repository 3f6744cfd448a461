"""Keeping the index of conversations up to date, at no cost to runs.

A run only marks its thread as changed. Changed threads are indexed while the server has nothing to run, and
just before a search. Those that other programs wrote may be very many, and are left until someone searches.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from treadle.errors import StorageError
from treadle.messages import AIMessage
from treadle.server.service import wire
from treadle.server.service.callers import NOBODY, Caller
from treadle.server.service.conversation import Level, conversation_of, levels_of
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.tables.threads import GONE, Thread
from treadle.server.service.threads import Threads

_AT_ONCE = 16
_BEFORE_A_SEARCH = 256
_IN_THE_BACKGROUND = 1024
_DEEPEST = 20


class Indexer:
    def __init__(self, threads: Threads, turn: Callable[[str], AbstractAsyncContextManager[object]]) -> None:
        self._threads = threads
        self._turn = turn
        self._is_wanted = False

    async def before_a_search(self, owner: str) -> None:
        """Index an owner's newest changes. If there are many, the search does not wait for the rest."""
        self._is_wanted = True
        await self._index(owner, _BEFORE_A_SEARCH)

    async def tend(self, is_idle: Callable[[], bool]) -> bool:
        """Do some of the work that waits, and say whether there is more."""
        await off_loop(self._threads.table.passages.erase_traces)
        return await self._index(NOBODY, _IN_THE_BACKGROUND, lambda: self._is_wanted or is_idle())

    async def _index(self, owner: str, most: int, may_go_on: Callable[[], bool] = lambda: True) -> bool:
        for _ in range(most // _AT_ONCE):
            async with self._turn("/index"):
                if not may_go_on() or await off_loop(self._index_some, owner) < _AT_ONCE:
                    return False
            await asyncio.sleep(0)
        return True

    def _index_some(self, owner: str) -> int:
        table = self._threads.table
        waiting = table.unindexed(owner, _AT_ONCE, with_stale=self._is_wanted)
        for thread in waiting:
            table.passages.replace(thread.thread_id, thread.stamp, self._texts(thread))
        return len(waiting)

    def _texts(self, thread: Thread) -> list[str]:
        """Only what the thread's owner may see."""
        own_id = Caller(thread.owner).id_of(thread.thread_id)
        if thread.status == GONE:
            return []
        try:
            return [own_id, *self._said_in(thread)]
        except StorageError:  # One unreadable thread must not hold up the others.
            return [own_id, thread.title, thread.preview]

    def _said_in(self, thread: Thread) -> Iterator[str]:
        reader, view = self._threads.reader(thread), self._threads.owners_view(thread)
        state = view.state(reader.state())
        messages = list(conversation_of(reader, view, list(levels_of(reader, view, Level((), state)))))
        for message in messages:
            calls = message.tool_calls if isinstance(message, AIMessage) else ()
            yield " ".join([message.text, *_words_in([(call.name, call["args"]) for call in calls])])
        asked = [question.value for question in state.interrupts]
        yield " ".join(_words_in([asked, None if messages else state.values]))


def _words_in(value: Any, depth: int = _DEEPEST) -> Iterator[str]:
    """The texts and numbers in some data."""
    fields = wire.fields_of(value)
    if fields is not None or isinstance(value, list | tuple | set | frozenset):
        for item in (value if fields is None else fields.values()) if depth else ():
            yield from _words_in(item, depth - 1)
    elif value is not None and not isinstance(value, bytes | bool):
        yield value if isinstance(value, str) else wire.dumps(value).decode()
