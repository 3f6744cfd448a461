"""Waiting for a thread's lease. Runs in one process go in the order they came; processes poll."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING

from treadle.errors import ConfigError, StorageError, ThreadBusyError
from treadle.flows import Flow, Promise, Sleep, Wait
from treadle.storage.log.saver import Saver

if TYPE_CHECKING:
    from treadle.storage.log.thread_info import Lease

PATIENCE_SECONDS = 60.0
_LONGEST_ID = 512


def check_thread_id(thread_id: object) -> str:
    text = str(thread_id)
    if not 0 < len(text) <= _LONGEST_ID or "\0" in text or text.encode(errors="ignore").decode() != text:
        raise ConfigError(f"A thread_id is 1 to {_LONGEST_ID} characters of valid text, not {text[:60]!r}.")
    return text


class Turns:
    """One saver's queues. The run at the front of a thread's queue holds its lease or polls for it."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Promise[None]]] = {}
        self._lock = RLock()  # The garbage collector may end an abandoned run in the middle of a call.

    def join(self, thread_id: str, ticket: Promise[None]) -> None:
        with self._lock:
            queue = self._queues.setdefault(thread_id, deque())
            queue.append(ticket)
            queue[0].settle()

    def leave(self, thread_id: str, ticket: Promise[None]) -> None:
        with self._lock:
            queue = self._queues.setdefault(thread_id, deque())
            if ticket in queue:
                queue.remove(ticket)
            if queue:
                queue[0].settle()
            else:
                del self._queues[thread_id]


class Turn:
    """A place in a thread's queue, for the length of a `with` block. Its user releases the lease."""

    unreleased: Lease | None = None
    """Set this, and clear it after releasing, to have the lease released if Ctrl-C gets in between."""

    def __init__(self, saver: Saver, thread_id: str) -> None:
        self._saver = saver
        self._thread_id = thread_id
        self._ticket: Promise[None] = Promise()

    def __enter__(self) -> Turn:
        try:
            self._saver._turns.join(self._thread_id, self._ticket)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self.unreleased is not None:
                with suppress(StorageError, ThreadBusyError):
                    self._saver.release(self.unreleased, None)
        finally:
            self._saver._turns.leave(self._thread_id, self._ticket)

    def acquire(
        self,
        graph: str | None = None,
        patience: float = PATIENCE_SECONDS,
        before_waiting: Callable[[], object] | None = None,
    ) -> Flow[Lease]:
        saver, deadline, pause = self._saver, monotonic() + patience, 0.002
        while True:
            if self._ticket.done:
                lease: Lease | None = yield from saver._perform(saver.acquire, self._thread_id, graph)
                if lease is not None:
                    return lease
            if monotonic() >= deadline:
                waited = f" after {patience:g} s" if patience else ""
                raise ThreadBusyError(
                    f"Thread {self._thread_id!r} is busy with another run{waited}. Try again when that "
                    "ends, or wait for it with on_busy='wait' and a longer busy_timeout in `configurable`. "
                    "A stream that was left unfinished holds its thread until it is closed."
                )
            if before_waiting is not None:
                yield from saver._perform(before_waiting)
                before_waiting = None
            if self._ticket.done:
                from random import uniform

                yield Sleep(uniform(0, pause))
                pause = min(0.05, pause * 2)
            else:
                yield Wait(self._ticket, deadline - monotonic())


def holding(saver: Saver, thread_id: str, work: Callable[[Lease], int], patience: float) -> Flow[int]:
    """Do some blocking work while no run can write to the thread."""
    with Turn(saver, thread_id) as turn:
        lease = yield from turn.acquire(patience=patience)
        try:
            result: int = yield from saver._perform(work, lease)
        except BaseException:
            with suppress(StorageError):
                yield from saver._perform(saver.release, lease, None)
            raise
        yield from saver._perform(saver.release, lease, None)
        return result
