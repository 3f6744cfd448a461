"""Everyone who watches one call of a graph, and the news that waits for them.

News of a step is held back until the step is stored, so that nobody acts on what a crash could undo.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, TypeVar

from treadle.engine.interface.observer import Observer, Span
from treadle.engine.observe.listener import Listener, Stage
from treadle.flows import Flow

T = TypeVar("T")


class Audience:
    __slots__ = ("is_watched", "listeners", "live", "news", "paced", "wants_tokens", "watchers")

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self.wants_tokens = self.is_watched = False
        self.watchers: tuple[Observer, ...] = ()
        """The observers that want spans."""
        self.paced = False
        """A stream's reader sets the pace, step by step."""
        self.live = False
        """That reader must get chunks while a node runs, so no node may run on the reader's thread."""
        self.news: list[Callable[[], None]] = []

    def joined(self, observers: Iterable[Observer], stage: Stage, *, paced: bool = False) -> "Audience":
        """This audience with more observers. With `paced`, the last of them is a stream's reader."""
        from treadle.engine.observe.chunks import ChunkListener
        from treadle.engine.observe.events import EventListener

        more = copy(self)
        more.news = []
        for observer in observers:
            if type(observer).watch is not Observer.watch and observer not in more.watchers:
                more.watchers += (observer,)
            if type(observer).on_event is not Observer.on_event:
                more.listeners += (EventListener(observer, stage),)
            if observer.stream_modes:
                more.listeners += (ChunkListener(observer),)
        more._sum_up()
        if paced:
            more.paced, more.live = (
                True,
                stage.program.is_function or any(each.is_live for each in more.listeners[-1:]),
            )
        return more

    def for_subgraph(self) -> "Audience":
        if self is NOBODY:
            return self
        inner = Audience()
        inner.listeners = tuple(listener for listener in self.listeners if listener.hears_subgraphs)
        inner.watchers = self.watchers
        inner._sum_up()
        return inner

    def _sum_up(self) -> None:
        self.wants_tokens = any(listener.wants_tokens for listener in self.listeners)
        self.is_watched = bool(self.watchers)

    def announce(self, happening: str, *args: Any) -> None:
        """Queue a call of each listener's method of this name."""
        for listener in self.listeners:
            self.news.append(partial(getattr(listener, happening), *args))

    def hear_last(self, news: list[Callable[[], None]]) -> None:
        """Queue news that was held until the run's end. Only a subgraph's own observers may want it."""
        if self is NOBODY:
            for tell in news:
                tell()
        else:
            self.news += news

    def deliver(self) -> None:
        if self.news:
            news, self.news = self.news, []
            for tell in news:
                tell()

    def watching(self, span: Span, work: Flow[T]) -> Flow[T]:
        failure: BaseException
        with ExitStack() as stack:
            for watcher in self.watchers:
                stack.enter_context(watcher.watch(span))
            try:
                span.output = result = yield from work
                return result
            except BaseException as error:
                failure = error
                raise
        raise failure  # A watcher has tried to swallow it.


NOBODY = Audience()
