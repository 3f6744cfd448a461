"""Watching a run without changing it: streams, events, spans and usage all come through an Observer."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.engine.interface.config import StreamMode
from treadle.frozen import frozen_dataclass


@frozen_dataclass(slots=True, kw_only=True)
class Event:
    """What `graph.events()` yields. Models and tools add kinds of their own."""

    path: tuple[str, ...]
    """The node names from the outermost graph down to the node that this is about."""
    agent: str | None
    """The name of the innermost named graph on that path."""
    task_id: str | None
    """Tells apart parallel runs of one node."""

    @property
    def node(self) -> str | None:
        """The last name in `path`, or None if the event is about the outermost graph."""
        return self.path[-1] if self.path else None


class Chunk(NamedTuple):
    """One item of a stream."""

    namespace: tuple[str, ...]
    mode: StreamMode
    data: Any


@dataclass(eq=False, slots=True)
class Span:
    """Some work that has a beginning and an end."""

    kind: str
    """The engine's are "graph", "node" and "task". Models and tools add "model" and "tool"."""
    name: str
    subject: Any
    """What does the work: a GraphCall, a Task, a model or a tool."""
    input: Any = None
    output: Any = None
    """Set just before the span ends, unless the work raised."""


class Observer:
    """Override what you need; nothing is built for a method that is left as it is.

    The methods are called from whichever thread does the work. News of a step comes only once the step is
    stored, and news from a running node comes at once.
    """

    stream_modes: Collection[StreamMode] = ()
    """The modes whose chunks go to `on_chunk`."""
    subgraphs: bool = True
    """Whether `on_chunk` also gets the chunks of subgraphs."""
    wants_tokens: bool = False
    """Whether models should stream, so that `on_event` gets their tokens."""

    wants_calls: bool = False
    """Whether `on_chunk` also gets the chunks of @tasks, whose results are no part of the state."""

    def on_event(self, event: Event) -> None:
        """Hear what `graph.events()` would yield."""

    def on_chunk(self, chunk: Chunk) -> None:
        """Hear what `graph.stream()` would yield."""

    def watch(self, span: Span) -> AbstractContextManager[object]:
        """A context manager to enter around the work. It sees the work's exception, and cannot swallow it."""
        return nullcontext()


everywhere: list[Observer] = []


def add_observer(observer: Observer) -> None:
    """Have an observer watch every run that this process starts from now on."""
    everywhere.append(observer)


def remove_observer(observer: Observer) -> None:
    """Undo `add_observer`, for runs that start from now on."""
    everywhere[:] = [each for each in everywhere if each is not observer]
