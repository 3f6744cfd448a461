"""The bounded buffer between a run and the reader of its stream."""

from collections import deque
from contextvars import ContextVar
from threading import Lock, get_ident
from typing import Any

from treadle.flows.promise import Promise
from treadle.flows.scope import block_on, check_cancelled

CAPACITY = 256

# Code on an event loop cannot block in `put`. Its driver holds it at its next `await` instead.
on_loop: ContextVar[bool] = ContextVar("treadle_on_loop", default=False)
open_outboxes: "ContextVar[tuple[Outbox, ...]]" = ContextVar("treadle_outboxes", default=())


class Outbox:
    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.reader_thread: int | None = None
        self._lock = Lock()
        self._arrival: Promise[None] | None = None
        self._emptied: Promise[None] | None = None
        self._closed = False

    @property
    def full(self) -> bool:
        return len(self.items) >= CAPACITY

    def put(self, item: Any) -> None:
        check_cancelled()
        if self._closed:
            return
        self.items.append(item)
        self.wake_reader()
        if self.full and not on_loop.get() and get_ident() != self.reader_thread:
            block_on(self.emptied())

    def wake_reader(self) -> None:
        with self._lock:
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.settle()

    def arrival(self) -> Promise[None]:
        """For the reader: settled when there may be something to take."""
        arrival: Promise[None] = Promise()
        with self._lock:
            if self.items:
                arrival.settle()
                return arrival
            self._arrival = arrival
            emptied, self._emptied = self._emptied, None
        if emptied is not None:
            emptied.settle()
        return arrival

    def emptied(self) -> Promise[None]:
        """For writers: settled when the reader has taken everything and asks for more."""
        with self._lock:
            if self._closed or (self._arrival is not None and not self.items):
                settled: Promise[None] = Promise()
                settled.settle()
                return settled
            self._emptied = self._emptied or Promise()
            return self._emptied

    def close(self) -> None:
        self._closed = True
        self.items.clear()
        self.arrival()
