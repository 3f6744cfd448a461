"""Taking a thread's lease, and being sure to give it back.

Callers in one process queue for a thread in the order they came. The one at the front holds the lease, or
polls for it while another process has it.

A saver renews a lease for as long as its process lives, so one that is never released is a thread stuck for
good. Ctrl-C can strike between any two lines, the clean-up's included. So a turn ends twice, in `release`
and again as its `with` block is left, and whichever comes second does what the first did not get to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING, Self

from treadle.errors import ConfigError, StorageError, ThreadBusyError
from treadle.flows import Flow, Promise, Sleep, Wait, after_fork, this_process

if TYPE_CHECKING:
    from treadle.storage.log.backend import Lease, LogBackend, Record, ThreadStatus

PATIENCE_SECONDS = 60.0
_LONGEST_ID = 512
_LONGEST_PAUSE = 0.05
_AT_ONCE: Promise[None] = Promise()
"""What a turn that found its queue empty has for `called`."""
_AT_ONCE.settle()


def check_thread_id(thread_id: object) -> str:
    text = str(thread_id)
    is_valid = text.isascii() or text.encode(errors="ignore").decode() == text
    if not 0 < len(text) <= _LONGEST_ID or "\0" in text or not is_valid:
        raise ConfigError(f"A thread_id is 1 to {_LONGEST_ID} characters of valid text, not {text[:60]!r}.")
    return text


class _Queues:
    """The turns of this process, by saver and thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._queues: dict[tuple[int, str], list[Turn]] = {}
        self._lock = RLock()  # The garbage collector may end an abandoned run in the middle of a call.

    def join(self, turn: Turn) -> None:
        with self._lock:
            queue = self._queues.setdefault(turn.key, [])
            turn.called = Promise() if queue else _AT_ONCE
            queue.append(turn)
            _call(queue[0])  # Ctrl-C may have struck as the one before it was leaving.

    def leave(self, turn: Turn) -> None:
        with self._lock:
            queue = self._queues.setdefault(turn.key, [])
            if turn in queue:
                queue.remove(turn)
            if queue:
                _call(queue[0])
            else:
                del self._queues[turn.key]

    def front(self, turn: Turn) -> Turn:
        with self._lock:
            return self._queues[turn.key][0]


def _call(turn: Turn) -> None:
    if not turn.called.done:
        turn.called.settle()


_queues = _Queues()
after_fork(_queues.reset)


class Turn:
    """A place in a thread's queue, and then its lease, until the end of a `with` block at the latest."""

    def __init__(self, saver: LogBackend, thread_id: str) -> None:
        self.saver = saver
        self.thread_id = thread_id
        self.key = id(saver), thread_id
        self.called = _AT_ONCE
        """Settled once the turn is at the front of its queue."""
        self.lease: Lease | None = None
        self.process = this_process()
        self._in_queue = False
        self._lock = RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.end()

    def acquire(
        self,
        graph: str | None = None,
        patience: float = PATIENCE_SECONDS,
        before_waiting: Callable[[], object] | None = None,
    ) -> Flow[Lease]:
        saver, deadline, pause = self.saver, monotonic() + patience, 0.002
        self._join()
        while True:
            front = self if self.called.done else _queues.front(self)
            if front is not self and front.owes_way_to_caller():
                yield from saver.perform(front.give_way)
            if self.called.done:
                lease: Lease | None = yield from saver.perform(self._take, graph)
                if lease is not None:
                    return lease
            if monotonic() >= deadline and not front.is_ending():
                raise self._busy(patience)
            if before_waiting is not None:
                yield from saver.perform(before_waiting)
                before_waiting = None
            if self.called.done:
                from random import uniform

                yield Sleep(uniform(0, pause))
            elif front.is_ending() or front.owes_way_to_caller():
                yield Wait(self.called, pause)
            else:
                yield Wait(self.called, deadline - monotonic())
            pause = min(_LONGEST_PAUSE, pause * 2)

    def acquire_now(self) -> Lease | None:
        """Take the lease again after `release`, unless that would mean waiting."""
        self._join()
        if not self.called.done or self._take(None) is None:
            self.end()
        return self.lease

    def release(self, status: ThreadStatus | None, records: Sequence[Record] = ()) -> None:
        """Commit the records and free the thread, as `Saver.release` does."""
        with self._lock:
            assert self.lease is not None
            try:
                self.saver.release(self.lease, status, records)
            except Exception:
                self.lease = None  # The saver has given the lease up as well as it could.
                raise
            else:
                self.lease = None
            finally:
                self.end()

    def end(self) -> None:
        """Give up the lease and the place in the queue, if it still has them."""
        if not self._in_queue or not self.process.is_current:
            return
        with self._lock:
            try:
                if self.lease is not None:
                    with suppress(StorageError, ThreadBusyError):
                        self.saver.release(self.lease, None)
                    self.lease = None
            finally:
                _queues.leave(self)
            self._in_queue = False

    def owes_way_to_caller(self) -> bool:
        """Whether this turn waits for the very code that now wants its thread."""
        return False

    def give_way(self) -> None:
        """Free the thread for that code, if that is possible yet."""

    def is_ending(self) -> bool:
        """Whether its work is over, so that even a caller with no patience should wait for it."""
        return False

    def _join(self) -> None:
        self._in_queue = True
        _queues.join(self)

    def _take(self, graph: str | None) -> Lease | None:
        with self._lock:
            if not self._in_queue:  # It was ended while this call waited for a thread to run on.
                return None
            try:
                self.lease = self.saver.acquire(self.thread_id, graph)
            except Exception:
                raise
            except BaseException:  # Ctrl-C may have struck between the taking and the return.
                self.lease = self.saver.held(self.thread_id)
                raise
            return self.lease

    def _busy(self, patience: float) -> ThreadBusyError:
        waited = f" after {patience:g} s" if patience else ""
        return ThreadBusyError(
            f"Thread {self.thread_id!r} is busy with another run{waited}. Try again when that "
            "ends, or wait for it with on_busy='wait' and a longer busy_timeout in `configurable`."
        )


def holding(saver: LogBackend, thread_id: str, work: Callable[[Lease], int], patience: float) -> Flow[int]:
    """Do some blocking work while no run can write to the thread."""
    with Turn(saver, thread_id) as turn:
        lease = yield from turn.acquire(patience=patience)
        try:
            result: int = yield from saver.perform(work, lease)
        except Exception:
            yield from saver.perform(turn.end)
            raise
        yield from saver.perform(turn.release, None)
        return result
