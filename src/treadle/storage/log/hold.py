"""A run's hold on its thread: the thread is free as soon as nobody runs it, and never has two runners.

Usually that means holding the lease from the start of the run to its end. There are two exceptions.

- A stream's reader may never come back. A run that only waits for its reader therefore *parks*: it commits
  what it has and releases the lease. If the reader does return, the run takes the lease again, and goes on
  if the log still ends where it left it.
- A sync node cannot be stopped, so it may run on after its run was cancelled or timed out. The hold then
  *lingers*: the run ends, but the lease is kept until the node returns. As the node may never return, there
  is a limit. Past it, the node's result is still refused, since its run's log is closed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import RLock, Thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, Self
from weakref import finalize

from treadle.errors import StorageError, ThreadBusyError
from treadle.flows import Outbox, Scope, after_fork, current_scope
from treadle.storage.log.turns import Turn

if TYPE_CHECKING:
    from treadle.storage.log.appender import Appender
    from treadle.storage.log.backend import LogBackend, Record, ThreadStatus

IDLE_SECONDS = 1.0
"""How long a reader may be away before its run parks. A brisk reader never loses its thread to a rival."""
LINGER_SECONDS = 5.0
_TICK_SECONDS = 0.05


class Hold(Turn):
    """A run's turn, and the writer of its appender. Call `begin` once it has the lease."""

    _log: Appender
    _status: Callable[[], ThreadStatus | None]

    def __init__(self, saver: LogBackend, thread_id: str) -> None:
        super().__init__(saver, thread_id)
        self.parked = False
        self.cut_short = False
        """Set this if the run fails or is cancelled, to make the hold linger for its stragglers."""
        self._scope = Scope()
        self._outer_scope = current_scope.get()
        self._outbox: Outbox | None = None
        self._last_only = False
        self._failure: Exception | None = None
        self._lingering: tuple[float, ThreadStatus | None] | None = None
        """Until when, and the status to leave."""

    def __enter__(self) -> Self:
        current_scope.set(self._scope)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._outbox is not None:
            self._outbox.holder = None
            self._outbox = None
        if self._lingering is None:
            self.end()
            _watcher.discard(self)
        if current_scope.get() is self._scope:  # The garbage collector ends a run in some other context.
            current_scope.set(self._outer_scope)

    def begin(
        self, log: Appender, outbox: Outbox | None, status: Callable[[], ThreadStatus | None], last_only: bool
    ) -> None:
        """`outbox` is that of the stream that paces the run, and `status` what to leave if it stops now."""
        self._log, self._status, self._last_only = log, status, last_only
        if outbox is not None:
            self._outbox, outbox.holder = outbox, self
            _watcher.add(self)

    def append(self, records: Sequence[Record], sync: bool) -> None:
        if self.lease is None:
            self.take_back()
        assert self.lease is not None
        self.saver.append(self.lease, records, sync=sync)

    def finish(self, status: ThreadStatus | None, records: Sequence[Record]) -> bool:
        if self.lease is None and not records:
            return False
        if self.lease is None:
            self.take_back()
        if self.cut_short and self._scope.stragglers:
            if records:
                self.append(records, True)
            _watcher.add(self)
            self._lingering = monotonic() + LINGER_SECONDS, status
        elif self.cut_short and not records:
            with suppress(StorageError):  # Nothing is lost, and the saver may have been closed first.
                self.release(status)
        else:
            self.release(status, records)
        return True

    def take_back(self) -> None:
        """Hold the thread again after parking, or raise if the run cannot go on."""
        with self._log.commit_lock:
            if self._failure is None and self.lease is None:
                lease, log = self.acquire_now(), self._log
                if lease is None or (lease.salt, lease.head) != (log.lease.salt, log.stored):
                    self.end()
                    self._failure = ThreadBusyError(
                        f"Thread {self.thread_id!r} was used by another run or an edit while this stream "
                        "waited for its reader, so the stream cannot go on. The steps that it finished are "
                        "stored. Read a stream to its end first, or continue the thread with input None."
                    )
                else:
                    _watcher.add(self)
            if self._failure is not None:
                raise self._failure
            self.parked = False

    def owes_way_to_caller(self) -> bool:
        if self._lingering is not None:
            return (scope := current_scope.get()) is not None and self._scope in scope.outward()
        return (outbox := self._outbox) is not None and outbox.is_read_by_caller

    def give_way(self) -> None:
        with self._log.commit_lock:
            if self.lease is None:
                return
            if self._lingering is not None:
                with suppress(Exception):  # The run has ended, so there is nobody to tell.
                    self.release(self._lingering[1])
            elif (outbox := self._outbox) is not None:
                # The reader says that it is back and then looks at `parked`. This does the reverse, so at
                # least one of the two sees the other.
                self.parked = True
                if outbox.stalled:
                    self._park()
                else:
                    self.parked = False
            if self.lease is None:
                _watcher.discard(self)

    def is_ending(self) -> bool:
        return self._lingering is not None

    def is_due(self) -> bool:
        """Whether it is time to give way to anyone."""
        if self._lingering is not None:
            return not self._scope.stragglers or monotonic() >= self._lingering[0]
        outbox = self._outbox
        if outbox is None or (away_since := outbox.away_since) is None:
            return False
        return monotonic() - away_since >= IDLE_SECONDS and outbox.stalled

    def at_exit(self) -> None:
        """Store what has finished and free the thread, while the saver still works."""
        if self.process.is_current:
            self.cut_short = False
            with suppress(StorageError, ThreadBusyError):
                self._log.close(self._status(), last_only=self._last_only)
            self.give_way()

    def _park(self) -> None:
        try:
            self._log.flush(last_only=self._last_only)
            self.release(self._status())
        except Exception as error:  # The reader hears of it, if it returns.
            self._failure = error
            self.end()


class _Watcher:
    """One thread that frees the holds that are due. It runs only while there are some to watch."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._holds: dict[Hold, finalize[[], _Watcher]] = {}
        self._lock = RLock()
        self._thread: Thread | None = None

    def add(self, hold: Hold) -> None:
        with self._lock:
            if hold not in self._holds:
                # At exit, finalizers run newest first, so this one runs before its saver disconnects.
                self._holds[hold] = finalize(self, hold.at_exit)
            if self._thread is None or not self._thread.is_alive():
                self._thread = Thread(target=self._watch, name="treadle-holds", daemon=True)
                self._thread.start()

    def discard(self, hold: Hold) -> None:
        if (finalizer := self._holds.pop(hold, None)) is not None:
            finalizer.detach()

    def _watch(self) -> None:
        while True:
            sleep(_TICK_SECONDS)
            with self._lock:
                if not self._holds:
                    self._thread = None
                    return
            for hold in filter(Hold.is_due, self._holds.copy()):
                hold.give_way()


_watcher = _Watcher()
after_fork(_watcher.reset)
