"""Knowing when a stream's flow does nothing but wait for its reader.

A flow may run many things at once. Each is a lane, and the lanes form a tree in which a parent waits for
its children. The flow is stalled when every branch of that tree ends in a lane that waits for the reader.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from treadle.flows.process import after_fork
from treadle.flows.promise import Promise


class Lane:
    __slots__ = ("_children", "_siblings", "waits_for")

    def __init__(self, parent: "Lane | None") -> None:
        self.waits_for: list[tuple[object, Promise[Any]]] = []
        """The outboxes whose readers hold this lane back, each with the promise that lets it go on."""
        self._children: set[Lane] = set()
        self._siblings = parent._children if parent else set()
        self._siblings.add(self)

    def end(self) -> None:
        self._siblings.discard(self)

    def is_stalled_by(self, outbox: object) -> bool:
        if children := self._children.copy():
            return all(child.is_stalled_by(outbox) for child in children)
        return any(waited is outbox and not room.done for waited, room in self.waits_for.copy())


current_lane: ContextVar[Lane | None] = ContextVar("treadle_lane", default=None)
"""None outside streams, where nobody asks."""

after_fork(lambda: current_lane.set(None))


@contextmanager
def waiting_for(outbox: object, room: Promise[None]) -> Iterator[Promise[None]]:
    lane = current_lane.get() or Lane(None)
    lane.waits_for.append((outbox, room))
    try:
        yield room
    finally:
        lane.waits_for.remove((outbox, room))
