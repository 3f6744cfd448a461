"""Cancellation for threads.

A thread cannot be killed, so cancelled work stops at its next effect. Until then it is a straggler: nobody
wants its result, but it still runs, and may still act on the world.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from threading import Event
from time import monotonic
from typing import Any

from treadle.flows.process import after_fork
from treadle.flows.promise import Promise


class Cancelled(BaseException):
    """The flow's result is no longer wanted."""


class _Family:
    """What a scope shares with all that are around it or inside it."""

    __slots__ = ("has_cancelled", "sleepers")

    def __init__(self) -> None:
        self.has_cancelled = False
        """Until one of them is cancelled, none need look at those around it. That saves a step 3%."""
        self.sleepers: set[Event] = set()
        """A cancellation wakes them all, and each checks its own scope."""


class Scope:
    """Work that is cancelled together, and with the scope around it."""

    __slots__ = ("_cancelled", "_family", "_parent", "stragglers")

    def __init__(self) -> None:
        self._parent = current_scope.get()
        self._cancelled = False
        self._family: _Family = self._parent._family if self._parent else _Family()
        self.stragglers: set[Promise[Any]] = set()
        """The outcomes of the work, in this scope or under it, that was cancelled and still runs."""

    def abandon(self, outcome: Promise[Any]) -> None:
        """Cancel, and count the work as a straggler until its outcome is settled."""
        self.cancel()
        for scope in self.outward():
            scope.stragglers.add(outcome)
            outcome.then(partial(scope.stragglers.discard, outcome))

    def outward(self) -> "Iterator[Scope]":
        """This scope, then those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope._parent

    @property
    def cancelled(self) -> bool:
        """Whether this scope, or one around it, has been cancelled."""
        return self._cancelled or (self._parent is not None and self._parent.cancelled)

    def cancel(self) -> None:
        """Mark the scope as cancelled, and wake the threads that wait in it."""
        self._cancelled = self._family.has_cancelled = True
        for sleeper in tuple(self._family.sleepers):
            sleeper.set()


current_scope: ContextVar[Scope | None] = ContextVar("treadle_scope", default=None)
"""The scope that the running code belongs to, if it has one."""
blocked_thread: ContextVar[int | None] = ContextVar("treadle_blocked_thread", default=None)
"""The thread that the blocking driver runs on. An event loop on that thread is stalled."""

after_fork(lambda: (current_scope.set(None), blocked_thread.set(None)))


def check_cancelled() -> None:
    """Blocking code that loops for long calls this to stop when its run does."""
    scope = current_scope.get()
    if scope is not None and scope.cancelled:
        raise Cancelled


def block_on(promise: Promise[Any], timeout: float | None = None) -> None:
    """Block until the promise is settled or the time is up, or raise Cancelled."""
    deadline = None if timeout is None else monotonic() + timeout
    alarm = Event()  # Not a SimpleQueue, whose `get` may wait for ever if its timeout passes inside the call.
    sleepers = (current_scope.get() or Scope())._family.sleepers
    sleepers.add(alarm)
    promise.then(alarm.set)
    try:
        while not promise.done:
            check_cancelled()
            if not alarm.wait(None if deadline is None else max(0, deadline - monotonic())):
                return
            alarm.clear()
    finally:
        sleepers.discard(alarm)
